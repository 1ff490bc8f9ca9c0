//! When each lane of a call has run, for a profiler. Unlike a timeline, this never waits for the
//! call.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use hocket_plan::abi::{Timing, Work};

use super::timeline::attach;
use crate::device::Memory;
use crate::error::Result;
use crate::plans::Plan;
use crate::resources::Resources;

/// The most calls whose times have not been read yet. Further calls are not timed.
const SLOTS: u64 = 1024;
/// A call with more lanes than this is not timed. Profilers keep this many in a fixed array.
const MAX_LANES: u32 = 32;
/// Each lane has one timing for its prologue, and one for its end.
const LANE_BYTES: u64 = 2 * size_of::<Timing>() as u64;
const SLOT_BYTES: u64 = MAX_LANES as u64 * LANE_BYTES;

/// Host memory in which kernels write their times.
pub struct LaneTimers {
    memory: Memory,
    free: Mutex<Vec<u64>>,
}

/// The place for the times of one launch.
pub struct LaneTimer {
    timers: Arc<LaneTimers>,
    slot: u64,
    lanes: u32,
}

/// Nanoseconds of the GPU's clock, or of the host's for a rank on the CPU.
#[derive(Clone, Copy)]
pub struct LaneTimes {
    /// When the lane began its prologue.
    pub start: u64,
    /// When it began its steps.
    pub ready: u64,
    /// When it ended.
    pub end: u64,
}

impl LaneTimers {
    pub fn new(resources: &Resources) -> Result<Arc<Self>> {
        let memory = resources.device().allocate_in_host(SLOTS * SLOT_BYTES)?;
        Ok(Arc::new(Self { memory, free: Mutex::new((0..SLOTS).collect()) }))
    }

    fn free(&self) -> MutexGuard<'_, Vec<u64>> {
        self.free.lock().expect("nothing panics under it")
    }

    /// Makes a launch record its times, if it can.
    pub fn attach(self: &Arc<Self>, plan: &Plan, work: &mut Work) -> Option<LaneTimer> {
        let lanes = plan.loaded().program.lanes;
        plan.loaded().code.as_ref().filter(|code| code.is_timed && lanes <= MAX_LANES)?;
        let slot = self.free().pop()?;
        attach(work, self.memory.address + slot * SLOT_BYTES, 2);
        Some(LaneTimer { timers: self.clone(), slot, lanes })
    }
}

impl LaneTimer {
    /// The number of lanes.
    pub fn lanes(&self) -> u32 {
        self.lanes
    }

    /// Returns the times of all lanes if they have all ended, and otherwise the timer. The place of
    /// a timer that is dropped is never used again, because its kernel may still write there.
    pub fn finish(self) -> std::result::Result<Vec<LaneTimes>, Self> {
        let words = |lane: u32| {
            let first = self.slot * SLOT_BYTES + u64::from(lane) * LANE_BYTES;
            let (ready, done) =
                (std::mem::offset_of!(Timing, ready), std::mem::offset_of!(Timing, done));
            // SAFETY: the slot has these words, and kernels store them atomically.
            let word = |offset| unsafe { self.timers.memory.word(first + offset as u64) };
            [ready, done, size_of::<Timing>() + done].map(word)
        };
        if (0..self.lanes).any(|lane| words(lane)[2].load(Acquire) == 0) {
            return Err(self);
        }
        let take = |lane| words(lane).map(|word| word.swap(0, Relaxed));
        let times =
            (0..self.lanes).map(take).map(|[start, ready, end]| LaneTimes { start, ready, end });
        let times = times.collect();
        self.timers.free().push(self.slot);
        Ok(times)
    }
}
