//! The queues to which a GPU posts by itself. The host only watches them.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicU8, AtomicU32};

use hocket_plan::abi::{NicQueue, Posting};

/// The offsets in a completion of the vendor's code for an error, of the kind of error, and of the
/// byte that holds the outcome and the owner.
pub const VENDOR_CODE: u64 = 54;
pub const SYNDROME: u64 = 55;
pub const OUTCOME: u64 = 63;
/// The outcomes that are no error: success, and that of a slot which has never been written.
const SUCCESS: u8 = 0;
const INVALID: u8 = 15;

/// The queue of one connection, at addresses of the host.
#[derive(Clone)]
pub struct GpuQueue {
    nic: String,
    layout: NicQueue,
    owner: Arc<dyn Any + Send + Sync>,
}

impl GpuQueue {
    /// # Safety
    /// The addresses stay valid as long as `owner` lives.
    pub(crate) unsafe fn mlx5(
        nic: &str,
        layout: NicQueue,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self { nic: nic.into(), layout, owner }
    }

    /// The format in which kernels have to post.
    pub fn posting(&self) -> Posting {
        Posting::Mlx5
    }

    /// Keeps the queue's memory alive.
    pub fn owner(&self) -> Arc<dyn Any + Send + Sync> {
        self.owner.clone()
    }

    /// Returns the layout at the GPU's addresses. `map` is given a range of whole pages and whether
    /// they are the NIC's registers, and returns the GPU's address for the first. Two ranges of one
    /// endpoint are either equal or disjoint.
    pub fn mapped<E>(
        &self,
        mut map: impl FnMut(Range<u64>, bool) -> Result<u64, E>,
    ) -> Result<NicQueue, E> {
        let (own, page) = (self.layout, rustix::param::page_size() as u64);
        let mut map = |address: u64, bytes: u64, is_register| {
            let pages = address / page * page..(address + bytes).next_multiple_of(page);
            Ok(map(pages, is_register)? + address % page)
        };
        Ok(NicQueue {
            entries: map(own.entries, own.entry_slots * NicQueue::SLOT_BYTES, false)?,
            completions: map(own.completions, own.completion_slots * NicQueue::SLOT_BYTES, false)?,
            posted_record: map(own.posted_record, 8, false)?,
            completed_record: map(own.completed_record, 8, false)?,
            doorbell: map(own.doorbell, 8, true)?,
            ..own
        })
    }

    fn record(&self, address: u64) -> u32 {
        // SAFETY: the address is one of this queue's, and the GPU writes the word in one piece.
        u32::from_be(unsafe { AtomicU32::from_ptr(address as _) }.load(Acquire))
    }

    /// The number of completions that have been taken, which is where a kernel's counts start.
    pub fn taken(&self) -> u32 {
        self.record(self.layout.completed_record)
    }

    fn completion_byte(&self, number: u32, offset: u64) -> u8 {
        let slot = u64::from(number) % self.layout.completion_slots;
        let address = self.layout.completions + slot * NicQueue::SLOT_BYTES + offset;
        // SAFETY: the byte lies in the queue of completions.
        unsafe { AtomicU8::from_ptr(address as _) }.load(Acquire)
    }

    /// The outcome of an entry, if it has completed.
    fn outcome(&self, number: u32) -> Option<u8> {
        let byte = self.completion_byte(number, OUTCOME);
        let round = u64::from(number) / self.layout.completion_slots;
        Some(byte >> 4).filter(|&it| it != INVALID && u64::from(byte & 1) == round & 1)
    }

    /// The number of the first entry that has not succeeded.
    fn first_open(&self) -> u32 {
        let mut numbers = self.taken()..;
        numbers.find(|&number| self.outcome(number) != Some(SUCCESS)).expect("the queue is finite")
    }

    fn name(&self) -> String {
        format!("the GPU's queue {:#x} on {}", self.layout.number, self.nic)
    }

    /// Describes the entry that has failed, if there is one.
    pub fn failure(&self) -> Option<String> {
        let number = self.first_open();
        self.outcome(number).filter(|&outcome| outcome != SUCCESS)?;
        let [syndrome, code] = [SYNDROME, VENDOR_CODE].map(|at| self.completion_byte(number, at));
        let cause = match syndrome {
            0x01 | 0x02 => "the NIC refused the entry as malformed",
            0x04 | 0x11 => "the NIC could not use this rank's memory",
            0x05 => "the connection had already broken",
            0x13 => "the access was outside that rank's registered memory",
            0x15 => "that rank has ended, or packets do not reach it",
            _ => "the NIC or that rank's NIC is likely at fault",
        };
        let (name, entry) = (self.name(), number as u16);
        Some(format!(
            "entry {entry} of {name} failed (syndrome {syndrome:#x}, vendor code {code:#x}): \
             {cause}"
        ))
    }

    /// Says how many entries the NIC has been given and has not completed, if there are any.
    pub fn backlog(&self) -> Option<String> {
        let open = self.first_open();
        let count = self.record(self.layout.posted_record + 4).wrapping_sub(open) as u16;
        (count > 0).then(|| format!("{} has not completed {count} of its entries", self.name()))
    }
}
