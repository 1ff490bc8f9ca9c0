//! When each lane of a call was waiting, and when it was moving data.

use hocket_plan::Rank;
use hocket_plan::abi::{RankProgram, Timing, Work};

use crate::device::Memory;
use crate::error::{Result, usage};
use crate::plans::Plan;
use crate::resources::Resources;

/// The number of timings for all lanes together. A lane that runs out records no later stages.
const TIMINGS: u32 = 1 << 16;

/// What a lane is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Activity {
    /// Exchanging the call's number and fingerprint with its peers.
    Prologue,
    /// Waiting for signals, or for the network.
    Waiting,
    /// Moving data and signalling. On a GPU this includes waiting for flagged data.
    Moving,
}

/// A stretch of one lane's time, as its first thread block saw it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Span {
    /// The lane.
    pub lane: u32,
    /// What it was doing.
    pub activity: Activity,
    /// The statement that it had reached, as `file:line`.
    pub origin: Option<String>,
    /// The first of the ranks that it was waiting for.
    pub peer: Option<Rank>,
    /// When it began and ended, in nanoseconds of the host's or the GPU's clock.
    pub time: std::ops::Range<u64>,
}

extern "C" fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64)
}

/// Makes a launch write this many timings for each lane, starting at `address`.
pub(super) fn attach(work: &mut Work, address: u64, timings_per_lane: u32) {
    (work.timeline, work.timings) = (address, timings_per_lane);
    work.clock = now as extern "C" fn() -> u64 as usize as u64;
}

/// The device memory in which the kernel of one call records its timings.
pub struct Timeline {
    memory: Memory,
    timings_per_lane: u32,
}

impl Timeline {
    /// Allocates a timeline for a call with this plan, and points the call's `work` at it.
    pub fn attach(resources: &Resources, plan: &Plan, work: &mut Work) -> Result<Self> {
        if plan.loaded().code.is_none() {
            return usage("a call on the copy engines has no lanes to time");
        }
        let zeros = vec![0; TIMINGS as usize * size_of::<Timing>()];
        let memory = resources.device().allocate(zeros.len() as u64)?;
        // SAFETY: the memory is new, and has this length.
        unsafe { resources.device().write(memory.address, &zeros) }?;
        let timings_per_lane = TIMINGS / plan.loaded().program.lanes;
        attach(work, memory.address, timings_per_lane);
        Ok(Self { memory, timings_per_lane })
    }

    /// Reads what the kernel recorded, once the call has ended.
    pub fn spans(&self, resources: &Resources, program: &RankProgram) -> Result<Vec<Span>> {
        let mut recorded: Vec<Timing> = bytemuck::zeroed_vec(TIMINGS as usize);
        let bytes = bytemuck::cast_slice_mut(&mut recorded);
        // SAFETY: the memory has this length, and only this value refers to it.
        unsafe { resources.device().read(self.memory.address, bytes) }?;

        let mut spans = Vec::new();
        for (all, lane) in recorded.chunks(self.timings_per_lane as usize).zip(0..program.lanes) {
            let mut push = |activity, origin, peer, time| {
                spans.push(Span { lane, activity, origin, peer, time })
            };
            push(Activity::Prologue, None, None, all[0].ready..all[0].done);
            for pair in all[..all.len() - 1].windows(2).take_while(|pair| pair[1].done != 0) {
                let Timing { entry, ready, done } = pair[1];
                let origin = program.blame(entry as usize).1;
                let peer = program.blame(entry as usize + 1).0;
                push(Activity::Waiting, origin.clone(), peer, pair[0].done..ready);
                push(Activity::Moving, origin, None, ready..done);
            }
        }
        Ok(spans)
    }
}
