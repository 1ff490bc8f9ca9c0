//! The host memory through which ranks ask each other for stores.
//!
//! ```text
//! for each peer: | arrived | taken | landed | incoming stores | outgoing stores |
//! ```
//!
//! Only signals add to the counts. `arrived` counts the peer's stores, `landed` those of them that
//! have reached this rank's GPU, and `taken` those of this rank's stores that the peer has made.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use hocket_plan::Rank;

use crate::pages::Words;
use crate::{RegionId, Result};

/// The most stores that are on their way to one peer.
pub const SLOTS: u64 = 16;
pub const SLOT_BYTES: u64 = 24;
const BYTES_FOR_PEER: u64 = 24 + 2 * SLOTS * SLOT_BYTES;

/// A store, whose word is the last field of its slot.
pub struct Store {
    pub region: RegionId,
    pub offset: u64,
    pub word: u64,
}

/// The offsets of the parts that belong to one peer.
#[derive(Clone, Copy)]
pub struct Mailbox(u64);

impl Mailbox {
    pub fn of(peer: Rank) -> Self {
        Self(u64::from(peer.0) * BYTES_FOR_PEER)
    }

    pub fn arrived(self) -> u64 {
        self.0
    }

    pub fn taken(self) -> u64 {
        self.0 + 8
    }

    pub fn landed(self) -> u64 {
        self.0 + 16
    }

    pub fn incoming(self, number: u64) -> u64 {
        self.0 + 24 + number % SLOTS * SLOT_BYTES
    }

    pub fn outgoing(self, number: u64) -> u64 {
        self.incoming(number) + SLOTS * SLOT_BYTES
    }
}

pub struct Mailboxes(Words);

impl Mailboxes {
    pub fn new(ranks: usize) -> Result<Self> {
        Words::new(ranks * BYTES_FOR_PEER as usize / 8).map(Self)
    }

    /// The address and the length of the memory.
    pub fn range(&self) -> (u64, u64) {
        (self.0.as_ptr() as u64, size_of_val(&self.0[..]) as u64)
    }

    pub fn load(&self, offset: u64) -> u64 {
        self.0[offset as usize / 8].load(Acquire)
    }

    pub fn read(&self, slot: u64) -> Store {
        let [region, offset, word] = [0, 8, 16].map(|at| self.load(slot + at));
        Store { region: RegionId(region as u32), offset, word }
    }

    pub fn write(&self, slot: u64, Store { region, offset, word }: Store) {
        let words = self.0[slot as usize / 8..].iter().zip([region.0.into(), offset, word]);
        words.for_each(|(to, word)| to.store(word, Relaxed));
    }
}
