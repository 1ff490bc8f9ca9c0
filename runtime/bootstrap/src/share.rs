//! Divides the ranks of a group among several rendezvous.
//!
//! Each rendezvous is the *home* of a run of consecutive ranks. A rank goes to its own home, where
//! it meets its children in the tree, and to its parent's home, where it meets its parent.

use std::ops::Range;

use hocket_plan::Rank;
use serde::{Deserialize, Serialize};

use crate::tree::parent;

/// The position of one rendezvous among those of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub index: u32,
    pub count: u32,
}

impl Share {
    /// The share of a rendezvous that serves a group alone.
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// The one or two rendezvous that `rank` goes to, out of `count`.
    pub fn visited_by(rank: Rank, ranks: u32, count: u32) -> Vec<Self> {
        let home = |rank: Rank| (u64::from(rank.0) * u64::from(count) / u64::from(ranks)) as u32;
        let mut shares = vec![home(rank), home(parent(rank).unwrap_or(rank))];
        shares.dedup();
        shares.into_iter().map(|index| Self { index, count }).collect()
    }

    /// The ranks that go to this rendezvous, as two runs in ascending order.
    pub fn visitors(self, ranks: u32) -> [Range<u32>; 2] {
        let (all, count) = (u64::from(ranks), u64::from(self.count.max(1)));
        let [start, end] = [0, 1].map(|it| ((u64::from(self.index) + it) * all).div_ceil(count));
        let runs = [start..end, (2 * start + 1).max(end)..2 * end + 1];
        runs.map(|run| run.start.min(all) as u32..run.end.min(all) as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rendezvous_expects_the_ranks_that_go_to_it() {
        for ranks in 1..40 {
            for count in 1..=ranks {
                for share in (0..count).map(|index| Share { index, count }) {
                    let goes =
                        |&it: &u32| Share::visited_by(Rank(it), ranks, count).contains(&share);
                    let expected: Vec<_> = share.visitors(ranks).into_iter().flatten().collect();
                    assert_eq!(expected, (0..ranks).filter(goes).collect::<Vec<_>>());
                    assert!((1..=3 * ranks.div_ceil(count) as usize).contains(&expected.len()));
                }
            }
        }
    }
}
