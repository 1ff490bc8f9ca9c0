//! The parts of a model: the costs and dependencies of each step and each lane. Times are in
//! microseconds. A range refers to one of the model's lists.

use std::ops::Range;

use hocket_plan::Rank;

use crate::orbits::ResourceId;

/// The index of a step among all steps of the schedule. The steps of one lane are consecutive.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StepIndex(pub u32);

/// A step that another step waits for.
#[derive(Clone, Copy)]
pub(crate) struct Dependency {
    pub step: StepIndex,
    /// Whether the wait is for a credit. The awaited step then belongs to the earlier tile that
    /// last used the same scratch memory.
    pub is_credit: bool,
    pub latency: f32,
}

/// The time that one block's step needs from a link or a proxy.
#[derive(Clone, Copy)]
pub(crate) struct Load {
    pub resource: ResourceId,
    pub fixed: f32,
    /// The time for each byte of a slice, which is added to `fixed`.
    pub per_byte: f64,
}

/// The time that a step needs from its rank's memory, for each byte of a slice.
#[derive(Clone, Copy, Default)]
pub(crate) struct Accesses {
    /// The time if all accesses hit the cache.
    pub cached: f32,
    /// The extra time if the caller's buffers have left the cache since the previous call.
    pub cold: f32,
    /// The extra time if a tile's data leaves the cache before the tile uses it again.
    pub evicted: f32,
}

/// What one step waits for, and the time that it needs from each resource.
pub(crate) struct StepCost {
    pub dependencies: Range<u32>,
    pub loads: Range<u32>,
    pub accesses: Accesses,
    /// The latency before the step's data starts to move.
    pub before: f32,
    /// The block's own time for each byte of a slice.
    pub per_byte: f32,
    /// The time from the end of the step's transfers until the step signals.
    pub after: f32,
    /// The further time until the lane learns that the step's puts have completed, and goes on.
    pub flush: f32,
    /// Whether the step issues puts or gets. The network serves the blocks' messages one after
    /// another.
    pub posts: bool,
}

/// One lane's steps, and what the lane waits for before and after them.
pub(crate) struct LaneCost {
    pub rank: Rank,
    pub steps: Range<u32>,
    /// The time until the lane has learned that its peers have started the call.
    pub opening: f32,
    /// The dependencies that the lane waits for after its last tile.
    pub closing: Range<u32>,
}
