//! The formats of mlx5 NICs, which rdma-core's `mlx5dv.h` defines. All their fields are big-endian.

use hocket_plan::abi::NicQueue;

use super::nic::{Entry, Nic, QueueAt, nic_field};
use crate::backend::{Atomics, Order};
use crate::ir::{Ir, Val};

const RDMA_WRITE: u64 = 0x08;
const RDMA_READ: u64 = 0x10;
/// Every entry has a control, a remote address and a data segment.
const SEGMENTS: u64 = 3;
/// The flags of a control segment, which ask for a completion and wait for earlier reads.
const COMPLETES: u64 = 0x08;
const FENCE: u64 = 0x80;
/// In a data segment's length, says that the data itself follows.
const INLINE: u32 = 1 << 31;
/// The bits of a completion's last byte that say anything about success: all but "solicited".
const OUTCOME_MASK: u64 = 0xfd;

pub struct Mlx5<'k, 'a> {
    pub ir: &'k Ir<'a>,
    pub atomics: &'k dyn Atomics<'a>,
}

impl<'a> Mlx5<'_, 'a> {
    fn big_endian(&self, word: Val<'a>) -> Val<'a> {
        self.ir.intrinsic("llvm.bswap", &[word])
    }

    /// The first word of a control segment. A doorbell is such a word without an operation.
    fn control(&self, queue: QueueAt<'_, 'a>, number: Val<'a>, operation: Val<'a>) -> Val<'a> {
        self.big_endian((number & 0xffff) << 40 | nic_field!(queue, number) << 8 | operation)
    }
}

impl<'a> Nic<'a> for Mlx5<'_, 'a> {
    fn write_entry(&self, queue: QueueAt<'_, 'a>, number: Val<'a>, entry: Entry<'a>) {
        let ir = self.ir;
        let opcode = entry.is_read.select(ir.u64(RDMA_READ), RDMA_WRITE);
        let flags = entry.follows_reads.select(ir.u64(COMPLETES | FENCE), COMPLETES);
        let inline = entry.local << 32 | u64::from((INLINE | 8).swap_bytes());
        let words = [
            self.control(queue, number, opcode << 32 | SEGMENTS),
            flags << 24,
            self.big_endian(entry.remote),
            self.big_endian(entry.remote_key << 32),
            entry.is_word.select(inline, self.big_endian(entry.bytes << 32 | entry.local_key)),
            entry.is_word.select(entry.local >> 32, self.big_endian(entry.local)),
        ];
        let slot = number & (nic_field!(queue, entry_slots) - 1);
        let start = nic_field!(queue, entries) + slot * NicQueue::SLOT_BYTES;
        for (offset, word) in (0..).step_by(8).zip(words) {
            self.atomics.store_word(start + offset, word);
        }
    }

    fn ring_doorbell(&self, queue: QueueAt<'_, 'a>, posted: Val<'a>) {
        // The record's first half counts receives, of which there are none.
        self.atomics.store_word(nic_field!(queue, posted_record), self.big_endian(posted & 0xffff));
        self.atomics.fence();
        let word = self.control(queue, posted, self.ir.u64(0));
        self.atomics.store_word(nic_field!(queue, doorbell), word);
    }

    fn has_succeeded(&self, queue: QueueAt<'_, 'a>, number: Val<'a>) -> Val<'a> {
        let slots = nic_field!(queue, completion_slots);
        let end = ((number & (slots - 1)) + 1) * NicQueue::SLOT_BYTES;
        let last_word = nic_field!(queue, completions) + end - 8;
        let last_byte = self.atomics.load_word(last_word, Order::Acquire) >> 56;
        // The NIC flips the lowest bit each time that it has gone round.
        (last_byte & OUTCOME_MASK).is((number & slots).min(1))
    }

    fn free_completions(&self, queue: QueueAt<'_, 'a>, completed: Val<'a>) {
        // The record's second half asks for interrupts, which nothing here needs.
        let word = self.big_endian((completed & 0xff_ffff) << 32);
        self.atomics.store_word(nic_field!(queue, completed_record), word);
    }
}
