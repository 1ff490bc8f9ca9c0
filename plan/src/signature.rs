//! The signature of a collective, which names and types what its caller passes.
//!
//! A schedule knows only one input and one output. If a collective has several *operands* on a
//! side, their parts are numbered through all of them, in the order in which they are declared.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::defaults::is_default;
use crate::{Area, Constant, DataType, Element, MAX_DIRECTLY_ROUTED_RANKS, Partition, Registered};

/// The most operands of a collective, counting its inputs and its outputs.
pub const MAX_OPERANDS: usize = 8;
/// The most arguments of a collective.
pub const MAX_ARGUMENTS: usize = 8;

/// How the elements of an operand lie in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Layout {
    /// All elements are consecutive, and one part follows another.
    #[default]
    Dense,
    /// One part follows another, and the call says how far apart the rows are.
    Strided,
    /// The parts lie side by side: each row of the operand has a row of every part. The call says
    /// how far apart the operand's rows are.
    Columns,
    /// The operand has one element for each row.
    PerRow,
    /// The operand is a list of tensors. Each tensor is cut into a piece for each part, and a part
    /// consists of its pieces of all tensors. The last pieces of a tensor may be padded.
    List,
    /// The operand has a part for each rank's tokens, but holds only the tokens that the call's
    /// [routing](crate::Experts) sends to this rank, in the rows that the routing gives them.
    Routed,
    /// An input that is routed, and may have several rows for a token. Its value for a token is the
    /// sum of those rows in f32, each multiplied by its weight.
    Weighted,
}

impl Layout {
    /// Whether a routing says where the rows are.
    pub fn is_routed(self) -> bool {
        matches!(self, Self::Routed | Self::Weighted)
    }
}

/// A buffer that the caller of a collective passes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Operand {
    /// The operand's name in the program.
    pub name: String,
    /// The number of its parts.
    pub parts: u32,
    /// The type of its elements.
    pub element: Element,
    /// How its elements lie in memory.
    #[serde(default, skip_serializing_if = "is_default")]
    pub layout: Layout,
    /// Whether the caller promises that this input is the same on all ranks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_same: bool,
    /// For an output, the types to which the definition rounds on the way. An algorithm that rounds
    /// to a type that is coarser than all of these and than the output's own type is *lossy*.
    #[serde(default, skip_serializing_if = "is_default")]
    pub roundings: Vec<Element>,
}

impl Operand {
    /// The type of the operand's chunks in a program.
    pub fn value_element(&self) -> Element {
        if self.layout == Layout::Weighted { Element::F32 } else { self.element }
    }
}

/// A value that the caller passes, that is the same on all ranks, and that formulas only read.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Argument {
    /// The argument's name in the program.
    pub name: String,
    /// If the argument is a row, which applies to every row of a chunk, the type of its elements.
    /// Otherwise the argument is one f32.
    pub row: Option<Element>,
    /// The value of a scalar that a call leaves out, if it may be left out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub default: Option<Constant>,
}

/// The operands and the arguments of a collective.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Signature {
    /// The operands that the collective reads.
    pub inputs: Vec<Operand>,
    /// The operands that the collective writes.
    pub outputs: Vec<Operand>,
    /// The arguments.
    pub arguments: Vec<Argument>,
}

/// The operand to which a part belongs.
#[derive(Clone, Copy, Debug)]
pub struct Located<'a> {
    /// The operand's position among all operands, with the inputs before the outputs.
    pub index: usize,
    /// The operand.
    pub operand: &'a Operand,
    /// The part's number within the operand.
    pub part: u32,
}

impl Signature {
    /// The name under which a call of a [routed](Self::is_routed) collective gives its routing.
    pub const ROUTING: &str = "routing";
    /// The name under which a call gives the scales of an output in [`Element::ScaledFp8`].
    pub const SCALES: &str = "scales";

    /// Whether any operand is routed. Each other operand then has a row for each of its rank's own
    /// tokens.
    pub fn is_routed(&self) -> bool {
        self.operands().any(|operand| operand.layout.is_routed())
    }

    /// The sides that peers can address if they are registered. Such a side has just one operand,
    /// which is routed and has one row for a token.
    pub fn registrable(&self, ranks: u32, domains: &Partition) -> Registered {
        let is_possible = ranks <= MAX_DIRECTLY_ROUTED_RANKS
            && domains.is_whole()
            && self.inputs.iter().all(|it| it.layout != Layout::Weighted);
        let is_direct = |side: &[Operand]| {
            matches!(side, [it] if it.layout == Layout::Routed && it.element != Element::ScaledFp8)
                && is_possible
        };
        Registered { input: is_direct(&self.inputs), output: is_direct(&self.outputs) }
    }

    /// Returns all operands, with the inputs before the outputs.
    pub fn operands(&self) -> impl Iterator<Item = &Operand> + Clone {
        self.inputs.iter().chain(&self.outputs)
    }

