//! Which tokens a place holds, in the schedule of a routed collective.
//!
//! A routed schedule is proved for full chunks, in which a token that is not routed to a rank
//! counts as zero there. At run time, each place holds only the tokens that can be both needed and
//! other than zero.

use itertools::chain;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::{Place, Rank, Step};

/// Consecutive ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "both ends are included")]
pub struct RankRange {
    pub first: Rank,
    pub last: Rank,
}

impl RankRange {
    /// The range with only this rank.
    pub fn of(rank: Rank) -> Self {
        Self { first: rank, last: rank }
    }

    /// The shortest range that includes both.
    pub fn with(self, other: Self) -> Self {
        Self { first: self.first.min(other.first), last: self.last.max(other.last) }
    }
}

/// The tokens that a place holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Presence {
    /// The rank whose tokens they are.
    pub home: Rank,
    /// If this is given, the place holds only the tokens that are routed to any of these ranks.
    pub routed_to: Option<RankRange>,
}

/// The presence of each place of one step. It has none unless the schedule is routed.
#[derive(Default)]
pub struct StepPresence(FxHashMap<Place, Presence>);

impl StepPresence {
    /// Takes a step's items off the start of a rank's [list](crate::Verified::presence).
    pub fn take(step: &Step, list: &mut &[Presence]) -> Self {
        let places = step.moves.iter().flat_map(|one| chain(&one.from, &one.to));
        Self(places.map_while(|&place| Some((place, *list.split_off_first()?))).collect())
    }

    /// The presence of one of the step's places.
    pub fn of(&self, place: Place) -> Option<Presence> {
        self.0.get(&place).copied()
    }
}
