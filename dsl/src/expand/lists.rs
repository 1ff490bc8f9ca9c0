//! Indexes lists with numbers that vary.
//!
//! If a shift rotates a digit of the index, the item is a function of the shift too. That function
//! is found by looking at every item that the index can reach, and checking that the items differ
//! as the values of one [`Number`] do. The result is called the *lifted* list. Item `i` of the
//! lifted list is, under every shift, the item of the original list at the image of `i`.

use std::rc::Rc;

use hocket_plan::{Digit, Digits, Symmetry};
use itertools::{Itertools, iproduct};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::number::{Number, Term};
use super::value::{List, Region, Value};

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
            _ if len == 1 => {
                Some(List::Range { start: self.item(list, &runs.number_at(0))?.number()?, len })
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
    let digit = |position: u32, it: &Digit| position / it.stride % symmetry.axis(it.axis).size;
    let with_zeros = |digits: Vec<&Digit>| {
        (0..len).filter(|&position| digits.iter().all(|it| digit(position, it) == 0)).collect_vec()
    };
    let kept = with_zeros(digits.iter().filter(|digit| !is_kept(digit.axis)).collect());
    if let List::Range { start, .. } = list {
        let item = |it| start.add(&Number::rotating(it, digits, symmetry)).map(Value::from);
        return kept.into_iter().map(item).collect();
    }
    let firsts = with_zeros(digits.iter().collect());
    let lifted = Positions { symmetry, digits, firsts, kept }.lift(&list.iter().collect_vec())?;
    Some(lifted.into_iter().collect())
}

/// The positions of a list that is being lifted.
struct Positions<'a> {
    symmetry: &'a Symmetry,
    digits: &'a [Digit],
    /// The positions whose digits are all zero.
    firsts: Vec<u32>,
    /// The positions whose lifted items are wanted.
    kept: Vec<u32>,
}

impl Positions<'_> {
    /// Takes an item for each position, and returns one for each kept position. Items that are
    /// lists are lifted column by column.
    fn lift(&self, items: &[Value]) -> Option<Vec<Value>> {
        let Value::List(first) = &items[0] else {
            return self
                .lift_numbers(&items.iter().map(Value::number).collect::<Option<Vec<_>>>()?);
        };
        let lists = items.iter().map(|item| match item {
            Value::List(list) if list.len() == first.len() => Some(list),
            _ => None,
        });
        let lists: Vec<&List> = lists.collect::<Option<_>>()?;
        let column = |index| self.lift(&lists.iter().map(|list| list.at(index)).collect_vec());
        // A range may be far too long to go through, and is lifted by lifting its start.
        if first.len() > 0 && lists.iter().all(|list| matches!(list, List::Range { .. })) {
            let range = |it: Value| {
                Some(Value::List(List::Range { start: it.number()?, len: first.len() }))
            };
            return column(0)?.into_iter().map(range).collect();
        }
        let columns: Vec<Vec<Value>> = (0..first.len()).map(column).collect::<Option<_>>()?;
        let row = |row: usize| columns.iter().map(|column| column[row].clone()).collect();
        Some((0..self.kept.len()).map(row).collect())
    }

    fn lift_numbers(&self, numbers: &[Number]) -> Option<Vec<Value>> {
        let terms = self.firsts.iter().map(|&first| self.fit(numbers, first as usize));
        let terms: Vec<_> = terms.collect::<Option<_>>()?;
        let lifted = |&position: &u32| {
            let digit = |it: &Digit| position / it.stride % self.symmetry.axis(it.axis).size;
            let first = position - self.digits.iter().map(|it| digit(it) * it.stride).sum::<u32>();
            let terms = &terms[self.firsts.partition_point(|&other| other < first)];
            let advance = |(term, it): (&Term, _)| Term {
                phase: (term.phase + digit(it)) % term.size,
                ..*term
            };
            let own = &numbers[position as usize];
            let terms =
                terms.iter().zip(self.digits).map(advance).chain(own.terms().iter().copied());
            Number::new(own.value, terms).map(Value::from)
        };
        self.kept.iter().map(lifted).collect()
    }

    /// Returns a term for each digit, such that the terms give the numbers at all images of the
    /// position `first`. Returns `None` if there are no such terms.
    fn fit(&self, numbers: &[Number], first: usize) -> Option<SmallVec<[Term; 2]>> {
        let (mut reached, mut terms) = (vec![first], SmallVec::new());
        for &Digit { axis, stride } in self.digits {
            let (size, stride) = (self.symmetry.axis(axis).size as usize, stride as usize);
            let along = |step: usize| numbers[first + step % size * stride].value;
            let lowest = (0..size).min_by_key(|&step| along(step))?;
            let (factor, phase) =
                (along(lowest + 1).checked_sub(along(lowest))?, (size - lowest) % size);
            for (step, index) in iproduct!(1..size, 0..reached.len()) {
                let (from, to) = (reached[index], reached[index] + step * stride);
                let rise = factor.checked_mul(((phase + step) % size) as i64 - phase as i64)?;
                let fits = numbers[from].value.checked_add(rise) == Some(numbers[to].value);
                (fits && numbers[from].terms() == numbers[to].terms()).then_some(())?;
                reached.push(to);
            }
            terms.push(Term { axis, size: size as u32, phase: phase as u32, factor });
        }
        Some(terms)
    }
}

impl Region {
    /// Applies the next index. Fails if the result cannot be written for all shifts.
    pub fn index(&mut self, indices: &List, lifter: &mut Lifter) -> Option<()> {
        match std::mem::replace(&mut self.has_ranks, true) {
            true => self.chunks = lifter.select(&self.chunks, indices, self.unit)?,
            false => self.ranks = lifter.select(&self.ranks, indices, 1)?,
        }
        Some(())
    }
}
