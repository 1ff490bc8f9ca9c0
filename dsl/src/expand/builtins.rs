//! The language's built-in functions.

use itertools::Itertools;

use super::expander::Expander;
use super::expressions::extent;
use super::formulas;
use super::number::Number;
use super::outcome::{Outcome, Stop, fail, mismatch};
use super::value::Value;
use crate::ast::Builtin;
use crate::sources::Span;

fn pair(a: Value, b: Value) -> Value {
    [a, b].into_iter().collect()
}

fn usage(builtin: Builtin) -> &'static str {
    match builtin {
        Builtin::Abs => "a number",
        Builtin::Print => "values and texts, and has no result",
        Builtin::Enumerate | Builtin::Pairs | Builtin::Reverse => "a list",
        Builtin::Len => "a list or a buffer",
        Builtin::Log2 => "a positive number",
        Builtin::Max | Builtin::Min => "numbers, or a list of them, and at least one",
        Builtin::PowersOfTwo => "the number that they stay below",
        Builtin::Reduce => "chunks, or lists of them, and at least one",
        Builtin::RowMax | Builtin::RowMean | Builtin::RowSum | Builtin::Rsqrt | Builtin::Sqrt => {
            "chunks or a formula"
        }
        Builtin::Rotate => "a list and a number",
        Builtin::Uniform => "a list of lists",
        Builtin::Zip => "two lists of the same length",
    }
}

impl Expander<'_> {
    pub(super) fn builtin(
        &mut self,
        builtin: Builtin,
        arguments: &[Value],
        span: Span,
    ) -> Outcome<Value> {
        use Builtin::*;
        if let Some(outcome) = formulas::builtin(builtin, arguments, span) {
            return outcome;
        }
        let misuse = || {
            let name: &str = builtin.into();
            fail(span, format!("`{name}` takes {}", usage(builtin)), "")
        };
        for argument in arguments.iter().filter(|_| builtin != Len) {
            if let Value::List(items) = argument {
                self.reserve(items.len(), span)?;
            }
        }
        let flattened = || {
            arguments.iter().flat_map(|argument| match argument {
                Value::List(items) => items.iter().collect(),
                single => vec![single.clone()],
            })
        };
        Ok(match (builtin, arguments) {
            (Abs, &[Value::Integer(number)]) => match number.checked_abs() {
                Some(number) => Value::Integer(number),
                None => return fail(span, "the result does not fit in 64 bits", ""),
            },
            (Abs, [Value::Varying(number)]) => {
                let absolute = number.multiply(-1).and_then(|it| extreme(Max, number, &it));
                absolute.ok_or(Stop::Asymmetric(span))?.into()
            }
            (Len, [of]) => match i64::try_from(extent(of, span)?) {
                Ok(len) => Value::Integer(len),
                Err(_) => return fail(span, "the result does not fit in 64 bits", ""),
            },
            (Log2, &[Value::Integer(number @ 1..)]) => {
                Value::Integer((number as u64).next_power_of_two().ilog2().into())
            }
            (PowersOfTwo, &[Value::Integer(end)]) => {
                let powers = (0..63).map(|exponent| 1 << exponent);
                powers.take_while(|&power| power < end).map(Value::Integer).collect()
            }
            (Enumerate, [Value::List(items)]) => items
                .iter()
                .zip(0..)
                .map(|(item, index)| pair(Value::Integer(index), item))
                .collect(),
            (Pairs, [Value::List(items)]) => {
                items.iter().tuple_windows().map(|(a, b)| pair(a, b)).collect()
            }
            (Reverse, [Value::List(items)]) => items.iter().rev().collect(),
            (Rotate, [Value::List(items), by @ (Value::Integer(_) | Value::Varying(_))]) => {
                let rotated = by.number().and_then(|by| self.lifter.rotate(items, &by));
                Value::List(rotated.ok_or(Stop::Asymmetric(span))?)
            }
            (Log2 | PowersOfTwo, [Value::Varying(_)]) => return Err(Stop::Asymmetric(span)),
            (Zip, [Value::List(a), Value::List(b)]) if a.len() == b.len() => {
                a.iter().zip(b.iter()).map(|(a, b)| pair(a, b)).collect()
            }
            (Uniform, [Value::List(groups)]) => {
                let lengths: Vec<u64> =
                    groups.iter().map(|group| extent(&group, span)).try_collect()?;
                Value::Boolean(lengths.iter().all_equal())
            }
            (Min | Max, _) => {
                let number =
                    |it: Value| it.number().map_or_else(|| mismatch(span, "numbers", &it), Ok);
                let numbers: Vec<Number> = flattened().map(number).try_collect()?;
                let Some((first, rest)) = numbers.split_first() else { return misuse() };
                let best = rest.iter().try_fold(first.clone(), |a, b| extreme(builtin, &a, b));
                best.ok_or(Stop::Asymmetric(span))?.into()
            }
            (Reduce, _) if flattened().any(|operand| matches!(operand, Value::Formula(_))) => {
                formulas::reduce(flattened(), span)?
            }
            (Reduce, [_, ..]) => {
                let region = |value| match value {
                    Value::Chunks(region) => Ok(region),
                    Value::Reduction(_) => fail(
                        span,
                        "a reduction cannot hold another",
                        "list all the chunks in one `reduce`",
                    ),
                    other => mismatch(span, "chunks to reduce", &other),
                };
                Value::Reduction(flattened().map(region).try_collect()?)
            }
            _ => return misuse(),
        })
    }
}

/// Returns the `min` or the `max` of two numbers.
fn extreme(builtin: Builtin, a: &Number, b: &Number) -> Option<Number> {
    match (builtin, a.varies() || b.varies()) {
        (Builtin::Min, false) => Some(a.value.min(b.value).into()),
        (_, false) => Some(a.value.max(b.value).into()),
        (Builtin::Min, true) => a.subtract(&a.subtract(b)?.at_least_zero()?),
        (_, true) => b.add(&a.subtract(b)?.at_least_zero()?),
    }
}
