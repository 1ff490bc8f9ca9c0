//! The definitions of collectives, which say what result a schedule has to compute.
//!
//! A rank's input and output each consist of *parts*, which are runs of `count` elements. For every
//! output part, a definition says which input parts of which ranks are reduced into it.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumMessage, EnumString, VariantArray, VariantNames};

use crate::defaults::is_default;
use crate::{Application, Area, Element, Rank, Registered, Signature, Sum, Symmetry, Term};

/// The standard collectives.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumMessage,
    EnumString,
    VariantArray,
    VariantNames,
)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Kind {
    /// Every rank gets the reduction of all inputs.
    AllReduce,
    /// Every rank gets all inputs, in rank order.
    AllGather,
    /// Rank `r` gets the reduction of every rank's part `r`.
    #[strum(serialize = "reduce_scatter")]
    ReduceScatter,
    /// Rank `r` gets every rank's part `r`, in rank order.
    AllToAll,
    /// Every rank gets the root's input.
    Broadcast,
    /// The root gets the reduction of all inputs.
    Reduce,
    /// The root gets all inputs, in rank order.
    Gather,
    /// Rank `r` gets the root's part `r`.
    Scatter,
    /// No rank finishes before all have started. It is defined as an allreduce of a token.
    Barrier,
}

impl Kind {
    /// The name by which NCCL's status reports and profilers know the collective.
    pub fn name_in_nccl(self) -> &'static str {
        match self {
            Self::AllReduce => "AllReduce",
            Self::AllGather => "AllGather",
            Self::ReduceScatter => "ReduceScatter",
            Self::AllToAll => "AlltoAll",
            Self::Broadcast => "Broadcast",
            Self::Reduce => "Reduce",
            Self::Gather => "Gather",
            Self::Scatter => "Scatter",
            Self::Barrier => "Barrier",
        }
    }

    /// Whether the collective has a root, which is the only rank with an input or the only rank
    /// with an output.
    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// The collective that carries gradients back through this one.
    pub fn transposed(self) -> Self {
        match self {
            Self::AllGather => Self::ReduceScatter,
            Self::ReduceScatter => Self::AllGather,
            Self::Broadcast => Self::Reduce,
            Self::Reduce => Self::Broadcast,
            Self::Gather => Self::Scatter,
            Self::Scatter => Self::Gather,
            Self::AllReduce | Self::AllToAll | Self::Barrier => self,
        }
    }

    /// Whether every output is a reduction over all ranks.
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce | Self::Barrier)
    }
}

/// A collective that a user defined.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Custom {
    /// The collective's name in the program.
    pub name: String,
    /// The number of parts in each rank's input.
    pub input_parts: u32,
    /// The number of parts in each rank's output.
    pub output_parts: u32,
    /// The required contents of each output part, with all parts of rank 0 first. An empty sum
    /// means that the part must stay untouched.
    pub outputs: Vec<Sum>,
    /// The operands and the arguments, unless there are only an input and an output, which are
    /// dense and have the call's type.
    #[serde(default, skip_serializing_if = "is_default")]
    pub signature: Option<Box<Signature>>,
    /// The [terms](crate::Terms) to which the sums refer by the numbers after the input's parts.
    #[serde(default, skip_serializing_if = "is_default")]
    pub applications: Vec<Application>,
}

/// What a collective computes, apart from the number of ranks.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Definition {
    /// One of the standard collectives.
    Standard {
        /// Which standard collective it is.
        kind: Kind,
        /// The root, or rank 0 if the collective has no root.
        root: Rank,
    },
    /// A collective that a user defined.
    Custom(Custom),
}

/// A collective among a given number of ranks.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Collective {
    /// The number of ranks.
    pub ranks: u32,
    /// What the ranks compute.
    pub definition: Definition,
}

impl Collective {
    /// Creates a standard collective. `root` is ignored if `kind` has no root.
    pub fn standard(kind: Kind, ranks: u32, root: Rank) -> Self {
        let root = if kind.has_root() { root } else { Rank(0) };
        Self { ranks, definition: Definition::Standard { kind, root } }
    }

    /// Which standard collective this is, if any.
    pub fn kind(&self) -> Option<Kind> {
        match self.definition {
            Definition::Standard { kind, .. } => Some(kind),
            Definition::Custom(_) => None,
        }
    }

    /// The collective's name in the language.
    pub fn name(&self) -> String {
        match &self.definition {
            Definition::Standard { kind, .. } => kind.to_string(),
            Definition::Custom(custom) => custom.name.clone(),
        }
    }

