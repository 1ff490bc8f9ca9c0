//! Combines a number from each of a block's threads.

use hocket_plan::abi::MAX_THREADS;

use super::block::ThreadBlock;
use crate::ir::Val;

/// What [`scan`] finds.
pub struct Scanned<'a> {
    /// The result for this thread and all threads before it.
    pub so_far: Val<'a>,
    /// The result for all threads.
    pub all: Val<'a>,
}

/// Combines the threads' 32-bit numbers in order. Zero must be neutral for `combine`. All threads
/// of the block do this together.
pub fn scan<'a>(
    block: ThreadBlock<'_, 'a>,
    own: Val<'a>,
    combine: impl Fn(Val<'a>, Val<'a>) -> Val<'a>,
) -> Scanned<'a> {
    let (ir, backend) = (block.ir, block.backend);
    let (size, lane) = (u64::from(backend.warp_size()), block.warp_lane());
    let in_warp = (0..size.ilog2()).fold(own, |result, level| {
        let earlier = backend.shuffle(lane - (1 << level), result);
        combine(result, lane.at_least(1 << level).select(earlier, 0))
    });
    let (totals, warp) = (backend.row_totals(MAX_THREADS / 32 * 4), backend.thread() / size);
    let total_of = |warp: Val<'a>| ir.at(totals, warp * 4, own.ty());
    ir.when(lane.is(size - 1), || _ = total_of(warp).set(in_warp));
    backend.barrier();
    let (so_far, all) = (ir.var(in_warp), ir.var(ir.u32(0)));
    ir.for_each(backend.threads() / size, |other| {
        let total = total_of(other).get();
        so_far.set(combine(so_far.get(), other.below(warp).select(total, 0)));
        all.set(combine(all.get(), total));
    });
    backend.barrier();
    Scanned { so_far: so_far.get(), all: all.get() }
}
