//! The ring through which the host posts its own requests to a proxy.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use hocket_plan::Rank;
use hocket_plan::abi::{Descriptor, Request, Ring};

use crate::device::Memory;

/// The most bytes that a network accepts in one transfer.
const LONGEST_PUT: u64 = 1 << 30;

pub struct HostRing<'a> {
    /// The memory of all rings, and this ring's offset in it.
    pub(super) rings: &'a Memory,
    pub(super) start: u64,
    /// The number of descriptors that have been posted.
    pub(super) posted: &'a AtomicU32,
}

impl HostRing<'_> {
    fn word(&self, offset: u64) -> &AtomicU64 {
        // SAFETY: the rings are in host memory, and their words are only accessed atomically.
        unsafe { self.rings.word(self.start + offset) }
    }

    /// Writes a descriptor. There is no check for a free slot, because only one caller posts at a
    /// time, and that caller waits for the ring to empty.
    fn post(
        &self,
        request: Request,
        local: u64,
        peer: Rank,
        (region, offset): (u32, u64),
        bytes: u64,
    ) {
        let number = self.posted.fetch_add(1, Relaxed);
        let start =
            Ring::DESCRIPTORS + u64::from(number % Ring::SLOTS) * size_of::<Descriptor>() as u64;
        let descriptor = Descriptor {
            local,
            remote: u64::from(peer.0) << Descriptor::PEER_SHIFT | offset,
            extent: u64::from(region) << 32 | bytes,
            stamp: u64::from(number.wrapping_add(1)) << 32 | request as u64,
        };
        for (word, offset) in
            bytemuck::cast::<_, [u64; 4]>(descriptor).into_iter().zip((start..).step_by(8))
        {
            self.word(offset).store(word, Release);
        }
    }

    pub fn put(&self, peer: Rank, from: u64, (region, offset): (u32, u64), bytes: u64) {
        for done in (0..bytes).step_by(LONGEST_PUT as usize) {
            let length = (bytes - done).min(LONGEST_PUT);
            self.post(Request::Put, from + done, peer, (region, offset + done), length);
        }
    }

    pub fn signal(&self, peer: Rank, to: (u32, u64), word: u64) {
        self.post(Request::Signal, word, peer, to, 0);
    }

    /// Whether every request that has been posted has completed.
    pub fn is_flushed(&self) -> bool {
        self.word(0).load(Acquire) as u32 == self.posted.load(Relaxed)
    }
}
