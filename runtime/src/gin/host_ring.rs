//! A ring through which the host posts its own requests to a proxy.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use hocket_plan::Rank;
use hocket_plan::abi::{Descriptor, Request, Ring};

use crate::device::Memory;

/// The most bytes that a network accepts in one transfer.
pub const LONGEST_TRANSFER: u64 = 1 << 30;

/// A copy from the address `from` to a peer. `to` is a region's number and an offset in it.
#[derive(Clone, Copy)]
pub struct Put {
    pub peer: Rank,
    pub from: u64,
    pub to: (u32, u64),
    pub bytes: u64,
}

impl Put {
    /// The first three words of each descriptor that the put takes.
    pub fn descriptors(&self) -> impl Iterator<Item = [u64; 3]> + use<> {
        let Self { peer, from, to: (region, offset), bytes } = *self;
        (0..bytes).step_by(LONGEST_TRANSFER as usize).map(move |done| {
            let extent = u64::from(region) << 32 | (bytes - done).min(LONGEST_TRANSFER);
            [from + done, Descriptor::remote(peer, offset + done), extent]
        })
    }
}

/// One thread at a time posts to the ring, and that thread sees to it that the ring has room.
pub struct HostRing {
    memory: Memory,
    /// The number of descriptors that have been posted.
    posted: AtomicU32,
}

impl HostRing {
    /// `memory` is a new ring in host memory.
    pub(super) fn new(memory: Memory) -> Self {
        Self { memory, posted: 0.into() }
    }

    fn word(&self, offset: u64) -> &AtomicU64 {
        // SAFETY: the ring is in host memory, and its words are only accessed atomically.
        unsafe { self.memory.word(offset) }
    }

    fn post(&self, request: Request, [local, remote, extent]: [u64; 3]) {
        let number = self.posted.fetch_add(1, Relaxed);
        let start =
            Ring::DESCRIPTORS + u64::from(number % Ring::SLOTS) * size_of::<Descriptor>() as u64;
        let stamp = u64::from(number.wrapping_add(1)) << 32 | request as u64;
        let words = bytemuck::cast::<_, [u64; 4]>(Descriptor { local, remote, extent, stamp });
        for (word, offset) in words.into_iter().zip((start..).step_by(8)) {
            self.word(offset).store(word, Release);
        }
    }

    pub fn put(&self, put: &Put) {
        put.descriptors().for_each(|words| self.post(Request::Put, words));
    }

    /// Makes the copy that `put` describes, but in the other direction.
    pub fn get(&self, put: &Put) {
        put.descriptors().for_each(|words| self.post(Request::Get, words));
    }

    pub fn signal(&self, peer: Rank, (region, offset): (u32, u64), word: u64) {
        let words = [word, Descriptor::remote(peer, offset), u64::from(region) << 32];
        self.post(Request::Signal, words);
    }

    /// The number of descriptors that have been posted, which wraps.
    pub fn posted(&self) -> u32 {
        self.posted.load(Relaxed)
    }

    /// The number of descriptors that have been posted and have not completed.
    pub fn open(&self) -> u32 {
        self.posted().wrapping_sub(self.word(0).load(Acquire) as u32)
    }

    /// Whether every request that has been posted has completed.
    pub fn is_flushed(&self) -> bool {
        self.open() == 0
    }
}
