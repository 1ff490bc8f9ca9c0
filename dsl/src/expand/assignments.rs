//! Assignments to chunks, which are what the trace records.

use std::rc::Rc;

use hocket_plan::{Cell, Hints, MAX_CELLS, Rank, TraceError};

use super::expressions::mismatch;
use super::region::Region;
use super::value::Value;
use super::{Expander, MOST_REHEARSED, Outcome, REHEARSED_FROM, Stop, fail};
use crate::ast::{Expr, ExprKind, ItemKind};
use crate::diagnostic::Diagnostic;
use crate::sources::Span;

/// Reduces all ranks of all `sources`, chunk by chunk, onto every rank of `target`.
pub struct Assignment {
    pub sources: Rc<[Rc<Region>]>,
    pub target: Rc<Region>,
    pub hints: Hints,
    pub span: Span,
}

pub fn too_large(span: Span) -> Stop {
    Stop::fatal(Diagnostic::new(span, TraceError::TooLarge.to_string()))
}

impl Expander<'_> {
    pub(super) fn add_buffer(
        &mut self,
        name: &str,
        ranks: Vec<Rank>,
        chunks: u64,
        unit: u32,
        span: Span,
    ) -> Outcome<Region> {
        let members = ranks.len() as u32;
        self.spend(chunks.saturating_mul(members.into()), span)?;
        let buffer = self.trace().add_buffer(ranks, chunks).map_err(|_| too_large(span))?;
        Ok(Region::whole(name, buffer, members, chunks as u32, unit))
    }

    pub(super) fn assign(&mut self, target: &Expr, value: &Expr, span: Span) -> Outcome<()> {
        let target = match self.evaluate(target)? {
            Value::Chunks(region) if region.is_input => {
                return fail(
                    target.span,
                    "`input` cannot be written",
                    "use `output`, or declare `scratch name[chunks]`",
                );
            }
            Value::Chunks(region) => region,
            other => return mismatch(target.span, "chunks or a variable to assign to", &other),
        };
        let result = match &value.kind {
            ExprKind::Call(callee, arguments) => {
                let (function, actuals) = (self.evaluate(callee)?, self.actuals(arguments)?);
                match function {
                    Value::Item(item)
                        if !matches!(self.program.item(item).kind, ItemKind::Function) =>
                    {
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
            other => return mismatch(value.span, "chunks", other),
        };
        if let Some(other) =
            sources.iter().find(|source| source.chunks.len() != target.chunks.len())
        {
            let (from, to) = (other.chunks.len() / other.unit, target.chunks.len() / target.unit);
            return fail(
                span,
                format!("{from} chunks cannot be assigned to {to}"),
                "both sides need the same number",
            );
        }
        let (from, to) = (
            sources.iter().map(|source| u64::from(source.members.len())).sum::<u64>(),
            target.members.len(),
        );
        match (result, from) {
            _ if to == 0 => Ok(()),
            (_, 0) => fail(value.span, "there is no rank to take the chunks from", ""),
            (Value::Reduction(_), _) | (_, 1) => {
                self.emit(Assignment { sources, target, hints: self.hints, span })
            }
            // Together they count as much as one by one.
            _ if from == u64::from(to) && self.is_rehearsal() => {
                self.emit(Assignment { sources, target, hints: self.hints, span })
            }
            _ if from == u64::from(to) => self.simultaneously(span, |this| {
                (0..to).try_for_each(|member| {
                    this.copy(sources[0].only(member), target.only(member), span)
                })
            }),
            _ => fail(
                span,
                format!("the chunks of {from} ranks cannot be copied to {to}"),
                "copy from one rank or from as many, or combine them with `reduce(...)`",
            ),
        }
    }

    pub(super) fn copy(&mut self, source: Region, target: Region, span: Span) -> Outcome<()> {
        let (sources, target) = (Rc::from([Rc::new(source)]), Rc::new(target));
        self.emit(Assignment { sources, target, hints: self.hints, span })
    }

    /// Runs `body`, and lets its assignments take effect together at the end of the outermost step.
    pub(super) fn simultaneously(
        &mut self,
        span: Span,
        body: impl FnOnce(&mut Self) -> Outcome<()>,
    ) -> Outcome<()> {
        if self.step.is_some() {
            return body(self);
        }
        self.step = Some(Vec::new());
        let outcome = body(self);
        let assignments = self.step.take().expect("it was set above");
        // A `return` leaves the step, and what came before it still happens.
        if let Ok(()) | Err(Stop::Return(_)) = outcome
            && !assignments.is_empty()
            && !self.is_rehearsal()
        {
            self.record(&assignments, span)?;
        }
        outcome
    }

    fn emit(&mut self, assignment: Assignment) -> Outcome<()> {
        let Assignment { sources, target, span, .. } = &assignment;
        let members: u64 =
            sources.iter().chain([target]).map(|region| u64::from(region.members.len())).sum();
        let size = members.saturating_mul(target.chunks.len().into());
        self.spend(size.saturating_add(4), *span)?;
        self.size += size;
        if self.size > MAX_CELLS {
            return Err(too_large(*span));
        }
        if self.is_rehearsal() || self.may_rehearse && self.size > REHEARSED_FROM {
            self.rehearsed += 1;
            return if self.rehearsed < MOST_REHEARSED { Ok(()) } else { Err(Stop::Rehearsed) };
        }
        match &mut self.step {
            Some(pending) => {
                pending.push(assignment);
                Ok(())
            }
            None => self.record(std::slice::from_ref(&assignment), *span),
        }
    }

    fn record(&mut self, assignments: &[Assignment], span: Span) -> Outcome<()> {
        let (mut read, mut written): (Vec<Cell>, Vec<Cell>) = Default::default();
        for assignment @ Assignment { sources, target, hints, span } in assignments {
            let origin = self.origin(*span);
            for chunk in 0..target.chunks.len() {
                let trace = self.trace();
                read.clear();
                read.extend(sources.iter().flat_map(|source| source.column(trace, chunk)));
                written.clear();
                written.extend(target.column(trace, chunk));
                if let Err(error) = trace.push(&read, &written, *hints, origin) {
                    // After another error, an unwritten chunk is most likely its consequence.
                    if !self.errors.is_empty() && matches!(error, TraceError::Unwritten(_)) {
                        break;
                    }
                    let failure = self.explain(error, std::slice::from_ref(assignment), *span);
                    // The group is closed all the same, and one error for it is enough.
                    self.trace().commit().ok();
                    return Err(failure);
                }
            }
        }
        self.trace().commit().map_err(|error| self.explain(error, assignments, span))
    }

    fn explain(&mut self, error: TraceError, assignments: &[Assignment], span: Span) -> Stop {
        let trace = &*self.trace();
        // The cell as the author knows it, with the statement that mentions it last.
        let find = |cell: Cell, is_source: bool| {
            let (buffer, chunk) = trace.locate(cell);
            let mentions = assignments.iter().rev().flat_map(|one| {
                let regions =
                    if is_source { &one.sources[..] } else { std::slice::from_ref(&one.target) };
                regions.iter().map(|region| (region, one.span))
            });
            let mut mentions = mentions.filter(|(region, _)| region.buffer == buffer);
            let (region, span) = mentions
                .find(|(region, _)| {
                    let position = region.chunks.iter().position(|own| own == chunk);
                    position
                        .is_some_and(|at| region.column(trace, at as u32).any(|own| own == cell))
                })
                .expect("the trace names a cell of these assignments");
            (format!("{}[{}][{}]", region.name, cell.rank, chunk / region.unit), span)
        };
        let (span, message, hint) = match error {
            TraceError::Unwritten(cell) => {
                let (name, span) = find(cell, true);
                (
                    span,
                    format!("this reads {name}, which nothing has written"),
                    "only `input` has a value at the start",
                )
            }
            TraceError::WrittenTwice(cell) => {
                let (name, span) = find(cell, false);
                (
                    span,
                    format!("{name} is written twice at the same time"),
                    "to combine values, use `reduce(...)`",
                )
            }
            TraceError::WritesInput(_) => {
                unreachable!("assignments to `input` are refused earlier")
            }
            TraceError::TooLarge => return too_large(span),
        };
        Diagnostic::new(span, message).hint(hint.to_string()).into()
    }
}