    /// The collective's [signature](Custom::signature), if it has one.
    pub fn signature(&self) -> Option<&Signature> {
        match &self.definition {
            Definition::Standard { .. } => None,
            Definition::Custom(custom) => custom.signature.as_deref(),
        }
    }

    /// Whether the definition depends on the length of a row.
    pub fn has_rows(&self) -> bool {
        let Definition::Custom(custom) = &self.definition else { return false };
        custom.applications.iter().any(|it| it.0.needs_rows())
            || self.signature().is_some_and(Signature::has_rows)
    }

    /// Whether the collective has a signature that [is routed](Signature::is_routed).
    pub fn is_routed(&self) -> bool {
        self.signature().is_some_and(Signature::is_routed)
    }

    /// The type of a part of the input or of the output.
    pub fn element(&self, area: Area, part: u32) -> Element {
        let located = self.signature().and_then(|signature| signature.locate(area, part));
        located.map_or(Element::OfCall, |it| it.operand.value_element())
    }

    /// Names a chunk of the input or of the output as a program would.
    pub fn chunk_name(&self, area: Area, rank: Rank, chunk: u32, pieces: u32) -> String {
        match self.signature().and_then(|signature| signature.locate(area, chunk / pieces)) {
            Some(it) => {
                format!("{}[{rank}][{}]", it.operand.name, it.part * pieces + chunk % pieces)
            }
            None => format!("{area}[{rank}][{chunk}]"),
        }
    }

    /// The number of parts in an input buffer.
    pub fn input_parts(&self) -> u32 {
        match &self.definition {
            _ if self.has_part_for_each_rank(Area::Input) => self.ranks,
            Definition::Standard { .. } => 1,
            Definition::Custom(custom) => custom.input_parts,
        }
    }

    /// The number of parts in an output buffer.
    pub fn output_parts(&self) -> u32 {
        match &self.definition {
            _ if self.has_part_for_each_rank(Area::Output) => self.ranks,
            Definition::Standard { .. } => 1,
            Definition::Custom(custom) => custom.output_parts,
        }
    }

    /// Whether part `p` of the caller's buffer `area` comes from rank `p` or is meant for it.
    pub fn has_part_for_each_rank(&self, area: Area) -> bool {
        use Kind::*;
        matches!(
            (area, self.kind()),
            (Area::Input, Some(ReduceScatter | AllToAll | Scatter))
                | (Area::Output, Some(AllGather | AllToAll | Gather))
        )
    }

    /// Whether the definition treats all ranks alike, so that a schedule for it may have a
    /// symmetry.
    pub fn is_symmetric(&self) -> bool {
        self.kind().is_some_and(|kind| !kind.has_root())
    }

    /// The number of parts in the largest of a rank's buffers.
    pub fn parts(&self) -> u32 {
        match self.signature() {
            Some(signature) => signature.operands().map(|it| it.parts).fold(1, u32::max),
            None => self.input_parts().max(self.output_parts()),
        }
    }

    /// The number of parts in all the buffers that the representatives of `symmetry` supply.
    pub fn parts_of_representatives(&self, symmetry: &Symmetry) -> u64 {
        let parts = |rank| {
            u64::from(self.input_parts()) * u64::from(self.uses_input(rank))
                + u64::from(self.output_parts()) * u64::from(self.uses_output(rank))
        };
        symmetry.representatives(self.ranks).map(parts).sum()
    }

    /// The factor by which nccl-tests multiplies the algorithm bandwidth to get the bus bandwidth.
    pub fn bus_factor(&self) -> f64 {
        let others = f64::from(self.ranks - 1) / f64::from(self.ranks);
        match self.kind() {
            Some(Kind::AllReduce) => 2.0 * others,
            Some(Kind::Broadcast | Kind::Reduce) | None => 1.0,
            Some(_) => others,
        }
    }

    /// The root of a standard collective, and otherwise rank 0.
    pub fn root(&self) -> Rank {
        match self.definition {
            Definition::Standard { root, .. } => root,
            _ => Rank(0),
        }
    }

    /// Whether `rank` has to supply an input buffer.
    pub fn uses_input(&self, rank: Rank) -> bool {
        match self.definition {
            Definition::Standard { kind: Kind::Broadcast | Kind::Scatter, root } => rank == root,
            _ => true,
        }
    }

