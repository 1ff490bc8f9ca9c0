//! Does a proxy's work in the kernel, for a NIC whose queues the GPU can reach.
//!
//! The blocks of a context share one queue for each peer. A thread reserves entries with an atomic
//! addition, and writes them without a lock. Whichever thread gets the queue's lock then rings the
//! doorbell for all entries that are ready, and takes the completions for all threads.
//!
//! A failed completion is left where it is. The host finds it there, and aborts the call.

use std::mem::offset_of;

use hocket_plan::abi::{Descriptor, ListedRegion, Posting, Queue, Request, RingHeader};

use super::mlx5::Mlx5;
use super::nic::{Entry, Nic, QueueAt, nic_field};
use crate::backend::{Atomics, Order};
use crate::ir::{Ir, Val};

/// A descriptor's stamp holds its [`Request`] in the lowest bits.
pub const REQUEST_MASK: u64 = 0x7f;
/// Set in a stamp once the request's entries have been written.
const WRITTEN: u64 = 0x80;
/// From this bit up, a stamp holds the number of the entry after the request's last one. That is
/// zero until the entries have been reserved.
const END_SHIFT: u64 = 8;

/// An offset that the NIC refuses in any region. A request gets it if its window is gone.
const OUT_OF_REACH: u64 = 1 << 62;

/// How far a request has to get.
#[derive(Clone, Copy)]
pub enum Goal {
    Posted,
    Completed,
}

/// Takes the request in `slot` as far as it can go without waiting, and returns whether it has
/// reached `goal`. This is one subroutine, which keeps the kernels small.
pub fn pursue<'a>(
    ir: &Ir<'a>,
    atomics: &dyn Atomics<'a>,
    posting: Posting,
    [ring, slot]: [Val<'a>; 2],
    goal: Goal,
) -> Val<'a> {
    let nic: &dyn Nic = match posting {
        Posting::Mlx5 => &Mlx5 { ir, atomics },
        Posting::Proxy => unreachable!("the proxy pursues its own requests"),
    };
    let count = ir.u64(match goal {
        Goal::Posted => offset_of!(Queue, posted),
        Goal::Completed => offset_of!(Queue, completed),
    } as u64);
    let body = |parameters: &[Val<'a>]| {
        let poster = Poster { ir, atomics, nic, ring: parameters[0], slot: parameters[1] };
        poster.pursue(parameters[2]).select(ir.u32(1), 0)
    };
    ir.subroutine("pursue", &[ring, slot, count], ir.u32(0).ty(), body).is_not(0)
}

/// Emits the body of the subroutine.
struct Poster<'k, 'a> {
    ir: &'k Ir<'a>,
    atomics: &'k dyn Atomics<'a>,
    nic: &'k dyn Nic<'a>,
    ring: Val<'a>,
    slot: Val<'a>,
}

