//! Records when each stage became ready and when it ended, for the timeline of a call.
//!
//! Only the first block of each lane records. A kernel that is not timed contains none of this.

use std::mem::offset_of;

use hocket_plan::abi::Timing;

use super::block::ThreadBlock;
use super::parameters::work;
use super::variant::Variant;
use crate::ir::{Val, Var};

/// Writes a [`Timing`] for the prologue, for each stage and for the end.
pub struct StageTimer<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    is_enabled: bool,
    /// The block's index among the blocks of its lane.
    slice: Val<'a>,
    /// The number of stages that have ended.
    stages: Var<'a>,
}

impl<'k, 'a> StageTimer<'k, 'a> {
    /// `stages` is a persistent counter that only the timer may use from now on.
    pub fn new(
        block: ThreadBlock<'k, 'a>,
        variant: Variant,
        slice: Val<'a>,
        stages: Var<'a>,
    ) -> Self {
        Self { block, is_enabled: variant.is_timed(), slice, stages }
    }

    /// Records that the waits of the stage at `entry` are over. A kernel on the host can resume
    /// the stage and get here again, and then the later time replaces the earlier.
    pub fn record_ready(&self, entry: Val<'a>) {
        self.when_timed(|| self.record(entry, offset_of!(Timing, ready)));
    }

    pub fn record_done(&self, entry: Val<'a>) {
        self.when_timed(|| {
            self.record(entry, offset_of!(Timing, done));
            self.stages.set(self.stages.get() + 1);
        });
    }

    pub fn record_end(&self) {
        self.when_timed(|| {
            let (block, last) = (self.block, work!(self.block, timings) - 1);
            self.write(block.ir.bool(true), last, |timing| {
                let now = block.backend.now(work!(block, clock));
                block.atomics().fence();
                block.atomics().store_word(timing + offset_of!(Timing, done) as u64, now);
            });
        });
    }

    fn when_timed(&self, then: impl FnOnce()) {
        if self.is_enabled {
            self.block.ir.when(work!(self.block, timings).is_not(0), then);
        }
    }

    fn record(&self, entry: Val<'a>, field: usize) {
        let (block, atomics, stages) = (self.block, self.block.atomics(), self.stages.get());
        self.write(stages.below(work!(block, timings) - 1), stages, |timing| {
            atomics.store_word(timing + offset_of!(Timing, entry) as u64, entry.wide());
            atomics.store_word(timing + field as u64, block.backend.now(work!(block, clock)));
        });
    }

    /// Once all threads have arrived, has one of them `write` the lane's timing at `position`.
    fn write(&self, has_room: Val<'a>, position: Val<'a>, write: impl FnOnce(Val<'a>)) {
        let (block, backend) = (self.block, self.block.backend);
        backend.barrier();
        block.ir.when((self.slice | backend.thread()).is(0) & has_room, || {
            let index = block.index() / work!(block, slices) * work!(block, timings) + position;
            write(work!(block, timeline) + index.wide() * size_of::<Timing>() as u64);
        });
    }
}
