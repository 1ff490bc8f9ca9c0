//! Reads the table of counts. In the general kernel, each method first checks whether the call is
//! uneven.

use std::mem::offset_of;

use hocket_plan::abi::{CountsLayout, CountsSummary, EntryKind, VECTOR_BYTES};

use crate::ir::Val;
use crate::lower::block::ThreadBlock;
use crate::lower::failure::WaitReport;
use crate::lower::parameters::work;
use crate::lower::variant::Variant;

/// Slices that start on a cache line share no line with another block.
const LINE_BYTES: u64 = 128;

pub fn load_word<'a>(block: ThreadBlock<'_, 'a>, address: Val<'a>, exists: Val<'a>) -> Val<'a> {
    let halves = block.backend.load(address, 8, exists);
    halves.lane(1).wide() << 32 | halves.lane(0).wide()
}

/// The length of a chunk of a part.
pub fn chunk_bytes<'a>(block: ThreadBlock<'_, 'a>, part_bytes: Val<'a>) -> Val<'a> {
    let pieces = work!(block, pieces).wide();
    ((part_bytes + pieces - 1) / pieces + (VECTOR_BYTES - 1)) & !(VECTOR_BYTES - 1)
}

/// The table of a kernel that runs uneven calls.
#[derive(Clone, Copy)]
pub struct CountTable<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    is_general: bool,
}

impl<'k, 'a> CountTable<'k, 'a> {
    pub fn of(block: ThreadBlock<'k, 'a>, variant: Variant) -> Option<Self> {
        variant.spec().is_uneven.then_some(Self { block, is_general: variant.is_general() })
    }

    fn is_used(self) -> Val<'a> {
        match self.is_general {
            true => work!(self.block, count_table).is_not(0),
            false => self.block.ir.bool(true),
        }
    }

    fn field(self, offset: usize) -> Val<'a> {
        work!(self.block, count_table) + offset as u64
    }

    /// The number of the call's tiles.
    pub fn tiles(self) -> Val<'a> {
        let (address, is_used) = (self.field(offset_of!(CountsSummary, tiles)), self.is_used());
        let stored = self.block.backend.load(address, 4, is_used).lane(0);
        is_used.select(stored, work!(self.block, tiles))
    }

    /// Emits `fail` for the case that the counts kernel has found a wrong count.
    pub fn on_failure(self, fail: impl FnOnce(WaitReport<'a>)) {
        let (block, always) = (self.block, self.block.ir.bool(true));
        let half_word = |offset| block.backend.load(self.field(offset), 4, always).lane(0);
        block.ir.when(self.is_used(), || {
            let failure = half_word(offset_of!(CountsSummary, failure));
            block.ir.when(failure.is_not(0), || {
                let value = load_word(block, self.field(offset_of!(CountsSummary, value)), always);
                let report = WaitReport {
                    entry: half_word(offset_of!(CountsSummary, limit)),
                    call: Some(value),
                    failure,
                    peer: half_word(offset_of!(CountsSummary, peer)),
                };
                fail(report);
            });
        });
    }

    /// Returns the address that the slice at `position` has in the caller's buffers, and its
    /// length. `[kind, part, detail]` come from an entry. If that entry is no place or the call is
    /// even, this returns `otherwise`.
    pub fn slice(
        self,
        [kind, part, detail]: [Val<'a>; 3],
        (position, tiles): (Val<'a>, Val<'a>),
        otherwise: [Val<'a>; 2],
    ) -> [Val<'a>; 2] {
        let (block, ir) = (self.block, self.block.ir);
        let [address, length] = otherwise.map(|value| ir.var(value));
        ir.when(self.is_used() & kind.below(EntryKind::Counter as u64), || {
            let (pieces, always) = (work!(block, pieces), ir.bool(true));
            let number = detail / pieces;
            let count = load_word(block, work!(block, counts) + number.wide() * 8, always);
            let unit = load_word(block, self.field(offset_of!(CountsSummary, unit_bytes)), always);
            let word = kind.is(EntryKind::Input as u64).select(part, part + work!(block, ranks));
            let word = self.field(8 * CountsLayout::SUMMARY) + word.wide() * 8;
            let start = load_word(block, word, kind.below(EntryKind::Scratch as u64));

            let (part_bytes, positions) =
                (count * unit, tiles.wide() * work!(block, slices).wide());
            let chunk_bytes = chunk_bytes(block, part_bytes);
            let share =
                ((chunk_bytes + positions - 1) / positions + (LINE_BYTES - 1)) & !(LINE_BYTES - 1);
            let slice_bytes = share.min(work!(block, slice_bytes).wide());
            let in_chunk = position * slice_bytes;
            let in_part = (detail - number * pieces).wide() * chunk_bytes + in_chunk;
            let remaining =
                part_bytes.saturating_sub(in_part).min(chunk_bytes.saturating_sub(in_chunk));
            address.set(start + in_part);
            length.set(remaining.min(slice_bytes));
        });
        [address.get(), length.get()]
    }
}
