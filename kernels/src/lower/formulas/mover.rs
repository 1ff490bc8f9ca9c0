//! Runs a batch of moves that apply one formula.
//!
//! A formula runs in *phases*, each of which but the last ends in reductions along the row. A warp
//! keeps its first strip of a row in registers from phase to phase, and writes each of that strip's
//! results as soon as it has it. Any further spans are computed again in every phase. They are
//! written only in the last phase, so a call in place loses no source.

use hocket_plan::abi::{Access, OwnSource};
use hocket_plan::{Formula, Node, NodeId, Primitive};

use super::Context;
use super::accesses::{Accesses, Place};
use super::evaluation::{Evaluator, Known};
use super::teams::{Strip, Task, Teams, Width};
use super::totals::RowReduction;
use crate::lower::page::Batch;

/// The most registers for the sources that are read before the first of them is used: in a short
/// batch, in other batches, and if units may be misaligned.
const SHORT_REGISTERS: u32 = 80;
const LONG_REGISTERS: u32 = 48;
const MISALIGNED_REGISTERS: u32 = 18;

/// Emits a batch of moves that apply one formula.
pub struct FormulaMover<'k, 'a> {
    context: Context<'k, 'a>,
    teams: Teams<'k, 'a>,
    evaluator: Evaluator<'k, 'a>,
    to: &'k [Access],
    /// For each node, the first phase in which it can be computed.
    phases: Vec<u32>,
    /// For each node, whether it depends on a source.
    has_sources: Vec<bool>,
}

impl<'k, 'a> FormulaMover<'k, 'a> {
    pub fn new(
        context: Context<'k, 'a>,
        formula: &'k Formula,
        (from, own): (&'k [Access], Option<&'k OwnSource>),
        to: &'k [Access],
    ) -> Self {
        let evaluator =
            Evaluator::new(Accesses { context, sources: from.len() as u32, own }, formula, from);
        let needs_rows = |access: &Access| match access {
            Access::Strided(_) | Access::PerRow | Access::Routed(_) | Access::Weighted(_) => true,
            // In a slot with flags, each row starts at a span.
            Access::Packets | Access::Lines => context.variant.has_rows(),
            Access::Dense | Access::List(_) => false,
        };
        let has_rows = formula.has_rows()
            || context.variant.is_routed()
            || evaluator.nodes().any(|id| evaluator.is_row_argument(id))
            || from.iter().chain(to).chain(own.map(|own| &own.access)).any(needs_rows);
        let Ok(phases) = formula.evaluate(from.iter().map(|_| 0), |primitive, operands| {
            let latest = operands.iter().copied().fold(0, u32::max);
            Ok::<_, std::convert::Infallible>(latest + u32::from(primitive.reduces_rows()))
        });
        let Ok(has_sources) = formula.evaluate(from.iter().map(|_| true), |_, operands| {
            Ok::<_, std::convert::Infallible>(operands.contains(&true))
        });
        let reduces_rows = formula.primitives().any(Primitive::reduces_rows);
        let places = (from.len() as u32, to.len() as u32);
        Self {
            context,
            teams: Teams { context, has_rows, reduces_rows, places },
            evaluator,
            to,
            phases,
            has_sources,
        }
    }

    pub fn run(&self, batch: Batch<'a>) {
        // The CPU counts as not aligned.
        if !self.context.variant.is_aligned() {
            self.await_packets(batch);
            return self.run_with(batch, Width::Strips(1), MISALIGNED_REGISTERS);
        }
        // A team of all warps can keep the rows of most models with two spans in each warp.
        let least = if self.teams.reduces_rows { 2 } else { 1 };
        let most = if self.last_phase() > 1 { 2 } else { 4 };
        let spans = (LONG_REGISTERS / self.evaluator.source_registers()).clamp(least, most);
        let (short, long) = self.registers();
        self.context.block.ir.if_else(
            self.teams.is_short(batch),
            || self.run_with(batch, Width::Short, short),
            || self.run_with(batch, Width::Strips(1 << spans.ilog2()), long),
        );
    }

