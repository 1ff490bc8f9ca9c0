//! Emits the counts kernel, which runs as one block. It never waits for a peer: an allgather before
//! it exchanges the ranks' counts.
//!
//! The kernel only records a wrong count. The call's own kernel reports it, because that kernel
//! knows the peers that have to give up too.

use std::mem::offset_of;

use hocket_plan::abi::{
    CountedBuffer, CountsLaunch, CountsLayout, CountsPhase, CountsSummary, Failure,
};

use super::table::{chunk_bytes, load_word};
use crate::ir::{Val, Var};
use crate::lower::block::ThreadBlock;
use crate::lower::parameters::{field, read, work};
use crate::lower::scan::scan;

macro_rules! launch {
    ($block:expr, $field:ident, $bytes:literal) => {
        field($block, offset_of!(CountsLaunch, $field), $bytes)
    };
}

/// Reads a field of the [`CountedBuffer`] of the input (0) or the output (1).
macro_rules! buffer {
    ($block:expr, $side:expr, $field:ident) => {
        field(
            $block,
            offset_of!(CountsLaunch, buffers)
                + $side * size_of::<CountedBuffer>()
                + offset_of!(CountedBuffer, $field),
            size_of_val(&CountedBuffer::default().$field),
        )
    };
}

/// The check of the gathered counts. Each thread keeps the first fault that it finds.
struct Check<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    /// These are the fields of a [`CountsSummary`].
    failure: Var<'a>,
    value: Var<'a>,
    peer: Var<'a>,
    limit: Var<'a>,
}

pub fn emit(block: ThreadBlock) {
    let (ir, backend) = (block.ir, block.backend);
    backend.await_stream(work!(block, yields_early).is_not(0));
    backend.checkpoint();
    let phase = launch!(block, phase, 4);
    ir.if_else(
        phase.is(CountsPhase::Copy as u64),
        || copy_words(block),
        || {
            let [failure, peer, limit] = [(); 3].map(|()| ir.var(ir.u32(0)));
            let check = Check { block, failure, value: ir.var(ir.u64(0)), peer, limit };
            let longest = check.all_counts();
            ir.if_else(
                phase.is(CountsPhase::Pack as u64),
                || (0..2).for_each(|side| check.pack(side)),
                || check.compare(),
            );
            check.write_summary(longest);
        },
    );
}

fn copy_words(block: ThreadBlock) {
    block.distribute(launch!(block, word_count, 4), |index| {
        let word = read(block, index * 8 + offset_of!(CountsLaunch, words) as u64, 8);
        let position = launch!(block, first_word, 4) + index;
        let address = work!(block, count_table) + position.wide() * 8;
        store_word(block, address, word, block.ir.bool(true));
    });
}

fn store_word<'a>(block: ThreadBlock<'_, 'a>, address: Val<'a>, word: Val<'a>, exists: Val<'a>) {
    block.backend.store(address, Val::join(&[word.narrow(), (word >> 32).narrow()]), 8, exists);
}

fn greater<'a>(a: Val<'a>, b: Val<'a>) -> Val<'a> {
    a.below(b).select(b, a)
}

