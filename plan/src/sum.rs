//! The symbolic value of a chunk, which says which input chunks were reduced into it and how often.
//! The verifier compares such values with the collective's definition.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};
use thiserror::Error;

use crate::Rank;

/// The same input chunk of each rank in a range of ranks.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Term {
    /// The chunk's index in the input buffer.
    pub chunk: u32,
    /// The ranks whose inputs are included.
    pub ranks: Range<u32>,
    /// The number of times that each rank's chunk is included.
    pub times: u64,
}

/// The error for a count that does not fit in a [`Term`]. Wrapping or saturating the count would
/// make two different sums compare equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
#[error("counts an input 2^64 times or more")]
pub struct CountOverflow;

/// A multiset of input chunks.
///
/// The terms are sorted and disjoint, and adjacent terms are merged where possible. Equal multisets
/// therefore compare equal, and a partial sum around a ring takes at most two terms.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<Term>", into = "Vec<Term>")]
pub struct Sum(SmallVec<[Term; 2]>);

impl Sum {
    /// Returns the sum that holds chunk `chunk` of every rank in `ranks` once.
    pub fn of(ranks: Range<u32>, chunk: u32) -> Self {
        Self(smallvec![Term { chunk, ranks, times: 1 }])
    }

    /// Returns the sum that holds only chunk `chunk` of `rank`.
    pub fn single(rank: Rank, chunk: u32) -> Self {
        Self::of(rank.0..rank.0 + 1, chunk)
    }

    /// The union of `sums`, adding their counts.
    pub fn total<'a>(sums: impl IntoIterator<Item = &'a Sum>) -> Result<Self, CountOverflow> {
        Self::tally(sums.into_iter().flat_map(|sum| &sum.0).map(|term| (term, 1)))
    }

    /// Returns the multiset difference, which is what `self` holds more often than `other` does.
    pub fn without(&self, other: &Sum) -> Self {
        let ours = self.0.iter().map(|term| (term, 1));
        Self::tally(ours.chain(other.0.iter().map(|term| (term, -1))))
            .expect("taking away makes no count greater")
    }

    /// Maps each term's chunk through `number`, which must keep the order of the chunks.
    pub fn renumbered(&self, number: impl Fn(u32) -> u32) -> Self {
        let renumber = |term: &Term| Term { chunk: number(term.chunk), ..term.clone() };
        Self(self.0.iter().map(renumber).collect())
    }

    /// The terms, in order of chunk and then rank.
    pub fn terms(&self) -> &[Term] {
        &self.0
    }

    /// Whether the sum holds chunk `chunk` of the input of `rank`.
    pub fn holds(&self, rank: Rank, chunk: u32) -> bool {
        self.0.iter().any(|term| term.chunk == chunk && term.ranks.contains(&rank.0))
    }

    /// Whether the sum holds no input at all.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds up terms, each of which has a sign of 1 or -1. It sweeps over the ends of the terms'
    /// ranges, and keeps the ranges in which the total count is positive.
    pub(crate) fn tally<'a>(
        terms: impl Iterator<Item = (&'a Term, i128)>,
    ) -> Result<Self, CountOverflow> {
        let mut edges: SmallVec<[(u32, u32, i128); 16]> = SmallVec::new();
        for (term, sign) in terms.filter(|(term, _)| !term.ranks.is_empty()) {
            let times = sign * i128::from(term.times);
            edges.push((term.chunk, term.ranks.start, times));
            edges.push((term.chunk, term.ranks.end, -times));
        }
        edges.sort_unstable();

        let mut runs: SmallVec<[Term; 2]> = SmallVec::new();
        let mut count = 0;
        for (&(chunk, start, change), &(_, end, _)) in edges.iter().zip(edges.iter().skip(1)) {
            count += change;
            if count <= 0 || start >= end {
                continue;
            }
            let times = u64::try_from(count).or(Err(CountOverflow))?;
            match runs.last_mut() {
                Some(last) if (last.chunk, last.ranks.end, last.times) == (chunk, start, times) => {
                    last.ranks.end = end;
                }
                _ => runs.push(Term { chunk, ranks: start..end, times }),
            }
        }
        Ok(Self(runs))
    }
}

impl TryFrom<Vec<Term>> for Sum {
    type Error = CountOverflow;

    fn try_from(terms: Vec<Term>) -> Result<Self, CountOverflow> {
        Self::tally(terms.iter().map(|term| (term, 1)))
    }
}

impl From<Sum> for Vec<Term> {
    fn from(sum: Sum) -> Self {
        sum.0.into_vec()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adjacent_ranks_merge_into_one_term() {
        let parts = [Sum::single(Rank(2), 0), Sum::of(0..2, 0), Sum::of(3..8, 0)];
        assert_eq!(Sum::total(&parts), Ok(Sum::of(0..8, 0)));
    }

    #[test]
    fn a_doubled_input_is_counted_and_shows_in_the_difference() {
        let doubled = Sum::total(&[Sum::of(0..3, 0), Sum::single(Rank(1), 0)]).unwrap();
        assert_eq!(doubled.without(&Sum::of(0..4, 0)), Sum::single(Rank(1), 0));
        assert_eq!(Sum::of(0..4, 0).without(&doubled), Sum::single(Rank(3), 0));
    }

    #[test]
    fn different_chunks_stay_apart() {
        let sum = Sum::total(&[Sum::single(Rank(0), 0), Sum::single(Rank(1), 1)]);
        assert_eq!(sum.unwrap().terms().len(), 2);
    }

    #[test]
    fn a_count_is_exact_or_refused() {
        let term = |times| format!("(chunk: 0, ranks: (start: 0, end: 2), times: {times})");
        let read = |a, b| ron::from_str::<Sum>(&format!("[{}, {}]", term(a), term(b)));
        let most = read(u64::MAX - 1, 1).unwrap();
        assert_eq!(most.terms()[0].times, u64::MAX);
        assert_eq!(most.without(&read(u64::MAX - 2, 1).unwrap()), Sum::of(0..2, 0));
        assert_eq!(Sum::total([&most, &Sum::single(Rank(1), 0)]), Err(CountOverflow));
        assert!(read(u64::MAX, 1).unwrap_err().to_string().contains("2^64 times"));
    }
}
