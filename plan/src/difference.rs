//! Says in words how a chunk's value differs from the value that it should have.

use itertools::Itertools;

use crate::{Sum, Term};

impl Sum {
    /// Describes a wrong sum, as in "lacks rank 3's input and holds rank 1's twice".
    pub fn difference_from(&self, required: &Sum) -> String {
        if required.is_empty() {
            return "must stay untouched".into();
        }
        let one_chunk =
            self.terms().iter().chain(required.terms()).map(|term| term.chunk).all_equal();
        let mut first = true;
        let mut name = |term: &Term| {
            let owner = match term.ranks.len() {
                1 => format!("rank {}'s", term.ranks.start),
                _ => format!("ranks {} to {}'s", term.ranks.start, term.ranks.end - 1),
            };
            match (one_chunk, std::mem::take(&mut first)) {
                (false, _) => format!("{owner} input chunk {}", term.chunk),
                (true, true) => format!("{owner} input"),
                (true, false) => owner,
            }
        };
        let times_held = |term: &Term| {
            let same =
                |its: &&Term| its.chunk == term.chunk && its.ranks.contains(&term.ranks.start);
            match [self, required]
                .map(|sum| sum.terms().iter().find(same).map_or(0, |its| its.times))
            {
                [0, _] | [1, 0] => String::new(),
                [2, 0 | 1] => " twice".into(),
                [times, 0 | 1] => format!(" {times} times"),
                [times, due] if times < due => format!(" {} of {due} times", due - times),
                [times, due] => format!(" {times} times in place of {due}"),
            }
        };

        let mut clauses = Vec::new();
        for (verb, terms) in [("lacks", required.without(self)), ("holds", self.without(required))]
        {
            let terms = terms.terms();
            let mut shown =
                terms.iter().take(3).map(|term| name(term) + &times_held(term)).collect_vec();
            shown.extend((terms.len() > 3).then(|| "more".into()));
            match &shown[..] {
                [] => {}
                [only] => clauses.push(format!("{verb} {only}")),
                [most @ .., last] => clauses.push(format!("{verb} {} and {last}", most.join(", "))),
            }
        }
        clauses.join(" and ")
    }
}
