//! Indexes lists with numbers that vary.
//!
//! If a shift rotates a digit of the index, the item is a function of the shift too. That function is
//! found by looking at every item that the index can reach, and checking that the items differ as the
//! values of one [`Number`] do. The result is called the *lifted* list. Item `i` of the lifted list is,
//! under every shift, the item of the original list at the image of `i`.

use std::cmp::Reverse;
use std::rc::Rc;

use hocket_plan::{Digit, Digits, Symmetry};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::number::{Number, Term};
use super::value::{List, Value};

/// The cache is emptied when it holds this many lists, because most of them are temporary.
const MAX_CACHED: usize = 256;

/// Lifts lists, and remembers the results so that indexing takes constant time.
pub struct Lifter {
    symmetry: Symmetry,
    /// Lifted lists by the address of the original. The original is kept, so that no other list can
    /// get its address.
    known: FxHashMap<(*const Value, Digits), (List, Option<List>)>,
}

impl Lifter {
    pub fn new(symmetry: Symmetry) -> Self {
        Self { symmetry, known: FxHashMap::default() }
    }

    /// Returns the item at `index`, which must be in range under every shift.
    pub fn item(&mut self, list: &List, index: &Number) -> Option<Value> {
        match list {
            _ if !index.varies() => Some(list.at(index.value as u64)),
            List::Range { start, .. } => start.add(index).map(Value::from),
            List::Items(..) => {
                let digits = index.digits(&self.symmetry)?;
                Some(self.lifted(list, digits)?.at(index.value as u64))
            }
        }
    }

    /// Cuts `list` into runs of `unit` items, and keeps the runs whose numbers are in `runs`.
    pub fn select(&mut self, list: &List, runs: &List, unit: u32) -> Option<List> {
        let (unit, len) = (u64::from(unit), runs.len() * u64::from(unit));
        match (list, runs) {
            (List::Range { start, .. }, List::Range { start: first, .. }) => {
                Some(List::Range { start: start.add(&first.multiply(unit as i64)?)?, len })
            }
            _ => {
                let mut items = Vec::with_capacity(len as usize);
                for run in runs.numbers() {
                    let first = run.multiply(unit as i64)?;
                    for offset in 0..unit {
                        items.push(self.item(list, &first.offset(offset))?);
                    }
                }
                Some(items.into_iter().collect())
            }
        }
    }

    /// Starts a list at the position `by`, and wraps around.
    pub fn rotate(&mut self, list: &List, by: &Number) -> Option<List> {
        let len = list.len();
        let first = if len == 0 { 0.into() } else { by.remainder(len as i64)? };
        let list = match first.terms() {
            [] => list.clone(),
            // Adding to the highest digit wraps around just as the list does.
            [term] if term.factor.unsigned_abs() * u64::from(term.size) == len => {
                let digits = first.digits(&self.symmetry)?;
                self.lifted(list, digits)?
            }
            _ => return None,
        };
        Some((0..len).map(|index| list.at((first.value as u64 + index) % len)).collect())
    }

    fn lifted(&mut self, list: &List, digits: Digits) -> Option<List> {
        let List::Items(items, _) = list else {
            return lift(&self.symmetry, list, &digits, |_| true);
        };
        if self.known.len() >= MAX_CACHED {
            self.known.clear();
        }
        let entry = self.known.entry((Rc::as_ptr(items).cast(), digits));
        let lift = |(_, digits): &(_, Digits)| lift(&self.symmetry, list, digits, |_| true);
        entry.or_insert_with_key(|key| (list.clone(), lift(key))).1.clone()
    }
}

