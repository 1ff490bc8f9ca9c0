//! What a trial consists of.

use hocket_plan::{Collective, DataType, Operator, Roundings};

use super::routing::RandomRouting;

/// The number of elements after the output that are checked to be unchanged.
pub const GUARD: usize = 64;
/// The byte that fills the output buffer before the call.
pub const POISON: u8 = 0x5a;

/// One call to be checked.
#[derive(Clone, Debug)]
pub struct Trial {
    /// The collective that the call computes.
    pub collective: Collective,
    /// The type of the elements.
    pub data_type: DataType,
    /// The reduction operator.
    pub operator: Operator,
    /// The number of elements in one part of a buffer, which is NCCL's `count`.
    pub count: usize,
    /// Whether the input and the output overlap.
    pub in_place: bool,
    /// The number of elements that precede the input and the output in their buffers.
    pub offset: usize,
    /// The seed of the random inputs.
    pub seed: u64,
    /// What else the trial needs, if its program has types or formulas.
    pub typed: Option<Typed>,
}

/// What a trial of a typed program needs besides its collective.
#[derive(Clone, Debug)]
pub struct Typed {
    /// The number of elements in a row, or zero if the call gives none.
    pub row: usize,
    /// Whether some rows have an infinity, a NaN or only zeros.
    pub has_special_values: bool,
    /// How the tokens choose their experts, if the collective is routed. The trial's count is then
    /// that of a rank that has as many tokens as it may.
    pub routing: Option<RandomRouting>,
    pub(super) roundings: Vec<Roundings>,
}
