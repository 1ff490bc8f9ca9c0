//! Divides the rows of a batch of moves among teams of warps, and reduces along the rows.
//!
//! A formula runs in *phases*, with a barrier after each phase that ends in reductions along the
//! row. A warp keeps its first spans of a row in registers from phase to phase, and computes any
//! further ones again. It writes only in the last phase, so a call in place loses no source.
//!
//! The order of a row's sum depends on nothing but the row's length. Each span is summed in a tree.
//! Thread `t` then adds the totals of spans `t`, `t + 32` and so on, and a last tree joins the
//! threads. So a row has the same bits in every batch, whichever team it falls to.

use hocket_plan::abi::{Access, MAX_REDUCED_ROW, SPAN_ELEMENTS};
use hocket_plan::{Formula, MAX_ROW_REDUCTIONS, Node, NodeId, Primitive};
use inkwell::values::InstructionOpcode as Opcode;
use inkwell::values::PointerValue;

use super::accesses::{Accesses, Place, Span};
use super::evaluation::{Evaluator, Known};
use super::warp::{PerThread, THREADS};
use crate::ir::{Val, Var};
use crate::lower::block::ThreadBlock;
use crate::lower::page::{Batch, Page};
use crate::lower::parameters::{typed_work, work};
use crate::lower::variant::Variant;
use crate::lower::wait::Waiter;

/// The most spans whose totals a block holds for one reduction.
const MAX_SPANS: u32 = MAX_REDUCED_ROW as u32 / SPAN_ELEMENTS;

/// Consecutive rounds of rows use different totals, so that one barrier for each phase is enough.
const TOTALS_BYTES: u32 = 2 * MAX_ROW_REDUCTIONS as u32 * MAX_SPANS * 4;

/// See [`Span::registers`]. Units that may be misaligned get half as many.
const LOADED_REGISTERS: u32 = 36;

/// One team's work in one round.
#[derive(Clone, Copy)]
struct Row<'a> {
    /// The warp's first span.
    first: Span<'a>,
    /// The number of elements from one of the warp's spans to its next.
    stride: Val<'a>,
    /// The index among the block's totals of the row's first span, for the first reduction.
    first_total: Val<'a>,
}

/// Emits a batch of moves that apply one formula.
pub struct FormulaMover<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    evaluator: Evaluator<'k, 'a>,
    to: &'k [Access],
    has_rows: bool,
    /// For each node, the first phase in which it can be computed.
    phases: Vec<u32>,
    reductions: Vec<NodeId>,
}

impl<'k, 'a> FormulaMover<'k, 'a> {
    pub fn new(
        block: ThreadBlock<'k, 'a>,
        variant: Variant<'k>,
        waiter: &'k Waiter<'k, 'a>,
        formula: &'k Formula,
        (from, to): (&'k [Access], &'k [Access]),
        flag: Val<'a>,
    ) -> Self {
        let arguments = variant.shape().typing().map_or(&[][..], |typing| &typing.arguments);
        let is_row =
            |it| matches!(it, Primitive::Argument(at) if arguments[usize::from(at)].is_some());
        let has_rows = formula.has_rows()
            || formula.primitives().any(is_row)
            || from.iter().chain(to).any(|it| matches!(it, Access::Strided(_) | Access::PerRow));
        let Ok(phases) = formula.evaluate(from.iter().map(|_| 0), |primitive, operands| {
            let latest = operands.iter().copied().fold(0, u32::max);
            Ok::<_, std::convert::Infallible>(latest + u32::from(primitive.reduces_rows()))
        });
        let nodes = formula.primitives().zip((0..).map(NodeId));
        let reductions = nodes.filter(|it| it.0.reduces_rows()).map(|it| it.1).collect();
        let evaluator = Evaluator::new(Accesses { block, variant, waiter, flag }, formula, from);
        Self { block, evaluator, to, has_rows, phases, reductions }
    }

    /// The number of spans that a warp works on at once.
    fn kept_spans(&self) -> u32 {
        match self.has_rows {
            // The CPU counts as not aligned.
            _ if !self.evaluator.accesses.variant.is_aligned() => 1,
            true => 2,
            false => (8 / self.evaluator.sources.len() as u32).clamp(1, 4),
        }
    }

    pub fn run(&self, batch: Batch<'a>) {
        let (backend, evaluator) = (self.block.backend, &self.evaluator);
        // A kernel that returns from a wait resumes at the start of the stage, and would repeat the
        // stage's writes. So it waits for all packets before it writes anything.
        let is_flagged = |place: &Place| place.access == Access::Packets;
        let packets: Vec<_> = evaluator.sources.values().copied().filter(is_flagged).collect();
        if backend.is_resumable() && !packets.is_empty() {
            self.for_each_row(batch, |row| {
                self.for_spans_from(0, row, |span| {
                    evaluator
                        .warp()
                        .each(|thread| drop(evaluator.accesses.read(span, thread, &packets)));
                });
            });
        }
        let totals = (!self.reductions.is_empty()).then(|| {
            // Other warps may still be reading the totals of an earlier batch.
            backend.barrier();
            backend.row_totals(TOTALS_BYTES)
        });
        self.for_each_row(batch, |row| self.run_row(row, totals));
    }

