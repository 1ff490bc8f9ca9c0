//! Runs statements.

use std::rc::Rc;

use hocket_plan::MAX_LANES;

use super::expander::Expander;
use super::outcome::{Outcome, Stop, fail};
use super::value::{List, Value};
use crate::ast::{Binding, Expr, ExprKind, Hint, Name, Pattern, Statement, StatementKind};
use crate::diagnostic::Diagnostic;
use crate::sources::Span;

/// How deeply the evaluation of expressions and statements may nest. This bounds the stack's size.
const MAX_NESTING: u32 = 20_000;

/// The cost of one iteration. A loop is charged for all its iterations before it starts, so one
/// that is too long is rejected at once.
pub(super) const STEPS_PER_ITERATION: u64 = 8;

impl Expander<'_> {
    pub(super) fn nested<T>(
        &mut self,
        span: Span,
        inside: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Outcome<T> {
        self.charge(1, span)?;
        if self.nesting >= MAX_NESTING {
            return Err(self.too_deep(span));
        }
        self.nesting += 1;
        let outcome = inside(self);
        self.nesting -= 1;
        outcome
    }

    pub(super) fn block(&mut self, block: &[Statement]) -> Outcome<()> {
        block
            .iter()
            .try_for_each(|statement| self.nested(statement.span, |this| this.statement(statement)))
    }

    fn statement(&mut self, statement: &Statement) -> Outcome<()> {
        use StatementKind::*;
        match &statement.kind {
            Let(pattern, value) => {
                let value = self.evaluate(value)?;
                self.bind(pattern, value)
            }
            For(pattern, list, body) => {
                self.check_loop_budget(statement)?;
                match self.journal.as_ref().is_some_and(|it| it.as_step == Some(list.span)) {
                    true => self.simultaneously(|this| this.run_loop(pattern, list, body)),
                    false => self.run_loop(pattern, list, body),
                }
            }
            If(arms, otherwise) => {
                let chosen = self.choose(arms)?;
                self.block(chosen.unwrap_or(otherwise))
            }
            Block(body) => self.block(body),
            Step(body) => self.simultaneously(|this| this.block(body)),
            Hinted(hints, inner) => {
                let outer = self.hints.clone();
                let outcome = (hints.iter().try_for_each(|hint| self.apply_hint(hint)))
                    .and_then(|()| self.statement(inner));
                self.hints = outer;
                outcome
            }
            Scratch(name, chunks, element) => {
                let element = element.map_or_else(|| self.default_element(statement.span), Ok)?;
                let unit = self.group.buffers(statement.span)?.input.unit;
                let count = self.count(chunks, "chunks of scratch")?;
                let region = self.add_buffer(
                    &name.text,
                    u64::from(count) * u64::from(unit),
                    unit,
                    element,
                    chunks.span,
                )?;
                self.set(name, Value::Chunks(Rc::new(region)));
                Ok(())
            }
            Require(condition, message) => match self.boolean(condition)? {
                true => Ok(()),
                false => Err(Stop::unsuitable(Diagnostic::new(condition.span, message))),
            },
            Return(value) => Err(Stop::Return(self.evaluate(value)?)),
            Assign(target, value) => self.assignment(target, value, statement.span),
            Evaluate(call) => match self.evaluate(call)? {
                Value::Nothing => Ok(()),
                _ => fail(
                    call.span,
                    "this value is not used",
                    "assign it to chunks, or name it with `let`",
                ),
            },
        }
    }

    /// Assigns to a variable, to an item of a list, or to chunks.
    fn assignment(&mut self, target: &Expr, value: &Expr, span: Span) -> Outcome<()> {
        let list = target.indexed_variable().filter(|name| self.is_variable(name));
        let chunks = match (&target.kind, list) {
            (ExprKind::Name(name), _) if self.is_variable(name) => {
                let value = self.evaluate(value)?;
                self.set(name, value);
                return Ok(());
            }
            (ExprKind::Name(Name { binding: Binding::Item(_), text, .. }), _) => {
                let hint = format!("declare a variable with `let {text} = ...`");
                return fail(target.span, format!("`{text}` cannot be changed"), &hint);
            }
            (_, Some(variable)) => {
                let mut path = Vec::new();
                let old = self.follow_path(target, &mut path)?;
                if !matches!(old, Value::Chunks(_)) {
                    drop(old);
                    return self.assign_item(variable, &path, value);
                }
                Ok(old)
            }
            _ => self.evaluate(target),
        };
        // A failed assignment to chunks cannot change what later statements do, so go on and look
        // for more errors.
        match chunks.and_then(|chunks| self.assign(chunks, target.span, value, span)) {
            Err(Stop::Error(mut error)) if self.symmetry().is_trivial() => {
                error.calls.extend(self.calls.iter().rev());
                self.note(*error);
                Ok(())
            }
            outcome => outcome,
        }
    }

    pub(super) fn for_each(
        &mut self,
        pattern: &Pattern,
        list: &Expr,
        body: &mut dyn FnMut(&mut Self) -> Outcome<()>,
    ) -> Outcome<()> {
        let items = self.list(list)?;
        self.for_each_item(pattern, &items, list.span, body)
    }

    pub(super) fn for_each_item(
        &mut self,
        pattern: &Pattern,
        items: &List,
        span: Span,
        body: &mut dyn FnMut(&mut Self) -> Outcome<()>,
    ) -> Outcome<()> {
        self.charge(items.len().saturating_mul(STEPS_PER_ITERATION), span)?;
        items.iter().try_for_each(|item| {
            self.bind(pattern, item)?;
            self.as_iteration(Some(span), || pattern.names(), &mut *body)
        })
    }

    /// Returns the first arm whose condition is true.
    pub(super) fn choose<'t, T>(&mut self, arms: &'t [(Expr, T)]) -> Outcome<Option<&'t T>> {
        for (condition, arm) in arms {
            if self.boolean(condition)? {
                return Ok(Some(arm));
            }
        }
        Ok(None)
    }

    fn apply_hint(&mut self, hint: &Hint) -> Outcome<()> {
        match hint {
            Hint::Via(name) if &*name.text == "nvls" => self.hints.via_nvls = true,
            Hint::Via(name) => {
                let message = format!("a program cannot ask for `{}`", name.text);
                return fail(
                    name.span,
                    message,
                    "only `via nvls`; other transports follow from the ranks",
                );
            }
            Hint::On(value) => {
                let member = self.number(value)?;
                self.within(&member, self.group.ranks.len(), "rank", value.span)?;
                let rank = self.lifter.item(&self.group.ranks, &member);
                self.hints.on = rank.ok_or(Stop::Asymmetric(value.span))?.number();
            }
            Hint::Lane(value) => {
                let lane = self.number(value)?;
                self.within(&lane, MAX_LANES.into(), "lane", value.span)?;
                self.hints.lane = lane;
            }
        }
        Ok(())
    }

    fn is_variable(&self, name: &Name) -> bool {
        matches!(name.binding, Binding::Local(slot)
            if !matches!(self.locals[self.frame + slot as usize], Value::Chunks(_)))
    }

    pub(super) fn set(&mut self, name: &Name, value: Value) {
        self.locals[self.frame + name.slot() as usize] = value;
    }

    pub(super) fn bind(&mut self, pattern: &Pattern, value: Value) -> Outcome<()> {
        match (pattern, value) {
            (Pattern::Name(name), value) => {
                self.set(name, value);
                Ok(())
            }
            (Pattern::Tuple(parts, _), Value::List(items)) if items.len() == parts.len() as u64 => {
                parts.iter().zip(items.iter()).try_for_each(|(part, item)| self.bind(part, item))
            }
            (Pattern::Tuple(parts, span), value) => {
                let found = match value {
                    Value::List(items) => format!("a list of {}", items.len()),
                    other => other.describe().into(),
                };
                fail(*span, format!("expected a list of {}, found {found}", parts.len()), "")
            }
        }
    }
}
