//! The schedule, which is the compiler's output. Each rank has lanes of steps, and each step waits,
//! moves chunks and signals. Only the lanes of a [`Symmetry`]'s representatives are stored.
//!
//! A schedule is plain data, and may be wrong in any way until [`crate::verify()`] has accepted it.
//! `docs/schedules.md` gives its meaning in full.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::defaults::is_default;
use crate::{
    Area, AxisSet, Collective, Element, Formula, FormulaId, Fused, LaneId, Layout, Links, Located,
    NicReach, Origin, OriginId, Partition, Place, Rank, Registered, Scratch, StepId, Symmetry,
};

/// A flag for each of the two sides of a [`Move`].
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(deny_unknown_fields)]
pub struct Sides {
    /// The flag for the move's sources.
    pub from: bool,
    /// The flag for the move's destinations.
    pub to: bool,
}

/// What a [`Move`] computes. Without a formula, it reduces its sources in order, and all its places
/// have the call's type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Function {
    /// Leaves the result as it is.
    #[default]
    Identity,
    /// The last step of the call's operator, which divides an average. It belongs in the reduction
    /// that adds the last missing rank's input.
    Finish,
    /// One of the schedule's formulas, which says everything that the move computes.
    Formula(FormulaId),
}

impl Function {
    /// Looks up the function's formula, if it has one.
    pub fn formula(self, formulas: &[Formula]) -> Option<&Formula> {
        match self {
            Self::Formula(id) => formulas.get(id.index()),
            _ => None,
        }
    }

    /// Returns the function for a move that does or does not complete a reduction.
    pub fn finishing(completes: bool) -> Self {
        if completes { Self::Finish } else { Self::Identity }
    }
}

/// A copy or a reduction of one chunk. It reduces its sources in order, and writes the result to
/// every destination. A move with a place in another domain is a put or a get over the network.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Move {
    /// The sources.
    pub from: SmallVec<[Place; 2]>,
    /// The destinations.
    pub to: SmallVec<[Place; 2]>,
    /// The position of the moved chunk within its part. This determines the length of the move,
    /// because the last chunks of a part can be shorter than the others.
    pub piece: u32,
    /// What the move computes.
    #[serde(skip_serializing_if = "is_default")]
    pub applies: Function,
    /// The sides that consist of the same chunk on every rank of the domain, so that an NVLink
    /// switch can read or write them in one operation.
    #[serde(skip_serializing_if = "is_default")]
    pub multicast: Sides,
    /// The axes along which a reduction's images keep the order of their sources.
    ///
    /// Every rank of a direct allreduce adds up the inputs of ranks 0, 1, 2 and so on, but shifting
    /// those sources by one would start with rank 1. So the position of a source is read as digits,
    /// with these axes as the highest, and a shift rotates the position too.
    #[serde(skip_serializing_if = "is_default")]
    pub keeps_order: AxisSet,
    /// The source line that the move came from.
    pub origin: OriginId,
    /// The other lines whose work the move does, if there are any.
    #[serde(skip_serializing_if = "is_default")]
    pub fused: Option<Box<Fused>>,
}

impl Move {
    /// Returns the line that asked for the source at `position`.
    pub fn origin_of_source(&self, position: usize) -> OriginId {
        self.fused.as_ref().and_then(|it| it.places.get(position).copied()).unwrap_or(self.origin)
    }

    /// Returns the line that asked for the destination at `position`.
    pub fn origin_of_destination(&self, position: usize) -> OriginId {
        self.origin_of_source(self.from.len() + position)
    }

    /// Returns all lines whose work the move does. A line may come more than once.
    pub fn origins(&self) -> impl Iterator<Item = OriginId> {
        let others = self.fused.iter().flat_map(|it| it.places.iter().chain(&it.reductions));
        std::iter::once(self.origin).chain(others.copied())
    }

