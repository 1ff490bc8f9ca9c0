//! Runs assignments to chunks. These are the only statements that the trace records.

use std::rc::Rc;

use hocket_plan::{AxisSet, Cell, Element, LaneId, Operation, Rank, Read, Trace, WriteId};
use smallvec::SmallVec;

use super::expander::{Assignment, Expander, Pending};
use super::journal::Moment;
use super::outcome::{Outcome, Stop, fail, mismatch};
use super::request::Exceeded;
use super::value::{Region, Value};
use crate::ast::{Expr, ExprKind};
use crate::sources::Span;

/// A dry run begins once the assignments have read and written this many chunks. Each of those
/// takes about 30 bytes of the trace.
const DRY_RUN_THRESHOLD: u64 = 1 << 22;

/// A dry run begins only if the average assignment reads and writes at least this many chunks.
const LEAST_DRY_RUN_SIZE: u64 = 8;

/// A dry run ends after this many assignments, because counting is quicker than recording only when
/// the assignments are large.
const MAX_DRY_RUN_ASSIGNMENTS: u32 = 1 << 20;

impl Expander<'_> {
    /// Adds a scratch buffer to every rank of the current group.
    pub(super) fn add_buffer(
        &mut self,
        name: &str,
        chunks: u64,
        unit: u32,
        element: Element,
        span: Span,
    ) -> Outcome<Region> {
        let (ranks, images) = (self.group.ranks.clone(), self.images_in_group());
        self.add_cells(chunks.saturating_mul(ranks.len().div_ceil(images.into())), span)?;
        let buffer = self.store.add_buffer(chunks as u32, None);
        self.journal.iter_mut().for_each(|journal| journal.buffers.push(name.into()));
        Ok(Region { element, ..Region::whole(name, buffer, ranks, chunks as u32, unit) })
    }

    /// The most members of the current group that one representative can stand for.
    fn images_in_group(&self) -> u32 {
        let symmetry = self.symmetry();
        symmetry.order_of(symmetry.all_axes().without(self.group.ranks.number_at(0).axes()))
    }

    pub(super) fn add_cells(&mut self, cells: u64, span: Span) -> Outcome<()> {
        self.cells = self.cells.saturating_add(cells);
        if self.cells > self.most_chunks() {
            return Err(Stop::TooLarge(span));
        }
        self.charge(cells, span)
    }

    /// Assigns to the chunks `target`, which the text at `target_span` names.
    pub(super) fn assign(
        &mut self,
        target: Value,
        target_span: Span,
        value: &Expr,
        span: Span,
    ) -> Outcome<()> {
        self.assignments += 1;
        let target = match target {
            Value::Chunks(region) if region.is_input => {
                return fail(
                    target_span,
                    format!("`{}` cannot be written", region.name),
                    "use `output`, or declare `scratch name[chunks]`",
                );
            }
            Value::Chunks(region) => region,
            other => return mismatch(target_span, "chunks or a variable to assign to", &other),
        };
        let result = match &value.kind {
            ExprKind::Call(callee, arguments) => {
                let (function, actuals) = (self.evaluate(callee)?, self.actuals(arguments)?);
                match function {
                    Value::Item(item) if self.program.item(item).kind.is_runnable() => {
                        return self.call_algorithm(item, actuals, target, span);
                    }
                    _ => self.apply(function, actuals, callee.span, value.span)?,
                }
            }
            _ => self.evaluate(value)?,
        };

        let sources: Rc<[Rc<Region>]> = match &result {
            Value::Reduction(sources) => sources.clone(),
            Value::Chunks(source) => Rc::new([source.clone()]),
            Value::Formula(_) => return self.assign_formula(target, result, span),
            other => return mismatch(value.span, "chunks", other),
        };
        let rescales =
            target.element == Element::ScaledFp8 && matches!(result, Value::Reduction(_));
        if rescales || sources.iter().any(|source| source.element != target.element) {
            return self.assign_formula(target, result, span);
        }
        self.check_chunk_counts(&sources, &target, span)?;
        let (from, to) = (sources.iter().map(|it| it.ranks.len()).sum(), target.ranks.len());
        if matches!(result, Value::Reduction(_)) && self.limits.sources.is_some_and(|it| from > it)
        {
            return Err(Stop::Exceeded(Exceeded::Sources));
        }
        let assignment =
            Assignment { sources, target, formula: None, hints: self.hints.clone(), span };
        match (result, from) {
            _ if to == 0 => Ok(()),
            (_, 0) => fail(value.span, "there is no rank to take the chunks from", ""),
            (Value::Reduction(_), _) | (_, 1) => self.combine(assignment),
            _ if from == to => self.copy_pairs(assignment),
            _ => fail(
                span,
                format!("the chunks of {from} ranks cannot be copied to {to}"),
                "copy from one rank or from as many, or combine them with `reduce(...)`",
            ),
        }
    }

    pub(super) fn check_chunk_counts(
        &self,
        sources: &[Rc<Region>],
        target: &Region,
        span: Span,
    ) -> Outcome<()> {
        let Some(other) = sources.iter().find(|source| source.chunks.len() != target.chunks.len())
        else {
            return Ok(());
        };
        let (from, to) = (other.chunk_count() / other.unit, target.chunk_count() / target.unit);
        fail(
            span,
            format!("{from} chunks cannot be assigned to {to}"),
            "both sides need the same number",
        )
    }

    /// Makes an assignment that writes the same values to all its destinations.
    pub(super) fn combine(&mut self, assignment: Assignment) -> Outcome<()> {
        let keeps_order = match self.symmetry().is_trivial() || assignment.target.chunks.len() == 0
        {
            true => AxisSet::default(),
            false => self.check_images(&assignment).ok_or(Stop::Asymmetric(assignment.span))?,
        };
        self.emit(&assignment, keeps_order)
    }

    /// Copies from each rank of the source to the rank at the same position in the target.
    pub(super) fn copy_pairs(&mut self, assignment: Assignment) -> Outcome<()> {
        let Assignment { sources, target, hints, span, .. } = &assignment;
        let members = match self.symmetry().is_trivial() || target.chunks.len() == 0 {
            true => (0..target.rank_count()).collect(),
            false => self.check_pairs(&assignment).ok_or(Stop::Asymmetric(*span))?,
        };
        // A dry run only counts chunks, so it can count all these copies at once.
        if self.is_dry_run() {
            return self
                .count_chunks(2 * members.len() as u64 * target.chunks.len(), *span)
                .map(drop);
        }
        self.simultaneously(|this| {
            members.into_iter().try_for_each(|member| {
                let (sources, target) =
                    (Rc::from([Rc::new(sources[0].only(member))]), Rc::new(target.only(member)));
                let pair = Assignment {
                    sources,
                    target,
                    formula: None,
                    hints: hints.clone(),
                    span: *span,
                };
                this.emit(&pair, AxisSet::default())
            })
        })
    }

    /// Runs `body` as a `step`. Its assignments take effect together, when the outermost step ends.
    pub(super) fn simultaneously(
        &mut self,
        body: impl FnOnce(&mut Self) -> Outcome<()>,
    ) -> Outcome<()> {
        if self.step.is_some() {
            return body(self);
        }
        self.step = Some(Vec::new());
        let outcome = body(self);
        let assignments = self.step.take().expect("it was set above");
        // A `return` leaves the step early, but the assignments before it still take effect.
        if let Ok(()) | Err(Stop::Return(_)) = outcome
            && !assignments.is_empty()
            && !self.is_dry_run()
        {
            self.record(&assignments)?;
        }
        outcome
    }

    /// Counts the chunks that an assignment accesses. Returns whether it is to be recorded.
    fn count_chunks(&mut self, size: u64, span: Span) -> Outcome<bool> {
        self.size = self.size.saturating_add(size);
        if self.size > self.most_chunks() {
            return Err(Stop::TooLarge(span));
        }
        self.charge(size + 4, span)?;
        let is_large = self.size > DRY_RUN_THRESHOLD.max(LEAST_DRY_RUN_SIZE * self.assignments);
        if !(self.is_dry_run() || self.may_dry_run && is_large) {
            return Ok(true);
        }
        self.dry_run_assignments += 1;
        match self.dry_run_assignments < MAX_DRY_RUN_ASSIGNMENTS {
            true => Ok(false),
            false => Err(Stop::DryRunEnded),
        }
    }

    fn emit(&mut self, assignment: &Assignment, keeps_order: AxisSet) -> Outcome<()> {
        let Assignment { sources, target, formula, hints, span } = assignment;
        let width: u64 = sources.iter().map(|region| region.ranks.len()).sum();
        let size = (width + target.ranks.len()).saturating_mul(target.chunks.len());
        if !self.count_chunks(size, *span)? {
            return Ok(());
        }
        let mut reads = SmallVec::with_capacity((width * target.chunks.len()) as usize);
        for chunk in 0..target.chunk_count() {
            for source in sources.iter() {
                for cell in source.column(chunk) {
                    match self.read(cell) {
                        Some(read) => reads.push(read),
                        None => return self.unwritten(&source.name_of(cell), *span),
                    }
                }
            }
        }
        let hints = hocket_plan::Hints {
            on: hints.on.as_ref().map(|rank| Rank(rank.value as u32)),
            lane: LaneId(hints.lane.value as u32),
            via_nvls: hints.via_nvls,
        };
        let operation =
            Operation { hints, keeps_order, formula: *formula, origin: self.origin(*span) };
        let iteration = self.journal.as_ref().and_then(|journal| journal.iteration.clone());
        let pending = Pending { reads, target: target.clone(), operation, span: *span, iteration };
        match &mut self.step {
            Some(all) => {
                all.push(pending);
                Ok(())
            }
            None => self.record(&[pending]),
        }
    }

    fn read(&mut self, cell: Cell) -> Option<Read> {
        match cell.buffer {
            Trace::INPUT => Some(Read::input(cell.rank, cell.chunk)),
            _ => Some(Read { cell, write: self.store.read(cell)? }),
        }
    }

    fn unwritten(&self, name: &str, span: Span) -> Outcome<()> {
        match () {
            // Another iteration of a loop may be what writes the chunk.
            _ if !self.symmetry().is_trivial() => Err(Stop::Asymmetric(span)),
            // After an earlier error, an unwritten chunk is probably just a consequence of it.
            _ if !self.errors.is_empty() => Ok(()),
            _ => fail(
                span,
                format!("this reads {name}, which nothing has written"),
                "only `input` has a value at the start",
            ),
        }
    }

    /// Adds assignments to the trace as one group, and makes their results readable.
    fn record(&mut self, assignments: &[Pending]) -> Outcome<()> {
        let trace = self.trace.as_mut().expect("chunks exist only once there is a trace");
        let (first, mut written, mut twice) =
            (trace.next_write(), SmallVec::<[Cell; 2]>::new(), None);
        for pending @ Pending { reads, target, operation, span, iteration } in assignments {
            let width = reads.len() / target.chunks.len().max(1) as usize;
            for (chunk, sources) in (0..).zip(reads.chunks(width.max(1))) {
                written.clear();
                written.extend(target.column(chunk));
                for (&cell, write) in written.iter().zip(trace.next_write().0..) {
                    if self.store.write(cell, WriteId(write), first).is_none() {
                        twice = Some((pending, cell));
                    }
                }
                if let Some(most) = self.limits.hops {
                    self.hops.truncate(trace.next_write().index());
                    count_hops(&mut self.hops, sources, &written, most)
                        .ok_or(Stop::Exceeded(Exceeded::Hops))?;
                }
                trace.push(sources, &written, *operation).or(Err(Stop::TooLarge(*span)))?;
                if let Some(journal) = &mut self.journal {
                    journal.operations.push(Moment { span: *span, iteration: iteration.clone() });
                }
            }
        }
        trace.commit();
        match twice {
            None => Ok(()),
            Some((Pending { span, .. }, _)) if !self.symmetry().is_trivial() => {
                Err(Stop::Asymmetric(*span))
            }
            Some((Pending { target, span, .. }, cell)) => fail(
                *span,
                format!("{} is written twice at the same time", target.name_of(cell)),
                "to combine values, use `reduce(...)`",
            ),
        }
    }
}

/// Appends, for each destination of an operation, the most hops between ranks that lead to it.
/// Fails if that is more than `most`.
fn count_hops(
    hops: &mut Vec<u32>,
    sources: &[Read],
    destinations: &[Cell],
    most: u32,
) -> Option<()> {
    let before = |read: &Read| match read.cell.buffer {
        Trace::INPUT => 0,
        _ => hops[read.write.index()],
    };
    let (deepest, rank) = sources.iter().map(|read| (before(read), read.cell.rank)).max()?;
    hops.extend(destinations.iter().map(|cell| deepest + u32::from(cell.rank != rank)));
    (deepest <= most).then_some(())
}