/// Lifts a list whose positions have these `digits`. If `is_kept` is false for an axis, the result
/// only has the positions at which the digit of that axis is zero.
pub fn lift(
    symmetry: &Symmetry,
    list: &List,
    digits: &[Digit],
    is_kept: impl Fn(usize) -> bool,
) -> Option<List> {
    let len = u32::try_from(list.len()).ok().filter(|&len| symmetry.permutes(digits, len))?;
    if let List::Range { start, .. } = list {
        let dropped = digits.iter().filter(|digit| !is_kept(digit.axis)).collect_vec();
        let is_wanted = |&position: &u32| {
            dropped.iter().all(|it| position / it.stride % symmetry.axis(it.axis).size == 0)
        };
        let item = |it| start.add(&Number::rotating(it, digits, symmetry)).map(Value::from);
        return (0..len).filter(is_wanted).map(item).collect();
    }
    // Dropping the highest digit first leaves the strides of the others as they are.
    let mut items = list.iter().collect_vec();
    for &Digit { axis, stride } in digits.iter().sorted_by_key(|digit| Reverse(digit.stride)) {
        let (size, stride) = (symmetry.axis(axis).size as usize, stride as usize);
        let kept = if is_kept(axis) { size } else { 1 };
        let mut lifted = vec![Value::Nothing; items.len() / size * kept];
        for (old, new) in items.chunks(size * stride).zip(lifted.chunks_mut(kept * stride)) {
            for first in 0..stride {
                let orbit = old[first..].iter().step_by(stride).cloned().collect_vec();
                let slots = new[first..].iter_mut().step_by(stride);
                slots.zip(lift_orbit(axis, &orbit, kept)?).for_each(|(slot, it)| *slot = it);
            }
        }
        items = lifted;
    }
    Some(items.into_iter().collect())
}

/// Takes the items that one axis rotates among each other, and lifts the first `count` of them.
fn lift_orbit(axis: usize, orbit: &[Value], count: usize) -> Option<Vec<Value>> {
    match &orbit[0] {
        Value::Integer(_) | Value::Varying(_) => {
            let numbers: Vec<Number> = orbit.iter().map(Value::number).collect::<Option<_>>()?;
            lift_numbers(axis, &numbers, count)
        }
        Value::List(first) => {
            let lists = orbit.iter().map(|item| match item {
                Value::List(list) if list.len() == first.len() => Some(list),
                _ => None,
            });
            let lists: Vec<&List> = lists.collect::<Option<_>>()?;
            // A range may be far too long to go through, and is lifted by lifting its start.
            let are_ranges = lists.iter().all(|list| matches!(list, List::Range { .. }));
            let mut rows = vec![Vec::new(); count];
            for position in 0..if are_ranges { first.len().min(1) } else { first.len() } {
                let column = lists.iter().map(|list| list.at(position)).collect_vec();
                let lifted = lift_orbit(axis, &column, count)?;
                rows.iter_mut().zip(lifted).for_each(|(row, item)| row.push(item));
            }
            let list = |row: Vec<Value>| match row.first().and_then(Value::number) {
                Some(start) if are_ranges => Value::List(List::Range { start, len: first.len() }),
                _ => row.into_iter().collect(),
            };
            Some(rows.into_iter().map(list).collect())
        }
        _ => None,
    }
}

fn lift_numbers(axis: usize, orbit: &[Number], count: usize) -> Option<Vec<Value>> {
    let size = orbit.len();
    let lowest = orbit.iter().position_min_by_key(|number| number.value)?;
    let factor = orbit[(lowest + 1) % size].value.checked_sub(orbit[lowest].value)?;
    let phase = |position: usize| (position + size - lowest) % size;
    let fits = |(position, number): (usize, &Number)| {
        let rise = number.value.checked_sub(orbit[lowest].value);
        rise.is_some()
            && rise == factor.checked_mul(phase(position) as i64)
            && number.terms() == orbit[0].terms()
    };
    orbit.iter().enumerate().all(fits).then_some(())?;
    let lifted = |(position, number): (usize, &Number)| {
        let term = Term { axis, size: size as u32, phase: phase(position) as u32, factor };
        number.add(&Number::new(0, [term])?).map(Value::from)
    };
    orbit[..count].iter().enumerate().map(lifted).collect()
}
