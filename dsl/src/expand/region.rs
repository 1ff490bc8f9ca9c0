//! Regions. A *region* is a selection of ranks and chunks of one buffer, written as
//! `buffer[ranks][chunks]`.

use hocket_plan::{BufferId, Cell, Element, Rank};

use super::value::{List, Region};

impl Region {
    /// A whole buffer, to which no index has been applied.
    pub fn whole(name: &str, buffer: BufferId, ranks: List, chunks: u32, unit: u32) -> Self {
        let chunks = List::range(0, chunks.into());
        Self {
            name: name.into(),
            buffer,
            ranks,
            chunks,
            unit,
            has_ranks: false,
            is_input: false,
            element: Element::OfCall,
        }
    }

    /// The same memory as a called algorithm sees it, under the name `input` or `output`.
    pub fn rename(&self, name: &str, unit: u32) -> Self {
        Self {
            name: name.into(),
            unit,
            has_ranks: false,
            is_input: name == "input",
            ..self.clone()
        }
    }

    pub fn rank_count(&self) -> u32 {
        self.ranks.len() as u32
    }

    pub fn chunk_count(&self) -> u32 {
        self.chunks.len() as u32
    }

    /// The number of valid values for the next index.
    pub fn extent(&self) -> u32 {
        if self.has_ranks { self.chunk_count() / self.unit } else { self.rank_count() }
    }

    /// Narrows the region to one of its ranks.
    pub fn only(&self, member: u32) -> Self {
        let start = self.ranks.number_at(member.into());
        Self { ranks: List::Range { start, len: 1 }, ..self.clone() }
    }

    pub fn cell(&self, member: u32, chunk: u32) -> Cell {
        let rank = Rank(self.ranks.index_at(member));
        Cell { buffer: self.buffer, rank, chunk: self.chunks.index_at(chunk) }
    }

    /// The cells of one chunk on all the region's ranks.
    pub fn column(&self, chunk: u32) -> impl Iterator<Item = Cell> {
        (0..self.rank_count()).map(move |member| self.cell(member, chunk))
    }

    /// Names one of the region's cells as the author would.
    pub fn name_of(&self, cell: Cell) -> String {
        format!("{}[{}][{}]", self.name, cell.rank, cell.chunk / self.unit)
    }
}