    /// Runs `body` in every warp for each round. A warp without a row gets one of length zero.
    fn for_each_row(&self, batch: Batch<'a>, body: impl FnOnce(Row<'a>)) {
        let (block, ir, warp) = (self.block, self.block.ir, self.evaluator.warp());
        let divide_up = |a: Val<'a>, b: Val<'a>| (a + b - 1) / b;
        let size = u64::from(self.evaluator.accesses.variant.element_bytes());
        let row_length = match self.has_rows {
            true => typed_work!(block, row),
            false => ir.u32(self.kept_spans() * SPAN_ELEMENTS),
        };
        let rows = match self.has_rows {
            true => typed_work!(block, slice_granules),
            false => divide_up(work!(block, slice_bytes) / size, row_length),
        };
        let (tasks, spans) = (rows * batch.moves, divide_up(row_length, ir.u32(SPAN_ELEMENTS)));

        // A team has enough warps to keep a row in registers, and more if there are only few rows.
        let (needed, spare) = (divide_up(spans, ir.u32(self.kept_spans())), warp.count() / tasks);
        let members = needed.below(spare).select(spare, needed).min(spans).min(warp.count());
        let (teams, team) = (warp.count() / members, warp.index() / members);
        let (member, is_in_team) = (warp.index() - team * members, team.below(teams));

        let parity = ir.var(ir.u32(0));
        ir.count(ir.var(ir.u32(0)), tasks, teams, |first_task| {
            let has_task = is_in_team & (first_task + team).below(tasks);
            let task = has_task.select(first_task + team, 0);
            let index = if batch.moves.constant() == Some(1) { ir.u32(0) } else { task / rows };
            block.mark_source(batch.entry_of(index));
            let first_place = batch.first + index * (batch.sources + batch.destinations);
            let (row, count) =
                (task - index * rows, Page::of(block).get(first_place).length() / size);
            let first = Span {
                first_place,
                page_start: batch.page_start,
                row,
                row_start: row * row_length,
                row_length: has_task
                    .select(count.saturating_sub(row * row_length).min(row_length), 0),
                column: member * u64::from(SPAN_ELEMENTS),
                registers: LOADED_REGISTERS
                    >> u32::from(!self.evaluator.accesses.variant.is_aligned()),
            };
            let first_total = parity.get() + team * spans;
            body(Row { first, stride: members * u64::from(SPAN_ELEMENTS), first_total });
            parity.set(parity.get() ^ u64::from(TOTALS_BYTES / 8));
        });
    }

    /// Runs `body` for the warp's spans of a row, apart from the first `skipped`.
    fn for_spans_from(&self, skipped: u32, row: Row<'a>, body: impl FnOnce(Span<'a>)) {
        let (ir, first) = (self.block.ir, row.first);
        // The short rows of a move without rows fit in the registers.
        if self.has_rows || skipped == 0 {
            let column = ir.var(first.column + row.stride * u64::from(skipped));
            ir.count(column, first.row_length, row.stride, |column| body(Span { column, ..first }));
        }
    }

    fn run_row(&self, row: Row<'a>, totals: Option<PointerValue<'a>>) {
        let (evaluator, count) = (&self.evaluator, self.kept_spans());
        let span =
            |at: u32| Span { column: row.first.column + row.stride * u64::from(at), ..row.first };
        let mut kept: Vec<(Span, Known)> = (0..count).map(|at| (span(at), Known::new())).collect();
        let mut reduced = Known::new();
        let last = self.phases.iter().copied().fold(0, u32::max);
        for phase in 0..=last {
            let is_due = |&(_, id): &(usize, NodeId)| self.phases[id.index()] == phase + 1;
            let due: Vec<_> = self.reductions.iter().copied().enumerate().filter(is_due).collect();
            let wanted: Vec<NodeId> = match phase == last {
                true => evaluator.formula.results.clone(),
                false => due.iter().map(|it| evaluator.node(it.1).1[0]).collect(),
            };
            let total = |position: usize, span: Val<'a>| {
                let index = row.first_total + span + position as u64 * u64::from(MAX_SPANS);
                let ir = self.block.ir;
                ir.at(totals.expect("there are reductions"), index * 4, ir.f32(0.0).ty())
            };
            let finish = |span: Span<'a>, known: &Known<'a>| {
                for &(position, id) in &due {
                    self.reduce_span(
                        id,
                        span,
                        known,
                        total(position, span.column / u64::from(SPAN_ELEMENTS)),
                    );
                }
                if phase == last {
                    self.write(span, known);
                }
            };
            let further = || {
                self.for_spans_from(count, row, |span| {
                    // In later phases, the kept spans have most of the registers.
                    let span =
                        Span { registers: if phase > 0 { 0 } else { span.registers }, ..span };
                    let mut known = reduced.clone();
                    evaluator.compute(span, &wanted, &mut known);
                    finish(span, &known);
                });
            };
            // No registers are taken yet at the start of the first phase.
            if phase == 0 {
                further();
            }
            // Arguments come last, because their registers are not free while sources are read.
            let is_argument = |id: &NodeId| matches!(evaluator.node(*id).0, Primitive::Argument(_));
            let (arguments, later): (Vec<_>, Vec<_>) =
                self.needed_after(phase).into_iter().partition(is_argument);
            for nodes in [[wanted.clone(), later].concat(), arguments] {
                kept.iter_mut().for_each(|(span, known)| evaluator.compute(*span, &nodes, known));
            }
            kept.iter().for_each(|(span, known)| finish(*span, known));
            if phase > 0 {
                further();
            }
            if !due.is_empty() {
                self.block.backend.barrier();
            }
            for (position, id) in due {
                let result = self.reduce_totals(id, row, |span| total(position, span));
                for known in kept.iter_mut().map(|it| &mut it.1).chain([&mut reduced]) {
                    known.insert(id, vec![result]);
                }
            }
        }
    }

    /// The nodes that can be computed in `phase`, and that a later phase needs.
    fn needed_after(&self, phase: u32) -> Vec<NodeId> {
        let formula = self.evaluator.formula;
        let nodes = formula.nodes.iter().zip(&self.phases);
        let later = nodes.filter(|&(node, &own)| own - u32::from(node.0.reduces_rows()) > phase);
        let is_worth_keeping = |id: &NodeId| {
            let is_constant = matches!(self.evaluator.node(*id).0, Primitive::Constant(_));
            self.phases[id.index()] <= phase && !is_constant
        };
        let operands = later.flat_map(|(Node(_, operands), _)| operands);
        operands.chain(&formula.results).copied().filter(is_worth_keeping).collect()
    }

    /// Returns how a reduction along a row combines two numbers, and the number that has no effect.
    fn operator(&self, id: NodeId) -> (impl Fn(Val<'a>, Val<'a>) -> Val<'a>, f32) {
        let (ir, is_sum) = (self.block.ir, self.evaluator.node(id).0 == Primitive::RowSum);
        let combine = move |a: Val<'a>, b| match is_sum {
            true => a.binary(Opcode::FAdd, b),
            false => ir.intrinsic("llvm.maxnum", &[a, b]),
        };
        (combine, if is_sum { 0.0 } else { f32::NEG_INFINITY })
    }

    fn reduce_span(&self, id: NodeId, span: Span<'a>, known: &Known<'a>, total: Var<'a>) {
        let (evaluator, warp, (combine, neutral)) =
            (&self.evaluator, self.evaluator.warp(), self.operator(id));
        let own = warp.map(|thread| {
            let floats = evaluator.floats(evaluator.node(id).1[0], known, thread);
            let mut level = evaluator.masked(floats, neutral, span, thread);
            while level.len() > 1 {
                level = level.chunks(2).map(|pair| combine(pair[0], pair[1])).collect();
            }
            level[0]
        });
        let all = warp.fold(own, THREADS, &combine);
        warp.each(|thread| {
            self.block
                .ir
                .when(thread.is(0) & span.has_data(), || _ = total.set(warp.own(all, thread)));
        });
    }

    fn reduce_totals(
        &self,
        id: NodeId,
        row: Row<'a>,
        total: impl Fn(Val<'a>) -> Var<'a>,
    ) -> PerThread<'a> {
        let (ir, warp, (combine, neutral)) =
            (self.block.ir, self.evaluator.warp(), self.operator(id));
        let spans =
            (row.first.row_length + u64::from(SPAN_ELEMENTS - 1)) / u64::from(SPAN_ELEMENTS);
        let own = warp.map(|thread| {
            let sum = ir.var(ir.f32(neutral));
            ir.count(ir.var(thread), spans, ir.u32(THREADS), |span| {
                sum.set(combine(sum.get(), total(span).get()));
            });
            sum.get()
        });
        let all = warp.fold(own, THREADS, &combine);
        warp.map(|thread| self.evaluator.repeated(warp.own(all, thread)))
    }

    fn write(&self, span: Span<'a>, known: &Known<'a>) {
        let Evaluator { accesses, formula, sources } = &self.evaluator;
        self.evaluator.warp().each(|thread| {
            for (at, &access) in self.to.iter().enumerate() {
                let (position, element) = ((sources.len() + at) as u32, formula.result_element(at));
                let data = self.evaluator.held(formula.result(at), known, thread);
                accesses.write(span, thread, Place { position, access, element }, &data);
            }
        });
    }
}
