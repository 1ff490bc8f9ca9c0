//! Remembers the results of functions that only compute a value.
//!
//! A program is run once for each symmetry that is tried, and the helpers of a tree or of recursive
//! halving can take most of that time.

use super::calls::Actual;
use super::expander::Expander;
use super::memo::Call;
use super::outcome::Outcome;
use super::value::{List, Value};
use crate::ast::ItemId;

/// A call with arguments is remembered only if it takes at least this many steps.
const LEAST_STEPS: u64 = 10_000;

/// The most calls of one function that are remembered.
const MOST_CALLS: usize = 8;

/// Whether two values are equal, and consist only of truth values and of numbers that do not vary.
fn are_equal_constants(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Integer(a), Value::Integer(b)) => a == b,
        (Value::Boolean(a), Value::Boolean(b)) => a == b,
        (
            Value::List(List::Range { start, len }),
            Value::List(List::Range { start: b, len: n }),
        ) => !start.varies() && (start, len) == (b, n),
        (Value::List(List::Items(a, _)), Value::List(List::Items(b, _))) => {
            a.len() == b.len() && a.iter().zip(&**b).all(|(a, b)| are_equal_constants(a, b))
        }
        _ => false,
    }
}

/// Whether a value consists only of constants. It gives up after `most` items, because lists that
/// share their items can have far more of them than it took steps to make them.
fn is_constant(value: &Value, most: &mut u64) -> bool {
    *most = most.saturating_sub(1);
    match value {
        _ if *most == 0 => false,
        Value::List(List::Items(items, _)) => items.iter().all(|item| is_constant(item, most)),
        other => are_equal_constants(other, other),
    }
}

impl Expander<'_> {
    /// Returns the remembered result of a call, or else runs the call with `run`.
    pub(super) fn remembered<'e>(
        &mut self,
        function: ItemId,
        actuals: Vec<Actual<'e>>,
        run: impl FnOnce(&mut Self, Vec<Actual<'e>>) -> Outcome<Value>,
    ) -> Outcome<Value> {
        // A recursive function would fill its list with its innermost calls.
        if !actuals.is_empty() && self.functions > 0 {
            return run(self, actuals);
        }
        let context = self.group.context();
        let is_same = |call: &&Call| {
            let is_same = |((name, value), actual): (&(Option<String>, _), &Actual)| {
                name.as_deref() == actual.name && are_equal_constants(value, &actual.value)
            };
            (call.context, call.arguments.len()) == (context, actuals.len())
                && call.arguments.iter().zip(&actuals).all(is_same)
        };
        if let Some(call) = self.group.memo().0.get(&function).into_iter().flatten().find(is_same) {
            return Ok(call.result.clone());
        }
        let argument = |actual: &Actual| (actual.name.map(String::from), actual.value.clone());
        let arguments: Vec<_> = actuals.iter().map(argument).collect();
        let effects = |this: &Self| {
            let printed = this.journal.as_ref().map(|journal| journal.printed.len());
            (this.assignments, this.store.buffer_count(), printed)
        };
        let (before, budget) = (effects(self), self.budget);
        self.functions += 1;
        let outcome = run(self, actuals);
        self.functions -= 1;
        let (result, steps) = (outcome?, budget - self.budget);
        let mut most = 4 * steps;
        if (arguments.is_empty() || steps >= LEAST_STEPS)
            && effects(self) == before
            && arguments
                .iter()
                .map(|it| &it.1)
                .chain([&result])
                .all(|it| is_constant(it, &mut most))
        {
            let mut memo = self.group.memo();
            let calls = memo.0.entry(function).or_default();
            let call = Call { context, arguments, result: result.clone() };
            calls.extend((calls.len() < MOST_CALLS).then_some(call));
        }
        Ok(result)
    }
}
