//! Finds a block's segment in a fused call, and runs segments in order if they share memory.
//!
//! Only this rank knows whether its segments share memory. Its peers never touch its buffers, so it
//! can order them on its own. That causes no deadlock, because a block then waits only for earlier
//! positions, and those wait for no later one on any rank.

use std::mem::offset_of;

use hocket_plan::abi::{FusedLaunch, MAX_SEGMENTS, Segment, Workspace};

use super::block::ThreadBlock;
use super::call_state::CallState;
use super::parameters::{read, work};
use super::variant::Variant;
use super::wait::{Scope, Waiter};
use crate::backend::Order;
use crate::ir::Val;

/// The buffers of the call that a position belongs to.
pub struct Buffers<'a> {
    pub input: Val<'a>,
    pub output: Val<'a>,
    pub part_bytes: Val<'a>,
    pub chunk_bytes: Val<'a>,
    /// The call's first position.
    pub start: Val<'a>,
}

#[derive(Clone, Copy)]
pub struct Segments<'k, 'a> {
    pub block: ThreadBlock<'k, 'a>,
    pub variant: Variant<'k>,
}

impl<'a> Segments<'_, 'a> {
    pub fn buffers_at(self, position: Val<'a>) -> Buffers<'a> {
        let (block, ir) = (self.block, self.block.ir);
        let [input, output] = [work!(block, input), work!(block, output)];
        let mut words =
            [input, output, work!(block, part_bytes), work!(block, chunk_bytes), ir.u64(0)];
        if self.variant.is_general() {
            // A fused call has zeros in its `Work`. Choosing in place of adding would make LLVM
            // choose between two addresses of parameters, and copy them all to the stack for that.
            let all = words.map(|_| ir.var(ir.u64(0)));
            ir.when(work!(block, segments).is_not(0), || {
                all.iter().zip(self.segment_at(position)).for_each(|(var, own)| _ = var.set(own));
            });
            words = std::array::from_fn(|at| words[at] + all[at].get());
        } else if self.variant.spec().has_segments {
            words = self.segment_at(position);
        }
        let [input, output, part_bytes, chunk_bytes, start] = words;
        Buffers { input, output, part_bytes, chunk_bytes, start }
    }

    /// Returns the fields of the [`Buffers`] of the last segment that starts at or before
    /// `position`.
    fn segment_at(self, position: Val<'a>) -> [Val<'a>; 5] {
        let block = self.block;
        let start_of =
            |index: Val<'a>| read(block, index * 4 + offset_of!(FusedLaunch, starts) as u64, 4);
        let mut index = block.ir.u32(0);
        for bit in (0..MAX_SEGMENTS.ilog2()).rev() {
            let later = index + (1 << bit);
            index = position.narrow().at_least(start_of(later)).select(later, index);
        }
        let segment =
            index * size_of::<Segment>() as u64 + offset_of!(FusedLaunch, segments) as u64;
        let field = |offset: usize, bytes| read(block, segment + offset as u64, bytes).wide();
        [
            field(offset_of!(Segment, input), 8),
            field(offset_of!(Segment, output), 8),
            field(offset_of!(Segment, part_bytes), 4),
            field(offset_of!(Segment, chunk_bytes), 4),
            start_of(index).wide(),
        ]
    }

    fn when_ordered(self, then: impl FnOnce()) {
        if self.variant.spec().has_segments {
            self.block.ir.when(work!(self.block, is_ordered).is_not(0), then);
        }
    }

    fn ended_tiles(self, block: Val<'a>) -> Val<'a> {
        work!(self.block, workspace) + Workspace::ENDED_TILES + block.wide() * 8
    }

    /// In an ordered call, waits until all blocks have ended the segments before that of
    /// `position`. `entry` is what a failed wait reports.
    pub fn await_earlier(
        self,
        (call, waiter): (&CallState<'_, 'a>, &Waiter<'_, 'a>),
        position: impl FnOnce() -> Val<'a>,
        entry: Val<'a>,
    ) {
        let block = self.block;
        self.when_ordered(|| {
            block.backend.checkpoint();
            let ([.., start], slices) = (self.segment_at(position()), work!(block, slices));
            block.distribute(work!(block, blocks), |other| {
                let slice = other - other / slices * slices;
                let tiles = (start.narrow().saturating_sub(slice) + slices - 1) / slices;
                let attempt = || {
                    let ended = block.atomics().load_word(self.ended_tiles(other), Order::Acquire);
                    (ended.at_least(call.clock_at(tiles)), entry)
                };
                block.ir.when(tiles.is_not(0), || waiter.wait(Scope::Thread, attempt));
            });
            block.backend.barrier();
        });
    }

    /// In an ordered call, tells the other blocks that this one has ended so many tiles.
    pub fn announce(self, call: &CallState<'_, 'a>, tiles: Val<'a>) {
        self.when_ordered(|| self.publish(call, tiles));
    }

    /// Waits until all blocks have ended the call, and their writes are visible.
    pub fn await_all(self, (call, waiter): (&CallState<'_, 'a>, &Waiter<'_, 'a>), entry: Val<'a>) {
        let block = self.block;
        self.publish(call, call.tiles());
        block.distribute(work!(block, blocks), |other| {
            let ended = || block.atomics().load_word(self.ended_tiles(other), Order::Acquire);
            waiter.wait(Scope::Thread, || (ended().at_least(call.clock_at(call.tiles())), entry));
        });
        block.backend.barrier();
    }

    fn publish(self, call: &CallState<'_, 'a>, tiles: Val<'a>) {
        let block = self.block;
        block.backend.barrier();
        block.ir.when(block.backend.thread().is(0), || {
            block.atomics().fence();
            block.atomics().store_word(self.ended_tiles(block.index()), call.clock_at(tiles));
        });
    }
}
