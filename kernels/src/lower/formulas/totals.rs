//! Reduces along a row.
//!
//! The order of a row's sum depends on nothing but the row's length. Each span is summed in a tree.
//! Thread `t` then adds the totals of spans `t`, `t + 32` and so on, and a last tree joins the
//! threads. So a row has the same bits in every batch, whichever warps and blocks it falls to.
//!
//! The warps of one block exchange the totals through shared memory, with a barrier. Blocks that
//! share a row store each total together with a flag, in a word that the call uses only once.

use hocket_plan::abi::{MAX_REDUCED_ROW, SPAN_ELEMENTS, SPAN_TOTAL_BYTES, flags};
use hocket_plan::{MAX_ROW_REDUCTIONS, Primitive};
use inkwell::values::InstructionOpcode as Opcode;

use super::Context;
use super::teams::{Strip, Task, first_column, spans_for};
use super::warp::{PerThread, THREADS};
use crate::backend::Order;
use crate::ir::{Val, Var};
use crate::lower::page::Page;
use crate::lower::parameters::{typed_work, work};
use crate::lower::wait::Scope;

/// The most spans whose totals a block holds for one reduction.
const MAX_SPANS: u64 = MAX_REDUCED_ROW / SPAN_ELEMENTS as u64;

/// Consecutive rounds use different totals, so that one barrier for each phase is enough.
const ROUND_TOTALS: u64 = MAX_ROW_REDUCTIONS as u64 * MAX_SPANS;

/// One reduction along one task's row.
#[derive(Clone, Copy)]
pub struct RowReduction<'k, 'a> {
    pub context: Context<'k, 'a>,
    pub task: Task<'a>,
    pub primitive: Primitive,
    /// The reduction's position among those of its formula.
    pub position: u64,
    /// The number of the move's sources.
    pub sources: u64,
}

impl<'a> RowReduction<'_, 'a> {
    /// The number that has no effect on the reduction.
    pub fn neutral(self) -> f32 {
        if self.primitive == Primitive::RowSum { 0.0 } else { f32::NEG_INFINITY }
    }

    pub fn combine(self, a: Val<'a>, b: Val<'a>) -> Val<'a> {
        match self.primitive {
            Primitive::RowSum => a.binary(Opcode::FAdd, b),
            _ => self.context.block.ir.intrinsic("llvm.maxnum", &[a, b]),
        }
    }

    /// Hands the totals of a strip's spans to the row's other warps. `units` has the total of each
    /// thread's unit of each span.
    pub fn publish(self, strip: Strip<'a>, units: Vec<PerThread<'a>>) {
        let (Context { block, flag, .. }, warp) = (self.context, self.context.warp());
        let fold = |own| warp.fold(own, THREADS, |a, b| self.combine(a, b));
        let totals: Vec<_> = units.into_iter().map(fold).collect();
        // Each of the first threads stores the total of one span.
        warp.each(|thread| {
            let own = totals.iter().map(|&total| warp.own(total, thread)).zip(0..);
            let total = own.reduce(|other, (own, span)| (thread.is(span).select(own, other.0), 0));
            let (total, span) = (total.expect("a strip has spans").0, strip.first_span() + thread);
            let exists = span.below(spans_for(strip.row_length));
            let store_flagged = || {
                let word = flag.wide() << 32 | total.reinterpret(flag.ty()).wide();
                let address = self.word(first_column(block) / u64::from(SPAN_ELEMENTS) + span);
                block.ir.when(!block.backend.has_failed(), || {
                    block.atomics().store_word(address, word)
                });
            };
            block.ir.when(thread.below(u64::from(strip.spans)) & exists, || {
                let store_bare = || _ = self.in_block(span).set(total);
                block.ir.if_else(self.context.shares_rows(), store_flagged, store_bare);
            });
        });
    }

    /// Returns the row's total. Unless blocks share the row, a barrier must come after the last
    /// call of [`Self::publish`].
    pub fn collect(self) -> PerThread<'a> {
        let (Context { block, flag, waiter, .. }, warp) = (self.context, self.context.warp());
        let (ir, Strip { first_place, page_start, row_length, .. }) = (block.ir, self.task.strip);
        let own = warp.map(|thread| {
            let sum = ir.var(ir.f32(self.neutral()));
            let poll = || {
                let (spans, has_all) = (spans_for(typed_work!(block, row)), ir.var(ir.bool(true)));
                sum.set(self.add_up(thread, spans, |span| {
                    let word = block.atomics().load_word(self.word(span), Order::Relaxed);
                    has_all.set(has_all.get() & (word >> 32).narrow().is(flag));
                    word.narrow().reinterpret(sum.get().ty())
                }));
                (has_all.get(), page_start + first_place + self.sources)
            };
            let read = |span| self.in_block(span).get();
            ir.if_else(
                self.context.shares_rows(),
                || waiter.wait(Scope::BusyWarp, poll),
                || _ = sum.set(self.add_up(thread, spans_for(row_length), read)),
            );
            sum.get()
        });
        warp.fold(own, THREADS, |a, b| self.combine(a, b))
    }

    /// Combines one thread's share of the totals of `spans` spans.
    fn add_up(
        self,
        thread: Val<'a>,
        spans: Val<'a>,
        total: impl Fn(Val<'a>) -> Val<'a>,
    ) -> Val<'a> {
        let ir = self.context.block.ir;
        let sum = ir.var(ir.f32(self.neutral()));
        // Most rows have no more spans than a warp has threads, and so skip the loop.
        ir.when(thread.below(spans), || _ = sum.set(total(thread)));
        ir.count(ir.var(thread + u64::from(THREADS)), spans, ir.u32(THREADS), |span| {
            ir.keep_loop_rolled();
            sum.set(self.combine(sum.get(), total(span)));
        });
        sum.get()
    }

    fn in_block(self, span: Val<'a>) -> Var<'a> {
        let (block, task) = (self.context.block, self.task);
        let totals = block.backend.row_totals(2 * ROUND_TOTALS as u32 * 4);
        let first = task.parity * ROUND_TOTALS + task.earlier_teams_spans;
        block.ir.at(totals, (first + span + self.position * MAX_SPANS) * 4, block.ir.f32(0.0).ty())
    }

    /// The address of the word for a span, which is counted from the start of the shared row.
    fn word(self, span: Val<'a>) -> Val<'a> {
        let Context { block, half, .. } = self.context;
        let destination = Page::of(block).get(self.task.strip.first_place + self.sources);
        let earlier = destination.tag() >> u64::from(flags::ROW_REDUCTIONS_SHIFT);
        let word = (earlier + self.position) * spans_for(typed_work!(block, row)) + span;
        let row = block.index() >> typed_work!(block, sharing);
        let totals = typed_work!(block, span_totals) + half * work!(block, half_bytes);
        let offset = totals + row * typed_work!(block, row_totals_bytes) + word * SPAN_TOTAL_BYTES;
        work!(block, workspace) + offset.wide()
    }
}
