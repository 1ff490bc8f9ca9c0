//! Runs `for` loops, with one iteration for each set of iterations that are images of each other.
//!
//! A loop runs *along* some axes if they rotate digits of the position in its list. Along a free
//! axis, only the iterations whose digit is zero are run. Along an axis that an outer loop is
//! running over, all iterations are run, but each image of the outer iteration takes them in its
//! own order.
//!
//! Nothing says which axes a loop is about, so the possibilities are tried in turn. Most wrong ones
//! fail at the first assignment. The last possibility is to run the loop as it is written.

use std::cmp::Reverse;

use hocket_plan::{AxisSet, Digit, Digits};
use itertools::Itertools;

use super::expander::Expander;
use super::items::holds_only_chunks;
use super::lists::lift;
use super::loop_budget::{first_slot, inside};
use super::outcome::{Outcome, Stop};
use super::statements::STEPS_PER_ITERATION;
use super::value::{List, Value};
use crate::ast::{Binding, Expr, ExprKind, Pattern, Statement, StatementKind};
use crate::sources::Span;

/// After this many failed attempts, loops are only run as they are written. Otherwise deeply nested
/// loops could be tried in very many combinations.
const MAX_FAILURES: u32 = 256;

/// A longer list is never run along an axis, because that means looking at all its items.
const MAX_ITEMS: u64 = 1 << 24;

impl Expander<'_> {
    pub(super) fn run_loop(
        &mut self,
        pattern: &Pattern,
        list: &Expr,
        body: &[Statement],
    ) -> Outcome<()> {
        let (items, free) = (self.list(list)?, self.store.free());
        let mut ways = self.ways_to_run(items.len());
        if !ways.is_empty() && body.iter().all(|it| self.is_self_contained(it, first_slot(pattern)))
        {
            // What has worked for this loop before is tried first.
            let key = (list.span, free, items.len());
            match self.loop_ways.get(&key) {
                Some(None) => ways.clear(),
                Some(Some(known)) => ways.sort_by_key(|digits| digits != known),
                None => {}
            }
            for digits in ways {
                match self.run_along(&digits, pattern, &items, list.span, body) {
                    Err(Stop::Asymmetric(_)) => self.failed_loops += 1,
                    outcome => {
                        self.loop_ways.insert(key, Some(digits));
                        return outcome;
                    }
                }
            }
            self.for_each_item(pattern, &items, list.span, &mut |this| this.block(body))?;
            self.loop_ways.insert(key, None);
            return Ok(());
        }
        self.for_each_item(pattern, &items, list.span, &mut |this| this.block(body))
    }

    /// Lists the digits that the positions of a list could have, with those first that save the
    /// most.
    fn ways_to_run(&self, len: u64) -> Vec<Digits> {
        let (symmetry, families) = (self.symmetry(), &self.guess.machine.families);
        let divides = |family: &&AxisSet| len.is_multiple_of(symmetry.order_of(**family).into());
        if families.is_empty()
            || !(2..=MAX_ITEMS).contains(&len)
            || self.failed_loops > MAX_FAILURES
        {
            return Vec::new();
        }
        let (len, free, mut ways) = (len as u32, self.store.free(), Vec::new());
        for chosen in families.iter().filter(divides).powerset().skip(1) {
            let axes: AxisSet = chosen.into_iter().flat_map(|family| family.iter()).collect();
            let lowest = symmetry.highest_digits(axes, symmetry.order_of(axes));
            let of_group = self.group.member_digits(axes, len, symmetry);
            let all = [of_group, symmetry.highest_digits(axes, len), lowest].into_iter().flatten();
            let all = all.filter(|digits| symmetry.permutes(digits, len)).map(|mut digits| {
                digits.sort_unstable();
                digits
            });
            let open = symmetry.order_of(axes.without(free));
            let key = (Reverse(symmetry.order_of(axes) / open), open);
            ways.extend(all.unique().map(|digits| (key, digits)));
        }
        ways.into_iter().sorted_by_key(|(key, _)| *key).map(|(_, digits)| digits).collect()
    }

    /// Whether a statement has no `return`, and changes no variable in a slot below `first`.
    fn is_self_contained(&self, statement: &Statement, first: u32) -> bool {
        match &statement.kind {
            StatementKind::Return(_) => false,
            StatementKind::Assign(Expr { kind: ExprKind::Name(name), .. }, _) => {
                !matches!(name.binding, Binding::Local(slot) if slot < first
                    && !matches!(self.locals[self.frame + slot as usize], Value::Chunks(_)))
            }
            StatementKind::Assign(target, _) => target.indexed_variable().is_none_or(|name| {
                name.slot() >= first
                    || holds_only_chunks(&self.locals[self.frame + name.slot() as usize])
            }),
            _ => inside(statement).all(|inner| self.is_self_contained(inner, first)),
        }
    }

    /// Runs a loop along the axes of `digits`. If that fails, the loop has had no effect.
    fn run_along(
        &mut self,
        digits: &[Digit],
        pattern: &Pattern,
        items: &List,
        span: Span,
        body: &[Statement],
    ) -> Outcome<()> {
        let free = self.store.free();
        self.charge(items.len(), span)?;
        let items = lift(self.symmetry(), items, digits, |axis| !free.contains(axis));
        let items = items.ok_or(Stop::Asymmetric(span))?;
        self.charge(items.len() * STEPS_PER_ITERATION, span)?;
        let Some(trace) = &self.trace else { return Err(Stop::Asymmetric(span)) };
        let before = (trace.group_count(), self.step.as_ref().map_or(0, Vec::len));
        let counts = (self.size, self.cells);
        let still_free = free.without(digits.iter().map(|digit| digit.axis).collect());
        self.store.start_loop(still_free, trace.next_write());
        let outcome = items.iter().try_for_each(|item| {
            self.bind(pattern, item).and_then(|()| self.block(body))?;
            self.store.end_iteration();
            Ok(())
        });
        let outcome = outcome.and_then(|()| self.store.end_loop().ok_or(Stop::Asymmetric(span)));
        if let Err(Stop::Asymmetric(span)) = outcome {
            self.note_asymmetry(span);
            self.store.cancel_loop();
            self.trace().truncate(before.0);
            self.step.iter_mut().for_each(|pending| pending.truncate(before.1));
            (self.size, self.cells) = counts;
        }
        outcome
    }
}
