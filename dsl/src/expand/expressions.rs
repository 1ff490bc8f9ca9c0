//! Evaluates expressions.

use std::rc::Rc;

use hocket_plan::Primitive;

use super::expander::Expander;
use super::formulas;
use super::number::Number;
use super::operators::range;
use super::outcome::{Outcome, Stop, fail, mismatch};
use super::value::{List, Value};
use crate::ast::{Binding, Clause, Expr, ExprKind, ItemKind, Name};
use crate::diagnostic::Diagnostic;
use crate::sources::Span;

/// How deeply lists may nest. There is a limit because dropping and comparing lists is recursive.
const MAX_LIST_NESTING: u32 = 64;
/// The most items in a list that is stored item by item. Ranges are not limited.
const MAX_LIST_ITEMS: u64 = 1 << 24;

impl Expander<'_> {
    pub(super) fn evaluate(&mut self, expression: &Expr) -> Outcome<Value> {
        // Half of all expressions are variables, which need none of the checks.
        if let ExprKind::Name(Name { binding: Binding::Local(slot), .. }) = expression.kind {
            self.charge(1, expression.span)?;
            return Ok(self.locals[self.frame + slot as usize].clone());
        }
        let value = self.nested(expression.span, |this| this.evaluate_kind(expression))?;
        self.check_nesting(value.nesting(), expression.span).map(|()| value)
    }

    #[inline]
    pub(super) fn check_nesting(&self, nesting: u32, span: Span) -> Outcome<()> {
        match nesting {
            ..=MAX_LIST_NESTING => Ok(()),
            _ => fail(span, format!("lists nest more than {MAX_LIST_NESTING} deep"), ""),
        }
    }

    fn evaluate_kind(&mut self, &Expr { ref kind, span }: &Expr) -> Outcome<Value> {
        use ExprKind::*;
        Ok(match kind {
            Integer(number) => Value::Integer(*number),
            Decimal(number) => formulas::leaf(Primitive::Constant((*number).into())),
            Boolean(truth) => Value::Boolean(*truth),
            Text(_) => return fail(span, "only `print` takes a text", ""),
            Name(name) => match name.binding {
                Binding::Predefined(predefined) => {
                    self.charge(self.group.cost_of(predefined, self.target), span)?;
                    self.group.predefined(predefined, self.target, span)?
                }
                Binding::Builtin(builtin) => Value::Builtin(builtin),
                Binding::Cast(element) => Value::Cast(element),
                Binding::Declared(_) => self.group.declared(&name.text, span)?,
                Binding::Item(item) => match self.program.item(item).kind {
                    ItemKind::Constant => self.apply(Value::Item(item), Vec::new(), span, span)?,
                    _ => Value::Item(item),
                },
                _ => unreachable!("names are resolved, and variables are evaluated earlier"),
            },
            List(items) => items.iter().map(|item| self.evaluate(item)).collect::<Outcome<_>>()?,
            Comprehension(item, clauses) => {
                let mut items = Vec::new();
                self.evaluate_comprehension(item, clauses, &mut items)?;
                items.into_iter().collect()
            }
            Negate(inner) => {
                let number = match self.evaluate(inner)? {
                    data if formulas::is_data(&data) => {
                        return formulas::apply(Primitive::Negate, [data], span);
                    }
                    other => other
                        .number()
                        .map_or_else(|| mismatch(inner.span, "a number", &other), Ok)?,
                };
                match number.multiply(-1) {
                    Some(negated) => negated.into(),
                    None if number.varies() => return Err(Stop::Asymmetric(span)),
                    None => return fail(span, "the result does not fit in 64 bits", ""),
                }
            }
            Not(inner) => Value::Boolean(!self.boolean(inner)?),
            Binary(operator, sides) => self.binary(*operator, sides, span)?,
            Choice(arms, otherwise) => {
                let chosen = self.choose(arms)?;
                self.evaluate(chosen.unwrap_or(otherwise))?
            }
            Index(pair) => {
                let (of, index) = (self.evaluate(&pair[0])?, self.evaluate(&pair[1])?);
                self.index(of, pair[0].span, index, pair[1].span)?
            }
            Slice { of: sliced, start, end } => {
                let of = self.evaluate(sliced)?;
                let extent = extent(&of, sliced.span)?.min(i64::MAX as u64) as i64;
                let start = start.as_ref().map_or(Ok(0.into()), |start| self.number(start))?;
                let end = end.as_ref().map_or(Ok(extent.into()), |end| self.number(end))?;
                self.index(of, sliced.span, range(start, &end, span)?, span)?
            }
            Call(callee, arguments) => self.call(callee, arguments, span)?,
        })
    }

    fn evaluate_comprehension(
        &mut self,
        item: &Expr,
        clauses: &[Clause],
        items: &mut Vec<Value>,
    ) -> Outcome<()> {
        let Some((Clause { pattern, list, condition }, inner)) = clauses.split_first() else {
            items.push(self.evaluate(item)?);
            return check_length(items.len() as u64, item.span);
        };
        self.for_each(pattern, list, &mut |this| match condition
            .as_ref()
            .map_or(Ok(true), |condition| this.boolean(condition))?
        {
            true => this.nested(list.span, |this| this.evaluate_comprehension(item, inner, items)),
            false => Ok(()),
        })
    }

    /// Checks the length of a list that is about to be built, and charges the budget for it.
    pub(super) fn reserve(&mut self, items: u64, span: Span) -> Outcome<()> {
        check_length(items, span)?;
        self.charge(items, span)
    }

    pub(super) fn index(
        &mut self,
        of: Value,
        of_span: Span,
        index: Value,
        span: Span,
    ) -> Outcome<Value> {
        let extent = extent(&of, of_span)?;
        let what = match &of {
            Value::Chunks(region) if region.has_ranks => "chunk",
            Value::Chunks(_) => "rank",
            _ => "index",
        };
        let position = |this: &Self, index: &Value| match index.number() {
            Some(number) => this.within(&number, extent, what, span).map(|()| number),
            None => mismatch(span, "a number or a list of numbers", index),
        };
        let asymmetric = || Stop::Asymmetric(span);
        Ok(match (of, index) {
            (Value::Chunks(mut region), index) => {
                let selected = match index {
                    Value::List(empty) if empty.len() == 0 => List::range(0, 0),
                    Value::List(run @ List::Range { len, .. }) => {
                        position(self, &run.at(0)).and(position(self, &run.at(len - 1)))?;
                        run
                    }
                    Value::List(items) => {
                        items.iter().try_for_each(|item| position(self, &item).map(drop))?;
                        items
                    }
                    single => List::Range { start: position(self, &single)?, len: 1 },
                };
                let unit = if region.has_ranks { region.unit } else { 1 };
                self.reserve(selected.len() * u64::from(unit), span)?;
                Rc::make_mut(&mut region)
                    .index(&selected, &mut self.lifter)
                    .ok_or_else(asymmetric)?;
                Value::Chunks(region)
            }
            (Value::List(items), index) => {
                let item = |this: &mut Self, index: &Value| {
                    let index = position(this, index)?;
                    this.lifter.item(&items, &index).ok_or_else(asymmetric)
                };
                let Value::List(indices) = index else { return item(self, &index) };
                self.reserve(indices.len(), span)?;
                indices.iter().map(|index| item(self, &index)).collect::<Outcome<_>>()?
            }
            _ => unreachable!("it has an extent"),
        })
    }

    /// Checks that `number` is a valid index among `extent` things. `what` names them in the error.
    pub(super) fn within(
        &self,
        number: &Number,
        extent: u64,
        what: &str,
        span: Span,
    ) -> Outcome<()> {
        let fits = |number: i64| u64::try_from(number).is_ok_and(|number| number < extent);
        let (least, most) = number.bounds().into_inner();
        if fits(least) && fits(most) {
            return Ok(());
        }
        if fits(number.value) {
            return Err(Stop::Asymmetric(span));
        }
        let hint = match extent {
            0 => "there is nothing to choose from".into(),
            _ if number.value < 0 && what == "index" => {
                "the last item is `list[len(list) - 1]`".into()
            }
            1 => format!("the only {what} here is 0"),
            _ => format!("it must be 0 to {}; `% {extent}` wraps around", extent - 1),
        };
        fail(span, format!("{what} {} is out of range", number.value), &hint)
    }

    pub(super) fn number(&mut self, expression: &Expr) -> Outcome<Number> {
        let value = self.evaluate(expression)?;
        value.number().map_or_else(|| mismatch(expression.span, "a number", &value), Ok)
    }

    fn integer(&mut self, expression: &Expr) -> Outcome<i64> {
        match self.evaluate(expression)? {
            Value::Integer(number) => Ok(number),
            other => mismatch(expression.span, "a number", &other),
        }
    }

    /// Evaluates a count, which must be at least 1.
    pub(super) fn count(&mut self, expression: &Expr, what: &str) -> Outcome<u32> {
        let number = self.integer(expression)?;
        match u32::try_from(number) {
            Ok(count @ 1..) => Ok(count),
            _ => fail(
                expression.span,
                format!("there cannot be {number} {what}"),
                "there must be 1 to 2**32 - 1",
            ),
        }
    }

    pub(super) fn boolean(&mut self, expression: &Expr) -> Outcome<bool> {
        match self.evaluate(expression)? {
            Value::Boolean(truth) => Ok(truth),
            other => mismatch(expression.span, "`true` or `false`", &other),
        }
    }

    pub(super) fn list(&mut self, expression: &Expr) -> Outcome<List> {
        match self.evaluate(expression)? {
            Value::List(items) => Ok(items),
            Value::Integer(_) => fail(
                expression.span,
                "expected a list, found a number",
                "`0..n` lists the numbers below n",
            ),
            other => mismatch(expression.span, "a list", &other),
        }
    }
}

fn check_length(items: u64, span: Span) -> Outcome<()> {
    match items {
        ..=MAX_LIST_ITEMS => Ok(()),
        _ => Err(Stop::fatal(Diagnostic::new(
            span,
            format!("a list has at most {MAX_LIST_ITEMS} items"),
        ))),
    }
}

/// The number of valid indices into `value`.
pub fn extent(value: &Value, span: Span) -> Outcome<u64> {
    match value {
        Value::List(items) => Ok(items.len()),
        Value::Chunks(region) => Ok(region.extent().into()),
        other => mismatch(span, "a list or a buffer", other),
    }
}
