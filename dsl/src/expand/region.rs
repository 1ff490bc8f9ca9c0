//! Chunks of a buffer on some of its ranks, as named by `buffer[ranks][chunks]`.

use std::rc::Rc;

use hocket_plan::{BufferId, Cell, Trace};

/// Positions in a sequence.
#[derive(Clone, Debug)]
pub enum Picks {
    Run { start: u32, len: u32 },
    Listed(Rc<[u32]>),
}

impl Picks {
    pub fn first(len: u32) -> Self {
        Self::Run { start: 0, len }
    }

    pub fn len(&self) -> u32 {
        match self {
            Self::Run { len, .. } => *len,
            Self::Listed(picks) => picks.len() as u32,
        }
    }

    pub fn at(&self, index: u32) -> u32 {
        match self {
            Self::Run { start, .. } => start + index,
            Self::Listed(picks) => picks[index as usize],
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> + Clone {
        (0..self.len()).map(|index| self.at(index))
    }

    /// The groups of `unit` consecutive positions that `groups` numbers.
    pub fn select(&self, groups: &Picks, unit: u32) -> Self {
        match (self, groups) {
            (Self::Run { start, .. }, Self::Run { start: first, len }) => {
                Self::Run { start: start + first * unit, len: len * unit }
            }
            _ => {
                let positions = groups.iter().flat_map(|group| group * unit..(group + 1) * unit);
                Self::Listed(positions.map(|index| self.at(index)).collect())
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Region {
    /// What the author calls the buffer.
    pub name: Rc<str>,
    pub buffer: BufferId,
    /// The ranks, as positions among the buffer's holders.
    pub members: Picks,
    /// The trace's chunks, `unit` of which make one of the author's.
    pub chunks: Picks,
    pub unit: u32,
    /// Whether the next index picks chunks.
    pub has_ranks: bool,
    pub is_input: bool,
}

impl Region {
    /// A whole buffer, before any index.
    pub fn whole(name: &str, buffer: BufferId, members: u32, chunks: u32, unit: u32) -> Self {
        let (members, chunks) = (Picks::first(members), Picks::first(chunks));
        Self { name: name.into(), buffer, members, chunks, unit, has_ranks: false, is_input: false }
    }

    /// The same memory, as the `input` or the `output` of an algorithm.
    pub fn rename(&self, name: &str, unit: u32) -> Self {
        Self {
            name: name.into(),
            unit,
            has_ranks: false,
            is_input: name == "input",
            ..self.clone()
        }
    }

    /// How many things the next index chooses from.
    pub fn extent(&self) -> u32 {
        if self.has_ranks { self.chunks.len() / self.unit } else { self.members.len() }
    }

    pub fn index(&self, picks: &Picks) -> Self {
        match self.has_ranks {
            true => Self { chunks: self.chunks.select(picks, self.unit), ..self.clone() },
            false => {
                Self { members: self.members.select(picks, 1), has_ranks: true, ..self.clone() }
            }
        }
    }

    /// The same chunks on one of the region's ranks.
    pub fn only(&self, member: u32) -> Self {
        Self { members: Picks::Run { start: self.members.at(member), len: 1 }, ..self.clone() }
    }

    pub fn cell(&self, trace: &Trace, member: u32, chunk: u32) -> Cell {
        trace.cell(self.buffer, self.members.at(member), self.chunks.at(chunk))
    }

    /// One chunk on each of the region's ranks.
    pub fn column(&self, trace: &Trace, chunk: u32) -> impl Iterator<Item = Cell> {
        (0..self.members.len()).map(move |member| self.cell(trace, member, chunk))
    }
}
