//! Divisions of the ranks into sets, such as nodes or domains.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use itertools::{Either, Itertools};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::{MAX_RANKS, Rank};

/// A division of the ranks into sets, such as nodes. By default, all ranks are in one set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<u32>", into = "Vec<u32>")]
pub struct Partition(Arc<Sets>);

#[derive(Default, PartialEq, Eq)]
struct Sets {
    /// The number of each rank's set, with the sets numbered in order of appearance. The list is
    /// empty if there is only one set.
    of_rank: Vec<u32>,
    /// The ranks of each set, in ascending order. This list is empty too if there is only one set.
    members: Vec<Vec<Rank>>,
}

impl Hash for Sets {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.of_rank.hash(state);
    }
}

impl std::fmt::Debug for Sets {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.of_rank.fmt(f)
    }
}

impl From<Vec<u32>> for Partition {
    fn from(sets: Vec<u32>) -> Self {
        Self::by(sets)
    }
}

impl From<Partition> for Vec<u32> {
    fn from(partition: Partition) -> Self {
        partition.0.of_rank.clone()
    }
}

impl Partition {
    /// Takes a key for each rank, and puts the ranks with equal keys into one set.
    pub fn by<K: Eq + Hash>(keys: impl IntoIterator<Item = K>) -> Self {
        let mut numbers = FxHashMap::default();
        let number = |key| {
            let next = numbers.len() as u32;
            *numbers.entry(key).or_insert(next)
        };
        let of_rank: Vec<u32> = keys.into_iter().map(number).collect();
        if numbers.len() < 2 {
            return Self::default();
        }
        let mut members = vec![Vec::new(); numbers.len()];
        of_rank.iter().zip(0..).for_each(|(&set, rank)| members[set as usize].push(Rank(rank)));
        Self(Arc::new(Sets { of_rank, members }))
    }

    /// Divides `ranks` ranks into `nodes` sets of consecutive ranks, whose sizes differ by at most
    /// one.
    pub fn even(ranks: u32, nodes: u32) -> Result<Self, String> {
        Self::default().check(ranks)?;
        if !(1..=ranks).contains(&nodes) {
            return Err(format!("{ranks} ranks make 1 to {ranks} nodes, not {nodes}"));
        }
        let (ranks, nodes) = (u64::from(ranks), u64::from(nodes));
        Ok(Self::by((0..ranks).map(|rank| rank * nodes / ranks)))
    }

    /// Fails if `ranks` is not a valid number of ranks, or if the partition is for a different
    /// number.
    pub fn check(&self, ranks: u32) -> Result<(), String> {
        match self.0.of_rank.len() {
            _ if !(1..=MAX_RANKS).contains(&ranks) => {
                Err(format!("a collective has 1 to {MAX_RANKS} ranks, not {ranks}"))
            }
            listed if listed == 0 || listed == ranks as usize => Ok(()),
            listed => Err(format!("there are {ranks} ranks, but {listed} are divided into sets")),
        }
    }

    /// Restricts the partition to `members`, which are renumbered from 0 in the order given.
    pub fn subset(&self, members: &[Rank]) -> Self {
        Self::by(members.iter().map(|&rank| self.set_of(rank)))
    }

    /// The number of sets.
    pub fn count(&self) -> u32 {
        self.0.members.len().max(1) as u32
    }

    /// Returns the size of the largest set. `ranks` is the total number of ranks.
    pub fn largest(&self, ranks: u32) -> u32 {
        self.0.members.iter().map(|set| set.len() as u32).max().unwrap_or(ranks.max(1))
    }

    /// Whether there is only one set.
    pub fn is_whole(&self) -> bool {
        self.0.members.is_empty()
    }

    /// The number of the set that holds `rank`.
    pub fn set_of(&self, rank: Rank) -> u32 {
        self.0.of_rank.get(rank.index()).copied().unwrap_or(0)
    }

    /// Whether two ranks are in different sets.
    pub fn separates(&self, a: Rank, b: Rank) -> bool {
        self.set_of(a) != self.set_of(b)
    }

    /// Returns the ranks in the same set as `rank`, including `rank` itself. `ranks` is the total
    /// number of ranks.
    pub fn beside(&self, rank: Rank, ranks: u32) -> impl Iterator<Item = Rank> + Clone {
        match self.0.members.get(self.set_of(rank) as usize) {
            Some(members) => Either::Left(members.iter().copied()),
            None => Either::Right((0..ranks).map(Rank)),
        }
    }

    /// Whether `members`, in any order, are exactly the set that contains `rank`.
    pub fn is_set(&self, rank: Rank, ranks: u32, members: impl Iterator<Item = Rank>) -> bool {
        members.sorted().eq(self.beside(rank, ranks))
    }
}