    /// The registers for sources in a short batch and in others. Polling lines, and polling routed
    /// tokens, each take further registers.
    fn registers(&self) -> (u32, u32) {
        let is_routed = self.context.variant.is_routed();
        let takes_more =
            |access: Access| access == Access::Lines || is_routed && access.is_flagged();
        if self.evaluator.sources.values().any(|place| takes_more(place.access)) {
            (SHORT_REGISTERS - 32, LONG_REGISTERS - 16)
        } else {
            (SHORT_REGISTERS, LONG_REGISTERS)
        }
    }

    /// A kernel that returns from a wait resumes at the start of the stage, and would repeat the
    /// stage's writes. So it waits for all packets before it writes anything.
    fn await_packets(&self, batch: Batch<'a>) {
        let (Evaluator { accesses, sources, .. }, teams) = (&self.evaluator, self.teams);
        let is_flagged = |place: &Place| place.access == Access::Packets;
        let packets: Vec<_> = sources.values().copied().filter(is_flagged).collect();
        if self.context.block.backend.is_resumable() && !packets.is_empty() {
            teams.for_each_task(batch, Width::Strips(1), |task| {
                teams.for_each_strip(task, |strip| {
                    self.context.warp().each(|thread| drop(accesses.read(strip, thread, &packets)));
                });
            });
        }
    }

    fn run_with(&self, batch: Batch<'a>, width: Width, registers: u32) {
        self.teams.for_each_task(batch, width, |task| match self.teams.reduces_rows {
            true => self.run_phases(task, matches!(width, Width::Short), registers),
            false => self.teams.for_each_strip(task, |strip| {
                let mut known =
                    vec![self.with_uniform(Known::new(), strip, 0); strip.spans as usize];
                let results = &self.evaluator.formula.results;
                self.evaluator.compute(strip, results, &mut known, registers);
                self.write(strip, &known, |_| true);
            }),
        });
    }

    fn last_phase(&self) -> u32 {
        self.phases.iter().copied().fold(0, u32::max)
    }

    fn run_phases(&self, task: Task<'a>, is_short: bool, registers: u32) {
        let (Self { context, evaluator, .. }, strip) = (self, task.strip);
        let (mut uniform, mut kept) = (Known::new(), vec![Known::new(); strip.spans as usize]);
        let rows: Vec<_> = evaluator.nodes().filter(|&id| evaluator.is_row_argument(id)).collect();
        for phase in 0..=self.last_phase() {
            let (due, is_last) = (self.reductions_after(phase, task), phase == self.last_phase());
            let operands: Vec<_> = due.iter().map(|it| evaluator.node(it.0).1[0]).collect();
            uniform = self.with_uniform(uniform, strip, phase);
            kept.iter_mut().for_each(|known| known.extend(uniform.clone()));

            let further = |registers| {
                self.teams.for_further_spans(task, |span| {
                    let wanted = if is_last { &evaluator.formula.results } else { &operands };
                    let mut known = [uniform.clone()];
                    evaluator.compute(span, wanted, &mut known, registers);
                    self.write(span, &known, |_| is_last);
                    self.publish(span, &due, &known);
                });
            };
            // The kept strip has no registers yet in the first phase, and most of them afterwards.
            if phase == 0 {
                further(MISALIGNED_REGISTERS);
            }
            // Arguments are read while the warp waits: for its sources if it has the registers for
            // both, and otherwise for the other warps' totals.
            if is_short {
                evaluator.compute(strip, &rows, &mut kept, registers);
            }
            let is_new = |id: NodeId| self.phases[id.index()] == phase;
            let results = evaluator.formula.results.iter().copied().filter(|&id| is_new(id));
            let wanted: Vec<_> =
                results.chain(operands.clone()).chain(self.needed_after(phase)).collect();
            evaluator.compute(strip, &wanted, &mut kept, registers);
            self.write(strip, &kept, is_new);
            evaluator.compute(strip, &rows, &mut kept, registers);
            self.publish(strip, &due, &kept);
            if phase > 0 {
                further(0);
            }

            if !is_last {
                context.block.ir.when(!context.shares_rows(), || context.block.backend.barrier());
            }
            for (id, reduction) in due {
                let (total, warp) = (reduction.collect(), context.warp());
                let total = warp.map(|thread| evaluator.repeated(warp.own(total, thread)));
                uniform.insert(id, vec![total]);
            }
        }
    }

