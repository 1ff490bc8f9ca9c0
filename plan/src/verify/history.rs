//! Records each cell's last write and the reads since that write, for the proof that there is no
//! race.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::events::Event;
use super::happens_before::{EventInTile, Moment};
use crate::{Image, Shift};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Access {
    pub event: Image<Event>,
    /// The move's position in its step.
    pub one: u32,
    pub tile: u32,
    pub writes: bool,
}

impl Access {
    pub fn moment(self) -> Moment {
        let Image { of: event, shift } = self.event;
        Image { of: EventInTile { tile: self.tile, event }, shift }
    }

    pub fn is_same_move(self, other: Access) -> bool {
        (self.moment(), self.one) == (other.moment(), other.one)
    }
}

/// An [`Access`] packed into three words. All of them are zero if there is no access.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Packed {
    event_from_one: u32,
    shift: Shift,
    move_and_tile: u32,
}

/// The bits for a tile's number. The last tile that is checked is the scratch's depth, which is at
/// most 4.
const TILE_BITS: u32 = 3;

impl Packed {
    fn new(Access { event, one, tile, .. }: Access) -> Self {
        let shifted = one.checked_mul(1 << TILE_BITS).expect("no memory holds so many moves");
        Self { event_from_one: event.of.0 + 1, shift: event.shift, move_and_tile: shifted | tile }
    }

    fn unpack(self, writes: bool) -> Option<Access> {
        let event = Image { of: Event(self.event_from_one.checked_sub(1)?), shift: self.shift };
        let (one, tile) = (self.move_and_tile >> TILE_BITS, self.move_and_tile % (1 << TILE_BITS));
        Some(Access { event, one, tile, writes })
    }
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Read {
    access: Packed,
    /// The position of the cell's previous read in [`History::earlier`], counted from 1, or zero if
    /// there is none.
    before: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Cell {
    write: Packed,
    last_read: Read,
}

pub(super) struct History {
    /// The cells are allocated as zeroed memory, so those that a schedule does not use cost
    /// nothing.
    cells: Vec<Cell>,
    first_cell: usize,
    earlier: Vec<Read>,
}

impl History {
    pub fn new(cells: Range<usize>) -> Self {
        Self {
            cells: bytemuck::zeroed_vec(cells.len()),
            first_cell: cells.start,
            earlier: Vec::new(),
        }
    }

    pub fn write(&self, cell: usize) -> Option<Access> {
        self.cells[cell - self.first_cell].write.unpack(true)
    }

    pub fn reads(&self, cell: usize) -> impl Iterator<Item = Access> {
        let before = |read: &Read| read.before.checked_sub(1).map(|at| self.earlier[at as usize]);
        std::iter::successors(Some(self.cells[cell - self.first_cell].last_read), before)
            .map_while(|read| read.access.unpack(false))
    }

    pub fn record(&mut self, cell: usize, access: Access) {
        let Cell { write, last_read } = &mut self.cells[cell - self.first_cell];
        if access.writes {
            (*write, *last_read) = (Packed::new(access), Read::default());
            return;
        }
        if last_read.access.event_from_one != 0 {
            self.earlier.push(*last_read);
            last_read.before =
                u32::try_from(self.earlier.len()).expect("no memory holds so many reads");
        }
        last_read.access = Packed::new(access);
    }
}