impl<'a> Check<'_, 'a> {
    fn count(&self, position: Val<'a>, exists: Val<'a>) -> Val<'a> {
        load_word(self.block, work!(self.block, counts) + position.wide() * 8, exists)
    }

    /// The count of a part of this rank's input or output.
    fn count_of(&self, side: usize, part: Val<'a>, exists: Val<'a>) -> Val<'a> {
        self.count(
            buffer!(self.block, side, first) + part * buffer!(self.block, side, step),
            exists,
        )
    }

    /// The address of an item of one of the four lists that follow the summary.
    fn item(&self, list: u64, index: Val<'a>) -> Val<'a> {
        let position = work!(self.block, ranks) * list + index + CountsLayout::SUMMARY as u64;
        work!(self.block, count_table) + position.wide() * 8
    }

    fn fail_if(&self, holds: Val<'a>, failure: Failure, [value, peer, limit]: [Val<'a>; 3]) {
        let ir = self.block.ir;
        ir.when(holds & self.failure.get().is(0), || {
            self.failure.set(ir.u32(failure as u32));
            self.value.set(value);
            self.peer.set(peer);
            self.limit.set(limit);
        });
    }

    /// Checks the thread's share of all ranks' counts, and returns the greatest of those.
    fn all_counts(&self) -> Val<'a> {
        let (block, ir) = (self.block, self.block.ir);
        let (parts, capacity) = (buffer!(block, 0, parts), launch!(block, capacity, 8));
        let (are_shared, longest) = (launch!(block, are_shared, 4).is_not(0), ir.var(ir.u64(0)));
        block.distribute(work!(block, ranks) * parts, |position| {
            let (count, giver) = (self.count(position, ir.bool(true)), position / parts);
            let own = launch!(block, rank, 4) * parts + (position - giver * parts);
            let differs = are_shared & count.is_not(self.count(own, are_shared));
            let report = [count, giver, capacity.narrow()];
            self.fail_if(capacity.below(count), Failure::CountTooLarge, report);
            self.fail_if(differs, Failure::CountsDiffer, report);
            longest.set(greater(longest.get(), count));
        });
        longest.get()
    }

    /// Checks that each peer sends what the host expects.
    fn compare(&self) {
        let (block, always) = (self.block, self.block.ir.bool(true));
        block.distribute(buffer!(block, 1, parts), |peer| {
            let (count, expected) =
                (self.count_of(1, peer, always), load_word(block, self.item(3, peer), always));
            self.fail_if(
                count.is_not(expected),
                Failure::CountsDiffer,
                [count, peer, block.ir.u32(0)],
            );
        });
    }

    /// Writes the addresses of the parts of the input or the output, and checks that they fit.
    fn pack(&self, side: usize) {
        let (block, ir, backend) = (self.block, self.block.ir, self.block.backend);
        let (parts, total) = (buffer!(block, side, parts), ir.var(ir.u32(0)));
        ir.count(ir.var(ir.u32(0)), parts, backend.threads(), |first| {
            let part = first + backend.thread();
            let exists = part.below(parts);
            let count = exists.select(self.count_of(side, part, exists), 0);
            // A count above the capacity is reported as such, and so must not overflow the buffer
            // too.
            let count = launch!(block, capacity, 8).below(count).select(ir.u32(0), count.narrow());
            let sums = scan(block, count, |a, b| a + b);
            let offset = (total.get() + sums.so_far - count).wide() * launch!(block, unit_bytes, 8);
            let address = buffer!(block, side, address) + offset;
            store_word(block, self.item(side as u64, part), address, exists);
            if side == 1 {
                let received = launch!(block, received, 8);
                store_word(
                    block,
                    received + part.wide() * 8,
                    count.wide(),
                    exists & received.is_not(0),
                );
            }
            total.set(total.get() + sums.all);
        });
        let room = buffer!(block, side, room);
        let report = [total.get().wide(), ir.u32(side as u32), room];
        self.fail_if(room.below(total.get()), Failure::BufferTooShort, report);
    }

    /// `longest` is the greatest count that this thread has seen.
    fn write_summary(&self, longest: Val<'a>) {
        let (block, ir) = (self.block, self.block.ir);
        let unit_bytes = launch!(block, unit_bytes, 8);
        let tile_bytes = work!(block, slices).wide() * work!(block, slice_bytes).wide();
        let tiles = (chunk_bytes(block, longest * unit_bytes) + tile_bytes - 1) / tile_bytes;
        let tiles = scan(block, greater(tiles.narrow(), ir.u32(1)), greater).all;

        // The thread with the first kind of failure writes the summary, or else thread 0.
        let failure = self.failure.get();
        let precedence = failure.is(0).select(ir.u32(0), (ir.u32(0xff) - failure) << 16);
        let own = precedence | block.reversed_thread();
        ir.when(scan(block, own, greater).all.is(own), || {
            let is_right = failure.is(0);
            let halves = |low: Val<'a>, high: Val<'a>| high.wide() << 32 | low.wide();
            let field = |offset: usize| work!(block, count_table) + offset as u64;
            let first =
                [is_right.select(unit_bytes, 0), halves(is_right.select(tiles, 1), failure)];
            block.store_pair(field(offset_of!(CountsSummary, unit_bytes)), first);
            let report = [self.value.get(), halves(self.peer.get(), self.limit.get())];
            block.store_pair(field(offset_of!(CountsSummary, value)), report);
        });
    }
}