    /// Returns the number of sources of a reduction or of a formula, or zero for a copy.
    pub(crate) fn reduced_sources(&self) -> usize {
        let computes = self.from.len() > 1 || matches!(self.applies, Function::Formula(_));
        if computes { self.from.len() } else { 0 }
    }
}

/// A wait, which holds a step back until a step of another lane has signalled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wait {
    /// The rank that signals.
    pub rank: Rank,
    /// The lane that signals.
    pub lane: LaneId,
    /// The step that signals.
    pub step: StepId,
    /// Whether the wait is for that step as it ran [`Scratch::depth`] tiles earlier. In the first
    /// tiles of a call, such a wait does nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub credit: bool,
}

/// What a signal promises to the lanes that wait for it, from the weakest promise to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum SignalKind {
    /// The signalling lane has finished its reads up to this step. The signal is sent only if a
    /// later tile will reuse this tile's scratch.
    Credit,
    /// The signalling lane has finished its reads up to this step. This signal needs no fence.
    Done,
    /// The signalling lane has finished its reads up to this step, and its writes are visible.
    Data,
}

/// A signal, which tells a rank that a step has finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Signal {
    /// The rank that is told.
    pub to: Rank,
    /// What that rank may conclude.
    pub kind: SignalKind,
}

/// One entry of a lane. A step waits, then makes its moves in any order, and then signals.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Step {
    /// The signals that the step waits for. It also waits for any packets and lines that it reads.
    #[serde(skip_serializing_if = "is_default")]
    pub waits: SmallVec<[Wait; 2]>,
    /// The step's copies and reductions.
    #[serde(skip_serializing_if = "is_default")]
    pub moves: Vec<Move>,
    /// The signals that the step sends after its moves.
    #[serde(skip_serializing_if = "is_default")]
    pub signals: SmallVec<[Signal; 2]>,
}

/// A sequence of steps, repeated for each tile of the call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Lane {
    /// The ranks that must have started the same call before this lane begins.
    #[serde(skip_serializing_if = "is_default")]
    pub agree_first: Vec<Rank>,
    /// The steps.
    pub steps: Vec<Step>,
    /// What the lane waits for once, after its last tile.
    #[serde(skip_serializing_if = "is_default")]
    pub closing: Vec<Wait>,
    /// The ranks that must have started the same call before this lane ends.
    #[serde(skip_serializing_if = "is_default")]
    pub agree_last: Vec<Rank>,
}

/// An algorithm that has been compiled for one target. The kernels and the runtime know nothing
/// else about the algorithm.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    /// The algorithm's name.
    pub name: String,
    /// The collective that the schedule has to compute.
    pub collective: Collective,
    /// The pairs of ranks that may communicate directly.
    pub links: Links,
    /// The sets of ranks that can address each other's memory.
    pub domains: Partition,
    /// The memory that puts and gets may use.
    pub nic_reach: NicReach,
    /// The number of chunks in each part of the input and the output.
    pub pieces: u32,
    /// The buffers that peers address directly.
    pub registered: Registered,
    /// Whether ranks may call the schedule in place. If so, each rank may choose for itself.
    pub in_place: bool,
    /// The scratch that each rank needs.
    pub scratch: Scratch,
    /// The formulas that moves refer to.
    pub formulas: Vec<Formula>,
    /// Whether the schedule may round more coarsely than the collective's definition does.
    pub is_lossy: bool,
    /// The source lines that moves refer to.
    pub origins: Vec<Origin>,
    /// The symmetry that gives the lanes of the ranks that are not listed.
    pub symmetry: Symmetry,
    /// The lanes of each representative, in order of rank.
    pub ranks: Vec<Vec<Lane>>,
}

impl Schedule {
    /// Whether a move of `rank` is a put or a get.
    pub fn crosses_network(&self, rank: Rank, one: &Move) -> bool {
        let is_remote = |place: &Place| self.domains.separates(rank, place.rank);
        !self.domains.is_whole() && one.from.iter().chain(&one.to).any(is_remote)
    }