    /// Returns the operands of the input or of the output, each with the numbers of its parts.
    pub fn side(&self, area: Area) -> impl Iterator<Item = (&Operand, Range<u32>)> {
        let operands = if area == Area::Input { &self.inputs } else { &self.outputs };
        operands.iter().scan(0_u32, |end, operand| {
            let start = std::mem::replace(end, end.saturating_add(operand.parts));
            Some((operand, start..*end))
        })
    }

    /// Finds the operand that holds a part of the input or of the output.
    pub fn locate(&self, area: Area, part: u32) -> Option<Located<'_>> {
        let first = if area == Area::Input { 0 } else { self.inputs.len() };
        let (index, (operand, parts)) =
            (first..).zip(self.side(area)).find(|(_, (_, parts))| parts.contains(&part))?;
        Some(Located { index, operand, part: part - parts.start })
    }

    /// Returns the input that a call may pass as the output at `index` too. That is the input with
    /// the same parts, if it also has the same type and layout. An element of a `per_row` input is
    /// read by many threads, so no output may replace it. A routed collective is never in place.
    pub fn input_under(&self, index: usize) -> Option<usize> {
        let (output, parts) = self.side(Area::Output).nth(index.checked_sub(self.inputs.len())?)?;
        self.side(Area::Input).position(|(input, own)| {
            (own, input.element, input.layout) == (parts.clone(), output.element, output.layout)
                && input.layout != Layout::PerRow
                && !self.is_routed()
        })
    }

    /// The type of a call, which is that of the first operand or row that declares none. `type_of`
    /// gives the type that the call passes for a name. If all declare a type, the call's type only
    /// sets the nominal lengths, and is bf16.
    pub fn call_type(&self, type_of: impl Fn(&str) -> Option<DataType>) -> DataType {
        let operands = self.operands().map(|it| (&it.name, Some(it.element)));
        let mut all = operands.chain(self.arguments.iter().map(|it| (&it.name, it.row)));
        let first = all.find(|it| it.1 == Some(Element::OfCall));
        first.and_then(|(name, _)| type_of(name)).unwrap_or(DataType::Bf16)
    }

    /// Whether a call has to give the length of a row, whatever the formulas are.
    pub fn has_rows(&self) -> bool {
        self.operands().any(|operand| !matches!(operand.layout, Layout::Dense | Layout::List))
            || self.arguments.iter().any(|argument| argument.row.is_some())
    }

    /// Checks the rules that every signature has to keep.
    pub fn check(&self) -> Result<(), String> {
        let rows = self.arguments.iter().filter_map(|argument| argument.row);
        let unrouted = self.outputs.iter().filter(|operand| operand.layout != Layout::Routed);
        let mut elements = self.inputs.iter().chain(unrouted).map(|it| it.element).chain(rows);
        let is_per_row = |operand: &Operand| operand.layout == Layout::PerRow;
        Err(if self.operands().count() > MAX_OPERANDS {
            format!("a collective has at most {MAX_OPERANDS} operands")
        } else if self.arguments.len() > MAX_ARGUMENTS {
            format!("a collective has at most {MAX_ARGUMENTS} arguments")
        } else if self.operands().any(|operand| operand.parts == 0) {
            "every operand needs at least one part".into()
        } else if elements.any(|element| element == Element::ScaledFp8) {
            format!("only scratch and a `routed` output can hold {}", Element::ScaledFp8)
        } else if self.arguments.iter().any(|it| it.row.is_some() && it.default.is_some()) {
            "only a scalar can have a default".into()
        } else if self.outputs.iter().any(|operand| operand.is_same) {
            "only an input can be declared `same`".into()
        } else if self.inputs.first().is_none_or(is_per_row) {
            "the first input cannot be `per_row`".into()
        } else {
            return if self.is_routed() { self.check_routed() } else { Ok(()) };
        })
    }

    fn check_routed(&self) -> Result<(), String> {
        let has_own_tokens = |it: &Operand| {
            it.parts == 1 && matches!(it.layout, Layout::Dense | Layout::Strided | Layout::PerRow)
        };
        let names = self.operands().map(|it| &it.name);
        let mut names = names.chain(self.arguments.iter().map(|it| &it.name));
        Err(if self.outputs.iter().any(|it| it.layout == Layout::Weighted) {
            "only an input can be declared `weighted`".into()
        } else if self.outputs.iter().filter(|it| it.element == Element::ScaledFp8).count() > 1 {
            format!("at most one output can hold {}", Element::ScaledFp8)
        } else if self.operands().any(|it| it.is_same) {
            "no operand of a routed collective can be declared `same`".into()
        } else if !self.operands().all(|it| it.layout.is_routed() || has_own_tokens(it)) {
            "beside a routed operand, each other operand has one part, and is neither `list` nor \
             `columns`"
                .into()
        } else if let Some(name) = names.find(|it| [Self::ROUTING, Self::SCALES].contains(&&***it))
        {
            format!("`{name}` has a meaning already in a routed collective")
        } else {
            return Ok(());
        })
    }
}
