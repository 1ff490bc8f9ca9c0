//! Evaluates binary operators.

use std::cmp::Ordering;

use super::expander::Expander;
use super::formulas;
use super::number::Number;
use super::outcome::{Outcome, Stop, fail};
use super::value::{List, Value};
use crate::ast::{Expr, Operator};
use crate::sources::Span;

impl Expander<'_> {
    pub(super) fn binary(
        &mut self,
        operator: Operator,
        sides: &[Expr; 2],
        span: Span,
    ) -> Outcome<Value> {
        use Operator::*;
        let [left, right] = sides;
        match operator {
            And => return Ok(Value::Boolean(self.boolean(left)? && self.boolean(right)?)),
            Or => return Ok(Value::Boolean(self.boolean(left)? || self.boolean(right)?)),
            _ => {}
        }
        Ok(match (operator, self.evaluate(left)?, self.evaluate(right)?) {
            (Equal | NotEqual, a, b) => {
                Value::Boolean(self.equal(&a, &b, span)? == (operator == Equal))
            }
            (In, item, Value::List(items)) => Value::Boolean(self.contains(&items, &item, span)?),
            (Add, Value::List(a), Value::List(b)) => {
                self.reserve(a.len().saturating_add(b.len()), span)?;
                a.iter().chain(b.iter()).collect()
            }
            (_, Value::Integer(a), Value::Integer(b)) if operator != In => {
                arithmetic(operator, a, b, span)?
            }
            (_, a, b) => {
                if let (Some(a), Some(b), false) = (a.number(), b.number(), operator == In) {
                    return varying_arithmetic(operator, a, &b, span);
                }
                let has_data = formulas::is_data(&a) || formulas::is_data(&b);
                if let Some(primitive) = formulas::primitive_of(operator).filter(|_| has_data)
                    && ![&a, &b].iter().any(|side| matches!(side, Value::List(_)))
                {
                    return formulas::apply(primitive, [a, b], span);
                }
                let hint = match (operator, &a) {
                    _ if has_data => "a formula can use `+`, `-`, `*` and `/`",
                    (Multiply, Value::List(_)) => "write `[value for i in 0..n]` to repeat a value",
                    _ => "",
                };
                let sign: &str = operator.into();
                return fail(
                    span,
                    format!("`{sign}` cannot take {} and {}", a.describe(), b.describe()),
                    hint,
                );
            }
        })
    }

    pub(super) fn contains(&mut self, items: &List, wanted: &Value, span: Span) -> Outcome<bool> {
        if let (List::Range { start, len }, Value::Integer(number)) = (items, wanted)
            && !start.varies()
        {
            return Ok(*number >= start.value && number.abs_diff(start.value) < *len);
        }
        for item in items.iter() {
            if self.equal(&item, wanted, span)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn equal(&mut self, a: &Value, b: &Value, span: Span) -> Outcome<bool> {
        self.charge(1, span)?;
        Ok(match (a, b) {
            (Value::Integer(a), Value::Integer(b)) => a == b,
            (Value::Boolean(a), Value::Boolean(b)) => a == b,
            (Value::Item(a), Value::Item(b)) => a == b,
            (Value::List(a), Value::List(b)) => {
                for (a, b) in a.iter().zip(b.iter()) {
                    if !self.equal(&a, &b, span)? {
                        return Ok(false);
                    }
                }
                a.len() == b.len()
            }
            _ => {
                if let (Some(a), Some(b)) = (a.number(), b.number()) {
                    return a.equals(&b, self.symmetry()).ok_or(Stop::Asymmetric(span));
                }
                return fail(
                    span,
                    format!("cannot compare {} with {}", a.describe(), b.describe()),
                    "",
                );
            }
        })
    }
}

fn arithmetic(operator: Operator, a: i64, b: i64, span: Span) -> Outcome<Value> {
    use Operator::*;
    let exponent = || u32::try_from(b).ok();
    // Division rounds down, so that `(r - 1) % ranks` is a valid rank even when `r` is 0.
    let quotient = || Some(a.checked_div(b)? - i64::from(a % b != 0 && (a < 0) != (b < 0)));
    let result = match operator {
        Less => return Ok(Value::Boolean(a < b)),
        AtMost => return Ok(Value::Boolean(a <= b)),
        Greater => return Ok(Value::Boolean(a > b)),
        AtLeast => return Ok(Value::Boolean(a >= b)),
        Range => return Ok(Value::List(List::range(a, b))),
        Divide | Remainder if b == 0 => return fail(span, "division by zero", ""),
        Power | ShiftLeft | ShiftRight if b < 0 => {
            return fail(span, format!("the exponent, {b}, is negative"), "");
        }
        BitOr => Some(a | b),
        BitXor => Some(a ^ b),
        BitAnd => Some(a & b),
        ShiftLeft => exponent().and_then(|b| a.checked_mul(2_i64.checked_pow(b)?)),
        ShiftRight => Some(a >> b.min(63)),
        Add => a.checked_add(b),
        Subtract => a.checked_sub(b),
        Multiply => a.checked_mul(b),
        Divide => quotient(),
        Remainder => quotient().map(|quotient| a.wrapping_sub(quotient.wrapping_mul(b))),
        Power => exponent().and_then(|b| a.checked_pow(b)),
        Or | And | Equal | NotEqual | In => unreachable!("these take more than numbers"),
    };
    result
        .map(Value::Integer)
        .map_or_else(|| fail(span, "the result does not fit in 64 bits", ""), Ok)
}

/// Returns `start..end`, which must have the same length under every shift.
pub fn range(start: Number, end: &Number, span: Span) -> Outcome<Value> {
    let len = List::range(start.value, end.value).len();
    match start.terms() == end.terms() {
        true => Ok(Value::List(List::Range { start, len })),
        false => Err(Stop::Asymmetric(span)),
    }
}

/// Applies an operator to two numbers, at least one of which varies.
fn varying_arithmetic(operator: Operator, a: Number, b: &Number, span: Span) -> Outcome<Value> {
    use Operator::*;
    let compare = |holds| a.compare(b, holds).map(Value::Boolean).ok_or(Stop::Asymmetric(span));
    // These are the two operands in either order, if one of them is a constant.
    let either = || match (a.varies(), b.varies()) {
        (true, true) => None,
        (true, false) => Some((&a, b.value)),
        (false, _) => Some((b, a.value)),
    };
    let right = (!b.varies()).then_some(b.value);
    let power_of_two = || 2_i64.checked_pow(right?.try_into().ok()?);
    let bitwise = |combine| either().and_then(|(number, mask)| number.bitwise(mask, combine));
    let result = match operator {
        Less => return compare(Ordering::is_lt),
        AtMost => return compare(Ordering::is_le),
        Greater => return compare(Ordering::is_gt),
        AtLeast => return compare(Ordering::is_ge),
        Range => return range(a, b, span),
        Add => a.add(b),
        Subtract => a.subtract(b),
        Multiply => either().and_then(|(number, by)| number.multiply(by)),
        Divide => right.and_then(|by| a.divide(by)),
        Remainder => right.and_then(|by| a.remainder(by)),
        ShiftLeft => power_of_two().and_then(|by| a.multiply(by)),
        ShiftRight => power_of_two().and_then(|by| a.divide(by)),
        BitOr => bitwise(|a, b| a | b),
        BitXor => bitwise(|a, b| a ^ b),
        BitAnd => bitwise(|a, b| a & b),
        Power => None,
        Or | And | Equal | NotEqual | In => unreachable!("these take more than numbers"),
    };
    result.map(Value::from).ok_or(Stop::Asymmetric(span))
}
