//! Numbers that depend on a shift, and exact arithmetic on them.
//!
//! When one iteration of a loop stands for all its images, the loop's variable is not one number
//! but a function of the shift. A [`Number`] is such a function: a constant plus multiples of
//! digits that rotate. On 16 nodes of 8 ranks, for example, the fourth rank of a node is `3 + 8 *
//! node`.
//!
//! Every operation either gives the right result for all shifts, or gives `None`.

use std::cmp::Ordering;
use std::ops::RangeInclusive;
use std::rc::Rc;

use hocket_plan::{AxisSet, Digit, Digits, Symmetry};
use smallvec::SmallVec;

/// Numbers that vary stay below this magnitude, so that no sum of their terms overflows.
const LIMIT: i64 = 1 << 48;

/// A multiple of a digit that rotates with an axis. Under a shift by `amount`, the term adds
/// `factor * ((phase + amount) % size - phase)` to its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Term {
    pub axis: usize,
    pub size: u32,
    pub phase: u32,
    pub factor: i64,
}

impl Term {
    /// Writes a digit with two values with the phase 0.
    fn normalised(self) -> Self {
        match self {
            Self { size: 2, phase: 1, factor, .. } => {
                Self { phase: 0, factor: factor.saturating_neg(), ..self }
            }
            _ => self,
        }
    }

    /// The least and the most that the term adds under any shift.
    fn bounds(&self) -> [i64; 2] {
        let [first, last] = [0, self.size - 1].map(|it| i64::from(it) - i64::from(self.phase));
        let (first, last) = (first * self.factor, last * self.factor);
        [first.min(last), first.max(last)]
    }
}

type Terms = SmallVec<[Term; 2]>;

/// Puts terms into the one form in which equal functions compare equal. Terms of one axis and
/// phase are added up.
fn normalised(terms: impl IntoIterator<Item = Term>) -> Terms {
    let mut terms: Terms = terms.into_iter().map(Term::normalised).collect();
    if terms.len() > 1 {
        terms.sort_unstable_by_key(|term| (term.axis, term.phase));
        terms.dedup_by(|next, kept| {
            let is_alike = (next.axis, next.phase) == (kept.axis, kept.phase);
            kept.factor = kept.factor.saturating_add(if is_alike { next.factor } else { 0 });
            is_alike
        });
    }
    terms.retain(|term| term.factor != 0);
    terms
}

