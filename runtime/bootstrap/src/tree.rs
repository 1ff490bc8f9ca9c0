//! The binary tree of a group's ranks, along which allgathers and notices travel. Rank 0 is the
//! root, and the children of rank `r` are `2r + 1` and `2r + 2`.

use hocket_plan::Rank;

pub fn parent(rank: Rank) -> Option<Rank> {
    rank.0.checked_sub(1).map(|before| Rank(before / 2))
}

pub fn children(rank: Rank, ranks: u32) -> impl Iterator<Item = Rank> {
    let first = rank.0.saturating_mul(2).saturating_add(1);
    (first..ranks).take(2).map(Rank)
}

pub fn neighbours(rank: Rank, ranks: u32) -> impl Iterator<Item = Rank> {
    parent(rank).into_iter().chain(children(rank, ranks))
}

/// The neighbour of `rank` that is on the way to `goal`, unless the two are the same.
pub fn towards(rank: Rank, goal: Rank) -> Option<Rank> {
    let mut ancestors = std::iter::successors(Some(goal), |&it| parent(it));
    ancestors.find(|&it| parent(it) == Some(rank)).or(parent(rank).filter(|_| rank != goal))
}