    /// Whether the schedule has operands with types, or formulas.
    pub fn is_typed(&self) -> bool {
        !self.formulas.is_empty() || self.collective.signature().is_some()
    }

    /// The formula of a move, if it has one.
    pub fn formula_of(&self, one: &Move) -> Option<&Formula> {
        one.applies.formula(&self.formulas)
    }

    /// The formula of a move, or else one that does the same as the move.
    pub(crate) fn whole_formula(&self, one: &Move) -> Formula {
        let plain = || Formula::plain(Element::OfCall, one.from.len());
        self.formula_of(one).cloned().unwrap_or_else(plain)
    }

    /// The operand to which a place belongs, if the collective has a signature.
    pub fn operand_at(&self, place: Place) -> Option<Located<'_>> {
        let signature = self.collective.signature().filter(|_| place.area.is_callers())?;
        signature.locate(place.area, place.chunk / self.pieces)
    }

    /// If a move is *plain*, returns the type of its places. Such a move is a copy or a reduction
    /// in one type, and all its places are dense.
    pub fn plain_element(&self, one: &Move) -> Option<Element> {
        let mut operands = one.from.iter().chain(&one.to).filter_map(|&it| self.operand_at(it));
        let is_dense = operands.all(|it| it.operand.layout == Layout::Dense);
        self.formula_of(one)
            .map_or(Some(Element::OfCall), Formula::plain_element)
            .filter(|_| is_dense)
    }

    /// The number of reductions along rows that a move makes.
    pub fn row_reductions(&self, one: &Move) -> u32 {
        let primitives = self.formula_of(one).into_iter().flat_map(Formula::primitives);
        primitives.filter(|primitive| primitive.reduces_rows()).count() as u32
    }

    /// Names a place, by its operand if it belongs to one.
    pub fn name_of(&self, place @ Place { area, rank, chunk }: Place) -> String {
        match area.is_callers() {
            true => self.collective.chunk_name(area, rank, chunk, self.pieces),
            false => place.to_string(),
        }
    }

    /// The number of chunks in each rank's `area`.
    pub fn chunks(&self, area: Area) -> u64 {
        let parts = match (area, area.staging_index()) {
            (_, Some(index)) => return self.scratch.slots[index].into(),
            (Area::Input, _) => self.collective.input_parts(),
            _ => self.collective.output_parts(),
        };
        u64::from(parts) * u64::from(self.pieces)
    }

    /// Whether `rank` has `area`. In some collectives only the root has an input or an output.
    pub(crate) fn supplies(&self, rank: Rank, area: Area) -> bool {
        match area {
            Area::Input => self.collective.uses_input(rank),
            Area::Output => self.collective.uses_output(rank),
            _ => true,
        }
    }

    /// Returns all lanes of all representatives, each with its rank and its number.
    pub fn lanes(&self) -> impl Iterator<Item = (Rank, LaneId, &Lane)> {
        self.ranks.iter().enumerate().flat_map(|(position, lanes)| {
            let rank = self.symmetry.representative(position);
            lanes.iter().enumerate().map(move |(id, lane)| (rank, LaneId::at(id), lane))
        })
    }

    /// The number of steps and moves that are stored.
    pub fn size(&self) -> u64 {
        let steps = self.ranks.iter().flatten().flat_map(|lane| &lane.steps);
        steps.map(|step| 1 + step.moves.len() as u64).sum()
    }

    pub(crate) fn without_lanes(&self) -> Self {
        Self {
            name: self.name.clone(),
            collective: self.collective.clone(),
            links: self.links.clone(),
            domains: self.domains.clone(),
            formulas: self.formulas.clone(),
            origins: self.origins.clone(),
            symmetry: self.symmetry.clone(),
            ranks: Vec::new(),
            ..*self
        }
    }
}