    /// Adds the nodes of a phase that are the same along the row, so that all spans share them.
    fn with_uniform(&self, known: Known<'a>, strip: Strip<'a>, phase: u32) -> Known<'a> {
        let is_due = |id: &NodeId| self.phases[id.index()] == phase;
        let wanted: Vec<_> = self.evaluator.uniform_nodes().filter(is_due).collect();
        let mut known = [known];
        self.evaluator.compute(strip.part(0, 1), &wanted, &mut known, 0);
        let [known] = known;
        known
    }

    /// The reductions along the row in which a phase ends.
    fn reductions_after(&self, phase: u32, task: Task<'a>) -> Vec<(NodeId, RowReduction<'k, 'a>)> {
        let (Self { context, evaluator, .. }, sources) =
            (self, self.evaluator.sources.len() as u64);
        let all = evaluator.nodes().filter(|&id| evaluator.node(id).0.reduces_rows()).zip(0..);
        let reduction = |(id, position)| {
            let primitive = evaluator.node(id).0;
            (id, RowReduction { context: *context, task, primitive, position, sources })
        };
        all.filter(|(id, _)| self.phases[id.index()] == phase + 1).map(reduction).collect()
    }

    /// The nodes that `phase` can compute from the sources, and that a later phase needs.
    fn needed_after(&self, phase: u32) -> impl Iterator<Item = NodeId> {
        let nodes = self.evaluator.formula.nodes.iter().zip(&self.phases);
        let later =
            nodes.filter(move |(node, own)| *own - u32::from(node.0.reduces_rows()) > phase);
        let is_due =
            move |&id: &NodeId| self.phases[id.index()] <= phase && self.has_sources[id.index()];
        later.flat_map(|(Node(_, operands), _)| operands).copied().filter(is_due)
    }

    fn publish(
        &self,
        strip: Strip<'a>,
        due: &[(NodeId, RowReduction<'k, 'a>)],
        known: &[Known<'a>],
    ) {
        let evaluator = &self.evaluator;
        for &(id, reduction) in due {
            let of_unit = |(known, span): (&Known<'a>, u32)| {
                self.context.warp().map(|thread| {
                    let floats = evaluator.floats(evaluator.node(id).1[0], known, thread);
                    let (remaining, neutral) = (strip.remaining(span, thread), reduction.neutral());
                    evaluator.fold_unit(floats, remaining, neutral, |a, b| reduction.combine(a, b))
                })
            };
            reduction.publish(strip, known.iter().zip(0..).map(of_unit).collect());
        }
    }

    /// Writes the destinations whose results `is_due` accepts. Those that peers poll come first.
    fn write(&self, strip: Strip<'a>, known: &[Known<'a>], is_due: impl Fn(NodeId) -> bool) {
        let Evaluator { accesses, formula, sources, .. } = &self.evaluator;
        let mut due: Vec<_> = (0..self.to.len()).filter(|&at| is_due(formula.result(at))).collect();
        due.sort_by_key(|&at| !self.to[at].is_flagged());
        self.context.warp().each(|thread| {
            for at in due {
                let (position, element) = ((sources.len() + at) as u32, formula.result_element(at));
                let held = |known| self.evaluator.held(formula.result(at), known, thread);
                let place = Place { position, access: self.to[at], element };
                accesses.write(strip, thread, place, &known.iter().map(held).collect::<Vec<_>>());
            }
        });
    }
}
