//! Calls whose parts have different lengths.
//!
//! In an *uneven* call of an alltoall, an allgather or a reduce-scatter, each part has a *count*
//! that is read on the device. Parts that the collective copies or reduces into each other share a
//! count. The counts of a call are numbered, and all ranks have all of them.

use crate::{Area, Collective, Kind, Rank};

/// Whether the parts of a call all have the same length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Lengths {
    /// They do, and the host knows that length.
    #[default]
    Even,
    /// Each part has a count.
    Uneven,
}

/// The numbers of the counts of one rank's input or output. Part `p` has `first + p * step`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the type's comment has the formula")]
pub struct CountNumbers {
    pub first: u64,
    pub step: u64,
}

impl CountNumbers {
    /// The number of a part's count.
    pub fn of(self, part: u32) -> u64 {
        self.first + u64::from(part) * self.step
    }
}

impl Collective {
    /// Numbers the counts of a rank's input or output. Returns `None` if the collective cannot be
    /// called with uneven parts.
    pub fn count_numbers(&self, area: Area, rank: Rank) -> Option<CountNumbers> {
        let (rank, ranks) = (u64::from(rank.0), u64::from(self.ranks));
        let (first, step) = match (self.kind()?, area) {
            (Kind::AllToAll, Area::Input) => (rank * ranks, 1),
            (Kind::AllToAll, _) => (rank, ranks),
            (Kind::AllGather, Area::Input) | (Kind::ReduceScatter, Area::Output) => (rank, 0),
            (Kind::AllGather | Kind::ReduceScatter, _) => (0, 1),
            _ => return None,
        };
        Some(CountNumbers { first, step })
    }
}
