//! What a kind of NIC has to provide, so that kernels can post to it by themselves.
//!
//! To support another kind, implement [`Nic`] in a new module, and add a
//! [`hocket_plan::abi::Posting`] for it.

use std::mem::offset_of;

use hocket_plan::abi::Queue;

use crate::backend::{Atomics, Order};
use crate::ir::Val;

/// One transfer, in the terms that all NICs have in common.
pub struct Entry<'a> {
    pub is_read: Val<'a>,
    /// Whether `local` is the data itself. `bytes` and `local_key` then mean nothing.
    pub is_word: Val<'a>,
    /// Whether the NIC must finish the queue's earlier reads first.
    pub follows_reads: Val<'a>,
    pub local: Val<'a>,
    pub local_key: Val<'a>,
    pub remote: Val<'a>,
    pub remote_key: Val<'a>,
    pub bytes: Val<'a>,
}

/// Emits what depends on the kind of NIC. Entries are numbered from the queue's first.
pub trait Nic<'a> {
    fn write_entry(&self, queue: QueueAt<'_, 'a>, number: Val<'a>, entry: Entry<'a>);
    /// Tells the NIC that there are `posted` entries. A fence has published them already.
    fn ring_doorbell(&self, queue: QueueAt<'_, 'a>, posted: Val<'a>);
    /// Whether an entry has completed without an error, given that all earlier ones have.
    fn has_succeeded(&self, queue: QueueAt<'_, 'a>, number: Val<'a>) -> Val<'a>;
    /// Lets the NIC overwrite the first `completed` completions.
    fn free_completions(&self, queue: QueueAt<'_, 'a>, completed: Val<'a>);
}

/// The address of a [`Queue`].
#[derive(Clone, Copy)]
pub struct QueueAt<'k, 'a> {
    pub atomics: &'k dyn Atomics<'a>,
    pub address: Val<'a>,
}

impl<'a> QueueAt<'_, 'a> {
    pub fn load(self, offset: usize, order: Order) -> Val<'a> {
        self.atomics.load_word(self.address + offset as u64, order)
    }

    /// The address of the word that says whether an entry has been written.
    pub fn written(self, number: Val<'a>) -> Val<'a> {
        let slot = number & (Queue::DEPTH as u64 - 1);
        self.address + offset_of!(Queue, written) as u64 + slot * 8
    }
}

/// Loads a field of a queue's [`hocket_plan::abi::NicQueue`].
macro_rules! nic_field {
    ($queue:expr, $field:ident) => {
        $queue.load(std::mem::offset_of!(hocket_plan::abi::Queue, nic.$field), Order::Relaxed)
    };
}
pub(super) use nic_field;