/// Returns the terms of the number that is `value` without a shift, and whose `digits` rotate.
fn rotating<'a>(
    value: i64,
    digits: impl IntoIterator<Item = &'a Digit>,
    symmetry: &Symmetry,
) -> impl Iterator<Item = Term> {
    digits.into_iter().map(move |&Digit { axis, stride }| {
        let size = symmetry.axis(axis).size;
        Term { axis, size, phase: value as u32 / stride % size, factor: stride.into() }.normalised()
    })
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Number {
    /// The value when nothing is shifted.
    pub value: i64,
    variation: Option<Rc<Variation>>,
}

/// How a number depends on the shift. Numbers that differ by a constant share one of these.
#[derive(Debug, PartialEq, Eq)]
struct Variation {
    terms: Terms,
    axes: AxisSet,
    /// The least and the most that the terms add.
    bounds: [i64; 2],
}

impl From<i64> for Number {
    fn from(value: i64) -> Self {
        Self { value, variation: None }
    }
}

impl Number {
    pub fn new(value: i64, terms: impl IntoIterator<Item = Term>) -> Option<Self> {
        let terms = normalised(terms);
        let fits = |term: &Term| term.factor.saturating_abs() < LIMIT / i64::from(term.size);
        (terms.is_empty() || value.unsigned_abs() < LIMIT as u64 && terms.iter().all(fits))
            .then(|| Self::with_terms(value, terms))
    }

    fn with_terms(value: i64, terms: Terms) -> Self {
        let variation = (!terms.is_empty()).then(|| {
            let bounds = [0, 1].map(|end| terms.iter().map(|term| term.bounds()[end]).sum());
            Rc::new(Variation { axes: terms.iter().map(|term| term.axis).collect(), bounds, terms })
        });
        Self { value, variation }
    }

    /// Returns the number that is `value` without a shift, and whose `digits` rotate.
    pub fn rotating(value: u32, digits: &[Digit], symmetry: &Symmetry) -> Self {
        Self::with_terms(value.into(), normalised(rotating(value.into(), digits, symmetry)))
    }

    pub fn terms(&self) -> &[Term] {
        self.variation.as_ref().map_or(&[], |it| &it.terms[..])
    }

    pub fn varies(&self) -> bool {
        self.variation.is_some()
    }

    /// The axes on which the number depends.
    pub fn axes(&self) -> AxisSet {
        self.variation.as_ref().map_or(AxisSet::default(), |it| it.axes)
    }

    /// Whether a shift rotates those `digits` of this index that belong to `axes`, and changes
    /// nothing else.
    pub fn follows(&self, digits: &[Digit], axes: AxisSet, symmetry: &Symmetry) -> bool {
        let digits = || digits.iter().filter(|digit| axes.contains(digit.axis));
        let expected = || rotating(self.value, digits(), symmetry);
        // The terms are usually in order already.
        expected().eq(self.terms().iter().copied()) || *self.terms() == *normalised(expected())
    }

    /// If all that a shift does to the number is to rotate some of its digits, returns those.
    pub fn digits(&self, symmetry: &Symmetry) -> Option<Digits> {
        u32::try_from(self.value).ok()?;
        let digit = |&Term { axis, factor, .. }: &Term| {
            Some(Digit { axis, stride: factor.abs().try_into().ok()? })
        };
        let mut digits: Digits = self.terms().iter().map(digit).collect::<Option<_>>()?;
        digits.sort_unstable_by_key(|digit| digit.stride);
        let top = digits.last().map(|top| top.stride.checked_mul(symmetry.axis(top.axis).size));
        let are_separate = symmetry.permutes(&digits, top.unwrap_or(Some(1))?);
        (are_separate && self.follows(&digits, self.axes(), symmetry)).then_some(digits)
    }

    /// A range that holds the number under every shift.
    pub fn bounds(&self) -> RangeInclusive<i64> {
        let [least, most] = self.variation.as_ref().map_or([0, 0], |it| it.bounds);
        self.value + least..=self.value + most
    }

    /// Adds a constant, which must keep the number within the bounds of a list.
    pub fn offset(&self, by: u64) -> Self {
        Self { value: self.value.wrapping_add_unsigned(by), variation: self.variation.clone() }
    }

    pub fn add(&self, other: &Self) -> Option<Self> {
        let value = self.value.checked_add(other.value)?;
        match (&self.variation, &other.variation) {
            (None, None) => Some(value.into()),
            (one, None) | (None, one) => (value.unsigned_abs() < LIMIT as u64)
                .then(|| Self { value, variation: one.clone() }),
            _ => Self::new(value, self.terms().iter().chain(other.terms()).copied()),
        }
    }

    pub fn subtract(&self, other: &Self) -> Option<Self> {
        self.add(&other.multiply(-1)?)
    }

    pub fn multiply(&self, by: i64) -> Option<Self> {
        match (self.varies(), by) {
            (false, _) => return self.value.checked_mul(by).map(Self::from),
            (true, 1) => return Some(self.clone()),
            _ => {}
        }
        let scale = |term: &Term| {
            let factor =
                term.factor.checked_mul(by).filter(|it| it.unsigned_abs() < LIMIT as u64)?;
            Some(Term { factor, ..*term })
        };
        let terms: Terms = self.terms().iter().map(scale).collect::<Option<_>>()?;
        Self::new(self.value.checked_mul(by)?, terms)
    }

    pub fn remainder(&self, modulus: i64) -> Option<Self> {
        let value = (modulus > 0).then(|| self.value.rem_euclid(modulus))?;
        let mut terms: Terms =
            self.terms().iter().copied().filter(|term| term.factor % modulus != 0).collect();
        // A digit whose whole range is the modulus wraps around with it. The other terms must not
        // carry into that digit.
        let stride = |term: &Term| term.factor.rem_euclid(modulus);
        let wraps = |term: &Term| stride(term).checked_mul(term.size.into()) == Some(modulus);
        let wrapping = terms.iter().position(wraps).map(|position| terms.remove(position));
        let width = wrapping.as_ref().map_or(modulus, stride);
        let stays = |end: i64| {
            let end = terms.iter().fold(value, |sum, term| sum + term.bounds()[end as usize]);
            end.div_euclid(width) == value / width
        };
        (value < LIMIT && stays(0) && stays(1)).then_some(())?;
        terms.extend(wrapping.map(|it| Term {
            phase: (value / width) as u32,
            factor: width,
            ..it
        }));
        Self::new(value, terms)
    }

    /// Divides, and rounds down.
    pub fn divide(&self, by: i64) -> Option<Self> {
        let multiple = self.subtract(&self.remainder(by)?)?;
        let divide =
            |it: &Term| (it.factor % by == 0).then(|| Term { factor: it.factor / by, ..*it });
        let terms: Terms = multiple.terms().iter().map(divide).collect::<Option<_>>()?;
        Self::new(multiple.value / by, terms)
    }

    /// Combines each bit with that of `mask`. Every digit that the mask reaches must be one bit.
    pub fn bitwise(&self, mask: i64, combine: fn(i64, i64) -> i64) -> Option<Self> {
        let reach = (0..LIMIT).contains(&mask).then(|| (mask as u64 + 1).next_power_of_two())?;
        let low = self.remainder(reach as i64)?;
        let mut seen = 0;
        let flipped = |term: &Term| {
            let bit = term.factor.abs();
            let is_bit = term.size == 2 && bit.count_ones() == 1 && seen & bit == 0;
            seen |= bit;
            (is_bit && low.value + term.factor == low.value ^ bit).then(|| {
                let factor = combine(low.value ^ bit, mask) - combine(low.value, mask);
                Term { factor, ..*term }
            })
        };
        let terms: Terms = low.terms().iter().map(flipped).collect::<Option<_>>()?;
        let high = self.subtract(&low)?.multiply(combine(1, 0))?;
        high.add(&Self::new(combine(low.value, mask), terms)?)
    }

    /// Returns the greater of the number and zero.
    pub fn at_least_zero(&self) -> Option<Self> {
        match (self.bounds().into_inner(), self.terms()) {
            ((0.., _), _) => Some(self.clone()),
            ((_, ..=0), _) => Some(0.into()),
            (_, [term @ Term { size: 2, factor, .. }]) => {
                let factor = (self.value + factor).max(0) - self.value.max(0);
                Self::new(self.value.max(0), [Term { factor, ..*term }])
            }
            _ => None,
        }
    }

    /// Says whether the order of two numbers is one that `holds`, if that is the same for all
    /// shifts.
    pub fn compare(&self, other: &Self, holds: fn(Ordering) -> bool) -> Option<bool> {
        let (least, most) = self.subtract(other)?.bounds().into_inner();
        let answers = [least, 0.clamp(least, most), most].map(|it| holds(it.cmp(&0)));
        (answers == [answers[0]; 3]).then_some(answers[0])
    }

    pub fn equals(&self, other: &Self, symmetry: &Symmetry) -> Option<bool> {
        // A shift is a permutation, so it keeps two different ranks apart.
        let rotate_alike = || Some(self.digits(symmetry)? == other.digits(symmetry)?);
        let if_alike = || rotate_alike()?.then_some(self.value == other.value);
        self.compare(other, Ordering::is_eq).or_else(if_alike)
    }
}

#[cfg(test)]
mod tests {
    use hocket_plan::Axis;
    use itertools::{Itertools, iproduct};

    use super::*;

    fn at(number: &Number, amounts: &[u32]) -> i64 {
        let added = |Term { axis, size, phase, factor }: &Term| {
            factor * (i64::from((phase + amounts[*axis]) % size) - i64::from(*phase))
        };
        number.value + number.terms().iter().map(added).sum::<i64>()
    }

    /// Applies every operation to a growing set of numbers, and evaluates each result at all
    /// shifts.
    #[test]
    fn every_result_is_right_under_every_shift() {
        type Case = (fn(&Number, i64) -> Option<Number>, fn(i64, i64) -> i64);
        let cases: [Case; 8] = [
            (|a, b| a.add(&b.into()), |a, b| a + b),
            (Number::multiply, |a, b| a * b),
            (Number::remainder, i64::rem_euclid),
            (Number::divide, i64::div_euclid),
            (|a, b| a.bitwise(b, |a, b| a ^ b), |a, b| a ^ b),
            (|a, b| a.bitwise(b, |a, b| a & b), |a, b| a & b),
            (|a, b| a.bitwise(b, |a, b| a | b), |a, b| a | b),
            (|a, b| a.add(&b.into())?.at_least_zero(), |a, b| (a + b).max(0)),
        ];
        for axes in [vec![(2, 1), (2, 2), (3, 4)], vec![(4, 1), (2, 4)], vec![(3, 4)]] {
            let shifts = axes.iter().map(|it| 0..it.0).multi_cartesian_product().collect_vec();
            let axes = axes.into_iter().map(|(size, ranks)| Axis::new(size, ranks));
            let symmetry = Symmetry::try_from(axes.collect_vec()).unwrap();
            let rank = |value| Number::rotating(value, &symmetry.rank_digits(), &symmetry);
            let mut numbers = vec![rank(0), rank(5), rank(6)];
            for _ in 0..2 {
                for (number, (exact, plain), b) in iproduct!(numbers.clone(), cases, -5..=12) {
                    let Some(result) = exact(&number, b) else { continue };
                    for shift in &shifts {
                        assert_eq!(at(&result, shift), plain(at(&number, shift), b), "{number:?}");
                        assert!(result.bounds().contains(&at(&result, shift)));
                    }
                    numbers.extend((!numbers.contains(&result)).then_some(result));
                }
            }
            assert!(numbers.len() > 500, "only {} numbers could be computed", numbers.len());
            for (a, b) in iproduct!(numbers.iter().step_by(11), numbers.iter().step_by(29)) {
                let (less, equal) = (a.compare(b, Ordering::is_lt), a.equals(b, &symmetry));
                let difference = a.subtract(b).unwrap();
                for (a, b, shift) in shifts.iter().map(|it| (at(a, it), at(b, it), it)) {
                    assert_eq!(at(&difference, shift), a - b);
                    assert!(less != Some(a >= b) && equal != Some(a != b));
                }
            }
        }
    }
}