impl<'a> Poster<'_, 'a> {
    fn load(&self, start: Val<'a>, offset: usize) -> Val<'a> {
        self.atomics.load_word(start + offset as u64, Order::Relaxed)
    }

    /// `count` is the offset of the queue's count that has to include the request.
    fn pursue(&self, count: Val<'a>) -> Val<'a> {
        let (ir, atomics) = (self.ir, self.atomics);
        let stamp = self.load(self.slot, offset_of!(Descriptor, stamp));
        let request = stamp & REQUEST_MASK;
        ir.when(request.is(Request::Nothing as u64), || ir.ret(Some(ir.u32(1))));
        let peer = self.load(self.slot, offset_of!(Descriptor, remote)) >> Descriptor::PEER_SHIFT;
        let queues = self.load(self.ring, offset_of!(RingHeader, queues));
        let queue = QueueAt { atomics, address: queues + peer * size_of::<Queue>() as u64 };

        let is_get = request.is(Request::Get as u64);
        let (entries, end) = (is_get.select(ir.u64(2), 1), ir.var(stamp >> END_SHIFT));
        ir.when((stamp & WRITTEN).is(0), || {
            ir.when(end.get().is(0), || {
                let reserved = queue.address + offset_of!(Queue, reserved) as u64;
                end.set(atomics.add_word(reserved, entries) + entries);
            });
            let slots = nic_field!(queue, entry_slots).min(nic_field!(queue, completion_slots));
            let completed = queue.load(offset_of!(Queue, completed), Order::Acquire);
            let has_room = slots.min(Queue::DEPTH as u64).at_least(end.get() - completed);
            ir.when(has_room, || {
                self.write_entries(queue, request, [end.get() - entries, entries])
            });
            self.set_stamp(end.get() << END_SHIFT | has_room.select(request | WRITTEN, request));
        });

        let is_reached =
            || atomics.load_word(queue.address + count, Order::Acquire).at_least(end.get());
        ir.when(is_reached(), || ir.ret(Some(ir.u32(1))));
        self.serve(queue);
        ir.when(is_reached(), || ir.ret(Some(ir.u32(1))));
        // A peer that has finished needs no more writes, and its NIC may refuse them.
        let is_closed = queue.load(offset_of!(Queue, is_closed), Order::Relaxed);
        let is_dropped = self.load(is_closed, 0).is_not(0) & !is_get;
        ir.when(is_dropped, || self.set_stamp(ir.u64(Request::Nothing as u64)));
        is_dropped
    }

    fn set_stamp(&self, stamp: Val<'a>) {
        self.atomics.store_word(self.slot + offset_of!(Descriptor, stamp) as u64, stamp);
    }

    /// Returns the first region that `is_wanted`, or else the workspace, and whether it was found.
    fn find_region(&self, is_wanted: impl FnOnce(Val<'a>) -> Val<'a>) -> (Val<'a>, Val<'a>) {
        let (ir, workspace) = (self.ir, self.load(self.ring, offset_of!(RingHeader, regions)));
        let region = ir.var(workspace);
        ir.repeat(|| {
            let is_found = is_wanted(region.get());
            let next = region.get() + offset_of!(ListedRegion, next) as u64;
            ir.when(!is_found, || _ = region.set(self.atomics.load_word(next, Order::Acquire)));
            !is_found & region.get().is_not(0)
        });
        let is_found = region.get().is_not(0);
        (is_found.select(region.get(), workspace), is_found)
    }

    fn write_entries(
        &self,
        queue: QueueAt<'_, 'a>,
        request: Val<'a>,
        [first, count]: [Val<'a>; 2],
    ) {
        let ir = self.ir;
        let [local, remote, extent] = [0, 8, 16].map(|offset| self.load(self.slot, offset));
        let (peer, bytes) = (remote >> Descriptor::PEER_SHIFT, extent.narrow().wide());
        let [is_put, is_get] = [Request::Put, Request::Get].map(|it| request.is(it as u64));
        let is_word = !is_put & !is_get;
        // The NIC refuses a local address that lies outside the region of its key.
        let (own, _) = self.find_region(|region| {
            let offset = local - self.load(region, offset_of!(ListedRegion, address));
            let length = self.load(region, offset_of!(ListedRegion, bytes));
            is_word | offset.below(length) & length.at_least(offset + bytes)
        });
        let (theirs, is_listed) = self.find_region(|region| {
            self.load(region, offset_of!(ListedRegion, number)).is(extent >> 32)
        });
        let key = |token: Val<'a>| is_put.select(token >> 32, token.narrow().wide());
        let local_key = key(self.load(own, offset_of!(ListedRegion, local_token)));
        let write = |number, region: Val<'a>, offset: Val<'a>, local, bytes, is_read: Val<'a>| {
            let [base, token] =
                [0, 8].map(|at| self.load(region + peer * 16, size_of::<ListedRegion>() + at));
            let (remote, remote_key, follows_reads) =
                (base + offset, key(token), is_get & !is_read);
            let entry = Entry {
                is_read,
                is_word,
                follows_reads,
                local,
                local_key,
                remote,
                remote_key,
                bytes,
            };
            self.nic.write_entry(queue, number, entry);
        };
        let offset = is_listed.select(remote & ((1 << Descriptor::PEER_SHIFT) - 1), OUT_OF_REACH);
        write(first, theirs, offset, local, bytes, is_get);
        // A get's completion goes to host memory, and can overtake its data. The NIC's next read of
        // the GPU's memory cannot, so the get's last byte is sent back to the peer.
        ir.when(is_get, || {
            let workspace = self.load(self.ring, offset_of!(RingHeader, regions));
            let sink = self.load(self.ring, offset_of!(RingHeader, sink));
            write(first + 1, workspace, sink, local + bytes - 1, ir.u64(1), ir.bool(false));
        });
        self.atomics.fence();
        for number in [first, first + count - 1] {
            self.atomics.store_word(queue.written(number), number + 1);
        }
    }

    /// Posts the entries that have been written and takes completions, unless another thread is
    /// doing so.
    fn serve(&self, queue: QueueAt<'_, 'a>) {
        let (ir, atomics) = (self.ir, self.atomics);
        let lock = queue.address + offset_of!(Queue, lock) as u64;
        ir.when(atomics.swap_word(lock, ir.u64(1)).is(0), || {
            // This makes the swap acquire, and costs less than a fence.
            atomics.load_word(lock, Order::Acquire);
            let offsets = [offset_of!(Queue, posted), offset_of!(Queue, completed)];
            let before = offsets.map(|offset| queue.load(offset, Order::Relaxed));
            let [posted, completed] = before.map(|count| ir.var(count));
            let is_written = || {
                atomics.load_word(queue.written(posted.get()), Order::Acquire).is(posted.get() + 1)
            };
            ir.repeat_while(is_written, || _ = posted.set(posted.get() + 1));
            // Reading host memory is slow, so an idle queue's completions are not looked at.
            ir.when(completed.get().below(before[0]), || {
                let has_succeeded = || self.nic.has_succeeded(queue, completed.get());
                ir.repeat_while(has_succeeded, || _ = completed.set(completed.get() + 1));
            });
            let has_entries = posted.get().is_not(before[0]);
            ir.when(has_entries | completed.get().is_not(before[1]), || {
                self.nic.free_completions(queue, completed.get());
                atomics.fence();
                for (offset, count) in offsets.into_iter().zip([posted, completed]) {
                    atomics.store_word(queue.address + offset as u64, count.get());
                }
                ir.when(has_entries, || self.nic.ring_doorbell(queue, posted.get()));
                atomics.fence();
            });
            // Unlike a store, a swap passes on what the lock's earlier holders have released.
            atomics.swap_word(lock, ir.u64(0));
        });
    }
}
