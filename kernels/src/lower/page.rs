//! The *page* is the memory in which a block's threads share the addresses that they work on.
//!
//! It holds a run of the table's entries after they have been *resolved*, that is, turned into
//! addresses and values for the current tile. On a GPU the page is in shared memory.

use hocket_plan::abi::{EntryKind, flags};

use super::block::ThreadBlock;
use super::table::ENTRY_BYTES;
use crate::ir::{Val, Var};

/// An entry of the page.
#[derive(Clone, Copy)]
pub struct Resolved<'a> {
    pub address: Val<'a>,
    /// For a counter, this is the value to wait for or to store, or zero if there is nothing to do.
    /// For a place, the low half is the length of this block's slice, and the high half is the tag.
    /// A routed program has a [mask](super::routing) instead of a length, except in its posts.
    pub value: Val<'a>,
}

impl<'a> Resolved<'a> {
    pub fn length(self) -> Val<'a> {
        self.value.narrow()
    }

    pub fn tag(self) -> Val<'a> {
        (self.value >> 32).narrow()
    }

    pub fn is(self, kind: EntryKind) -> Val<'a> {
        (self.tag() & u64::from(flags::KIND)).is(kind as u64)
    }

    /// Whether this is a place in the caller's input or output.
    pub fn is_callers(self) -> Val<'a> {
        (self.tag() & u64::from(flags::KIND)).below(EntryKind::Scratch as u64)
    }

    /// Returns `other` if `condition` holds, and this entry otherwise.
    pub fn or_if(self, condition: Val<'a>, other: Self) -> Self {
        Self {
            address: condition.select(other.address, self.address),
            value: condition.select(other.value, self.value),
        }
    }
}

/// The moves of one stage. Their places are consecutive entries of the page, and each move has its
/// sources before its destinations.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    /// The index in the page of the first move's first source.
    pub first: Val<'a>,
    /// The number of moves.
    pub moves: Val<'a>,
    /// The number of sources of each move.
    pub sources: Val<'a>,
    /// The number of destinations of each move.
    pub destinations: Val<'a>,
    pub tile: Val<'a>,
    /// The index in the table of the page's first entry, which a failed wait needs for its report.
    pub page_start: Val<'a>,
}

impl<'a> Batch<'a> {
    /// The index in the table of the first source of the move at `index`.
    pub fn entry_of(self, index: Val<'a>) -> Val<'a> {
        self.page_start + self.first + index * (self.sources + self.destinations)
    }
}

/// Reads and writes the entries of a block's page.
#[derive(Clone, Copy)]
pub struct Page<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
}

impl<'k, 'a> Page<'k, 'a> {
    pub fn of(block: ThreadBlock<'k, 'a>) -> Self {
        Self { block }
    }

    fn slot(self, index: Val<'a>) -> Var<'a> {
        let ir = self.block.ir;
        ir.at(self.block.backend.page(), index * ENTRY_BYTES, ir.context.i64_type().vec_type(2))
    }

    pub fn set(self, index: Val<'a>, Resolved { address, value }: Resolved<'a>) {
        self.slot(index).set(Val::join(&[address, value]));
    }

    pub fn get(self, index: Val<'a>) -> Resolved<'a> {
        let pair = self.slot(index).get();
        Resolved { address: pair.lane(0), value: pair.lane(1) }
    }

    /// Reads an entry's address with a volatile load. LLVM cannot reuse an earlier read, so no
    /// register has to hold the address in the meantime.
    pub fn reload_address(self, index: Val<'a>) -> Val<'a> {
        let ir = self.block.ir;
        ir.at(self.block.backend.page(), index * ENTRY_BYTES, ir.context.i64_type()).get_volatile()
    }

    /// Reads the four words of a stage's header, which are the same as in the table.
    pub fn header(self, index: Val<'a>) -> Val<'a> {
        self.slot(index).get().reinterpret(self.block.ir.words(4).ty())
    }
}