    /// Whether `rank` has to supply an output buffer.
    pub fn uses_output(&self, rank: Rank) -> bool {
        match self.definition {
            Definition::Standard { kind: Kind::Reduce | Kind::Gather, root } => rank == root,
            _ => true,
        }
    }

    /// Returns the input parts that must be reduced into output part `part` of `rank`. The sum is
    /// empty if that part must stay untouched.
    pub fn required(&self, rank: Rank, part: u32) -> Sum {
        let (kind, root) = match &self.definition {
            Definition::Standard { kind, root } => (*kind, *root),
            Definition::Custom(custom) => {
                let first = rank.index() * custom.output_parts as usize;
                return custom.outputs[first + part as usize].clone();
            }
        };
        match kind {
            _ if !self.uses_output(rank) => Sum::default(),
            Kind::AllReduce | Kind::Reduce | Kind::Barrier => Sum::of(0..self.ranks, 0),
            Kind::AllGather | Kind::Gather => Sum::single(Rank(part), 0),
            Kind::ReduceScatter => Sum::of(0..self.ranks, rank.0),
            Kind::AllToAll => Sum::single(Rank(part), rank.0),
            Kind::Broadcast => Sum::single(root, 0),
            Kind::Scatter => Sum::single(root, rank.0),
        }
    }

    /// Returns the collective that carries gradients back through this one, if both reduce by sums.
    /// Its input has the shape of this one's output. Its output part `p` on rank `r` holds each of
    /// its input parts as often as that part of this one's output holds input part `p` of rank `r`.
    pub fn transposed(&self) -> Self {
        let custom = match &self.definition {
            &Definition::Standard { kind, root } => {
                return Self::standard(kind.transposed(), self.ranks, root);
            }
            Definition::Custom(custom) => custom,
        };
        let Custom { input_parts, output_parts, .. } = *custom;
        let mut terms = vec![Vec::new(); self.ranks as usize * input_parts as usize];
        for (sum, position) in custom.outputs.iter().zip(0..) {
            let (reader, chunk) = (position / output_parts, position % output_parts);
            for term in sum.terms() {
                for rank in term.ranks.clone() {
                    let own = Term { chunk, ranks: reader..reader + 1, times: term.times };
                    terms[(rank * input_parts + term.chunk) as usize].push(own);
                }
            }
        }
        let sum = |terms| Sum::try_from(terms).expect("no two of the terms overlap");
        let custom = Custom {
            name: format!("{}_transposed", custom.name),
            input_parts: output_parts,
            output_parts: input_parts,
            outputs: terms.into_iter().map(sum).collect(),
            ..Custom::default()
        };
        Self { ranks: self.ranks, definition: Definition::Custom(custom) }
    }

    /// Returns the distance, in parts, from the start of the input to the start of the output when
    /// `rank` calls in place. It is negative if the output starts first.
    pub fn in_place_shift(&self, rank: Rank) -> i64 {
        match self.kind() {
            Some(Kind::ReduceScatter | Kind::Scatter) => i64::from(rank.0),
            Some(Kind::AllGather | Kind::Gather) => -i64::from(rank.0),
            _ => 0,
        }
    }

    /// Returns the input chunk that has the same address as output chunk `chunk` when `rank` calls
    /// in place, if there is one. `pieces` is the number of chunks in each part.
    pub fn input_under(&self, rank: Rank, chunk: u32, pieces: u32) -> Option<u32> {
        if let Some(signature) = self.signature() {
            let output = signature.locate(Area::Output, chunk / pieces)?;
            return signature.input_under(output.index).map(|_| chunk);
        }
        let input = i64::from(chunk) + self.in_place_shift(rank) * i64::from(pieces);
        let exists = (0..i64::from(self.input_parts()) * i64::from(pieces)).contains(&input);
        (exists && self.uses_input(rank)).then_some(input as u32)
    }
}

impl Registered {
    /// Returns the buffers that are registered in both.
    pub fn and(self, other: Self) -> Self {
        Self { input: self.input && other.input, output: self.output && other.output }
    }

    /// Returns the buffers that can be registered in a collective of this kind.
    ///
    /// A buffer that only the root has cannot be registered. Neither can the other buffer of a
    /// gather or a scatter, because its offset in the window depends on whether the root calls in
    /// place.
    pub fn all_of(kind: Option<Kind>) -> Self {
        Self {
            input: !matches!(kind, Some(Kind::Broadcast | Kind::Gather | Kind::Scatter)),
            output: !matches!(kind, Some(Kind::Reduce | Kind::Gather | Kind::Scatter)),
        }
    }
}
