//! The words in host memory through which kernels and the host tell each other of failures.

use std::sync::atomic::{AtomicU64, Ordering};

use hocket_plan::Rank;
use hocket_plan::abi::{Status, Waits};

use super::interface::Device;
use super::memory::Memory;
use crate::error::Result;

/// A communicator's [`Status`], which its kernels write while the host reads it.
#[derive(Clone)]
pub struct SharedStatus(Memory);

impl std::ops::Deref for SharedStatus {
    type Target = [AtomicU64; size_of::<Status>() / 8];

    fn deref(&self) -> &Self::Target {
        // SAFETY: `new` allocated zeroed host memory of at least this size.
        unsafe { &*(self.0.address as *const Self::Target) }
    }
}

/// Selects the atomic word of a [`SharedStatus`] that holds the named field.
macro_rules! status_word {
    ($status:expr, $field:ident) => {
        $status[std::mem::offset_of!(hocket_plan::abi::Status, $field) / 8]
    };
}
pub(crate) use status_word;

impl SharedStatus {
    /// The value of the status's `table` field for a failed call that ran on the copy engines. Such
    /// a call has no kernel, and so no table.
    pub const NO_TABLE: u64 = u64::MAX;

    pub fn new(device: &dyn Device, ranks: u32) -> Result<Self> {
        device.allocate_in_host(size_of::<Status>() as u64 + 8 * u64::from(ranks)).map(Self)
    }

    /// The address at which kernels access the status.
    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// The address of the word that [`Self::abort`] sets.
    pub fn abort_address(&self) -> u64 {
        self.address() + std::mem::offset_of!(Status, abort) as u64
    }

    /// Whether calls have been told to abort, because some rank has failed.
    pub fn is_aborted(&self) -> bool {
        status_word!(self, abort).load(Ordering::Relaxed) != 0
    }

    /// Tells calls to abort. A call notices this the next time that it has to wait for long.
    pub fn abort(&self) {
        status_word!(self, abort).store(1, Ordering::Relaxed);
    }

    fn departure(&self, rank: Rank) -> &AtomicU64 {
        // SAFETY: `new` made a word for each rank, and kernels only load them.
        unsafe { self.0.word(size_of::<Status>() as u64 + 8 * u64::from(rank.0)) }
    }

    /// Records that a rank has left the communicator, and that everything it sent has arrived.
    pub fn note_departure(&self, rank: Rank) {
        self.departure(rank).store(1, Ordering::Release);
        status_word!(self, has_departures).store(1, Ordering::Release);
    }

    pub fn has_left(&self, rank: Rank) -> bool {
        self.departure(rank).load(Ordering::Acquire) != 0
    }

    /// A copy of the status, if a call has reported a failure in it.
    pub fn failure(&self) -> Option<Status> {
        let words = [&status_word!(self, failure), &status_word!(self, poison)];
        let has_failed = words.iter().any(|word| word.load(Ordering::Acquire) != 0);
        has_failed.then(|| self.copy())
    }

    /// Clears the words in which waits note themselves.
    pub fn forget_waits(&self) {
        let words = &self[std::mem::offset_of!(Status, waits) / 8..][..size_of::<Waits>() / 8];
        words.iter().for_each(|word| word.store(0, Ordering::Relaxed));
    }

    pub fn copy(&self) -> Status {
        bytemuck::cast_slice(&self.each_ref().map(|word| word.load(Ordering::Relaxed)))[0]
    }
}
