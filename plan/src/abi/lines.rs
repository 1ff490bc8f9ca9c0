//! The sets of source lines that the entries of a table come from.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::{Origin, OriginId};

type Set = SmallVec<[OriginId; 4]>;

/// Identifies a set in a [`LineSets`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LineSetId(u32);

/// Gives each set of lines an id, because a table has many entries but only a few sets.
#[derive(Clone, Debug)]
pub struct LineSets {
    origins: Vec<Origin>,
    sets: Vec<Set>,
    ids: FxHashMap<Set, LineSetId>,
}

impl LineSets {
    pub fn new(origins: Vec<Origin>) -> Self {
        Self { origins, sets: Vec::new(), ids: FxHashMap::default() }
    }

    /// Returns the id of a set, unless the set is empty.
    pub fn add(&mut self, lines: impl IntoIterator<Item = OriginId>) -> Option<LineSetId> {
        let mut set: Set = lines.into_iter().collect();
        set.sort_unstable();
        set.dedup();
        set.first()?;
        Some(*self.ids.entry(set).or_insert_with_key(|set| {
            self.sets.push(set.clone());
            LineSetId(self.sets.len() as u32 - 1)
        }))
    }

    pub fn union(&mut self, sets: impl Iterator<Item = LineSetId>) -> Option<LineSetId> {
        let lines: Set = sets.flat_map(|id| &self.sets[id.0 as usize]).copied().collect();
        self.add(lines)
    }

    pub fn describe(&self, id: LineSetId) -> String {
        Origin::describe(&self.origins, self.sets[id.0 as usize].iter().copied())
    }
}
