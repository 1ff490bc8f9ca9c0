//! The question that the runtime asks about a new kind of call, and the answer that it gets.

use hocket_plan::{DataType, Engine, Kind, Operator, Rank, ReductionOrder, Registered, Target};

use crate::tuning::Tuning;
use hocket_topology::Hardware;

/// A call, as far as the choice of a schedule may depend on it. All ranks ask the same.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Query<'a> {
    /// The machine.
    pub hardware: &'a Hardware,
    /// The standard collective, unless the algorithm computes a user's own.
    pub kind: Option<Kind>,
    /// The algorithm, if the call names one.
    pub algorithm: Option<&'a str>,
    /// The type of the elements.
    pub data_type: DataType,
    /// How elements are reduced.
    pub operator: Operator,
    /// The root.
    pub root: Rank,
    /// The larger of a rank's two buffers, rounded up to a power of two.
    pub bytes: u64,
    /// The buffers that peers can address.
    pub registered: Registered,
    /// Whether any rank may be calling in place.
    pub in_place: bool,
    /// Whether a multicast switch can reach the workspace, and the buffers that are registered.
    pub has_multicast: bool,
    /// The most blocks that the call may use.
    pub max_blocks: u32,
    /// The order in which the schedule has to reduce, on an invariant communicator.
    pub reduction_order: Option<&'a ReductionOrder>,
    /// What the call forces.
    pub tuning: Tuning,
}

impl<'a> Query<'a> {
    /// A call on plain buffers that sums, has rank 0 as its root, and names and forces nothing.
    pub fn new(
        hardware: &'a Hardware,
        kind: Option<Kind>,
        data_type: DataType,
        bytes: u64,
    ) -> Self {
        Self {
            hardware,
            kind,
            algorithm: None,
            data_type,
            operator: Operator::Sum,
            root: Rank(0),
            bytes: bytes.next_power_of_two(),
            registered: Registered::NEITHER,
            in_place: true,
            has_multicast: hardware.has_multicast,
            max_blocks: hardware.blocks,
            reduction_order: None,
            tuning: Tuning::default(),
        }
    }
}

/// Names one schedule.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Recipe {
    /// The algorithm's name.
    pub algorithm: String,
    /// Whether the built-in algorithm is meant, even if a user's own has its name.
    pub is_built_in: bool,
    /// What it is compiled for.
    pub target: Target,
}

/// How to run a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The schedule.
    pub recipe: Recipe,
    /// What moves its copies.
    pub engine: Engine,
    /// The number of blocks, which the runtime fits to the lanes and to the call's bounds.
    pub blocks: u32,
    /// The threads in a block.
    pub threads: u32,
    /// The most bytes of a chunk that a block takes in one tile.
    pub slice_bytes: u64,
}
