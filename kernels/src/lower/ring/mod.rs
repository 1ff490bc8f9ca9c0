//! Hands puts, gets and signals to the network. This is the kernel's half of GIN.
//!
//! Each block has a ring buffer of [`Descriptor`]s. The block *posts* a request by filling a slot,
//! and the proxy *retires* the request once it has carried it out. The block's threads fill
//! consecutive slots in parallel, and then they all submit them. Without a proxy, the threads carry
//! the requests out themselves, as `direct` describes.

mod direct;
mod mlx5;
mod nic;

use std::mem::offset_of;

use hocket_plan::Area;
use hocket_plan::abi::{Descriptor, EntryKind, Posting, Request, Ring, flags};

use super::block::ThreadBlock;
use super::page::{Batch, Page};
use super::parameters::{work, work_element};
use super::variant::Variant;
use super::wait::{Scope, Waiter};
use super::workspace;
use crate::backend::Order;
use crate::ir::{Val, Var};
use direct::{Goal, REQUEST_MASK};

/// What the slots that are submitted together may hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holds {
    NoSignals,
    /// Any requests. No two of its signals may be for the same word.
    Signals,
}

/// The block's ring. Its methods may run only in a launch that has a network.
pub struct RequestRing<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    /// The number of requests that have ever been posted to the ring, in any launch.
    posted: Var<'a>,
    posting: Posting,
    /// Without a proxy, how many requests are known to have completed. Both counts then start at
    /// zero in each launch.
    completed: Var<'a>,
}

impl<'k, 'a> RequestRing<'k, 'a> {
    /// `posted` is a persistent counter that only the ring may use from now on.
    pub fn new(block: ThreadBlock<'k, 'a>, variant: Variant, posted: Var<'a>) -> Self {
        let (posting, completed) = (variant.spec().posting, block.ir.var(block.ir.u32(0)));
        Self { block, posted, posting, completed }
    }

    fn has_proxy(&self) -> bool {
        self.posting == Posting::Proxy
    }

    /// A block has a ring for each context, and picks one by its index. All signals to a counter
    /// come from one block, so they always pass through the same context.
    fn address(&self) -> Val<'a> {
        let (block, index) = (self.block, self.block.index());
        let contexts = work!(block, contexts);
        let ring = index * contexts + (index - index / contexts * contexts);
        work!(block, rings) + (ring * Ring::BYTES).wide()
    }

    fn retired(&self) -> Val<'a> {
        self.block.atomics().load_word(self.address(), Order::Acquire).narrow()
    }

    pub fn posted(&self) -> Val<'a> {
        self.posted.get()
    }

    /// Finds the first free slot. Every call leaves its ring empty, so at this point all posted
    /// requests have been retired.
    pub fn open(&self) {
        if !self.has_proxy() {
            return;
        }
        self.posted.set(self.retired());
        // No thread may post until all have read the count, or they could read different counts.
        self.block.backend.barrier();
    }

    /// Does the same as [`Self::open`] in the second launch of a split call, which first has to
    /// wait for the requests of the first.
    pub fn reopen(&self, waiter: &Waiter<'_, 'a>) {
        if !self.has_proxy() {
            let all = [0, Ring::SLOTS].map(|number| self.block.ir.u32(number));
            self.pursue(all, Goal::Completed, None, waiter);
            return self.block.backend.barrier();
        }
        self.await_retired(waiter, |retired| {
            let stamp = self.slot(retired) + offset_of!(Descriptor, stamp) as u64;
            let number = self.block.atomics().load_word(stamp, Order::Relaxed) >> 32;
            number.narrow().is_not(retired + 1)
        });
        self.block.backend.barrier();
        self.open();
    }

    /// The address of the descriptor with this number, counted from zero.
    fn slot(&self, number: Val<'a>) -> Val<'a> {
        let slot = (number & u64::from(Ring::SLOTS - 1)).wide();
        self.address() + Ring::DESCRIPTORS + slot * size_of::<Descriptor>() as u64
    }

    /// Fills the free slot number `index` with a descriptor. The fence before the descriptor's last
    /// word also publishes everything that the block wrote before its last barrier.
    pub fn fill_slot(
        &self,
        index: Val<'a>,
        request: Val<'a>,
        [local, remote, extent]: [Val<'a>; 3],
    ) {
        let (atomics, number) = (self.block.atomics(), self.posted.get() + index);
        let start = self.slot(number);
        let store = |offset: usize, word| atomics.store_word(start + offset as u64, word);
        store(offset_of!(Descriptor, local), local);
        store(offset_of!(Descriptor, remote), remote);
        store(offset_of!(Descriptor, extent), extent);
        let stamp = match self.has_proxy() {
            true => {
                atomics.fence();
                (number + 1).wide() << 32 | request.wide()
            }
            false => request.wide(),
        };
        store(offset_of!(Descriptor, stamp), stamp);
    }

    /// The code of `request` if `condition` holds, and otherwise that of [`Request::Nothing`].
    pub fn request_if(&self, condition: Val<'a>, request: Request) -> Val<'a> {
        condition.select(self.block.ir.u32(request as u32), Request::Nothing as u64)
    }

    /// Asks the network to write `word` to a peer's workspace. Unless `is_wanted` holds, the slot
    /// is filled with a request to do nothing.
    pub fn post_word(
        &self,
        index: Val<'a>,
        request: Request,
        is_wanted: Val<'a>,
        remote: Val<'a>,
        word: Val<'a>,
    ) {
        let region = self.block.ir.u64(u64::from(Descriptor::WORKSPACE) << 32);
        self.fill_slot(index, self.request_if(is_wanted, request), [word, remote, region]);
    }

    /// Counts `count` more slots as filled. Every thread of the block must do this.
    pub fn submit(&self, count: Val<'a>, holds: Holds, waiter: &Waiter<'_, 'a>) {
        let (backend, first) = (self.block.backend, self.posted.get());
        let new = [first, first + count];
        if !self.has_proxy() {
            backend.barrier();
            self.pursue(new, Goal::Posted, Some(false), waiter);
            backend.barrier();
            if holds == Holds::Signals {
                // A NIC may reorder writes, so the signals wait for all else to complete.
                self.pursue([self.completed.get(), first], Goal::Completed, None, waiter);
                self.pursue(new, Goal::Completed, Some(false), waiter);
                self.completed.set(first);
                backend.barrier();
                self.pursue(new, Goal::Posted, Some(true), waiter);
                backend.barrier();
            }
        }
        self.posted.set(new[1]);
    }

    /// Divides some slots among the threads, which take their requests to `goal`. `signals` selects
    /// only the signals, or only the other requests.
    fn pursue(
        &self,
        [first, end]: [Val<'a>; 2],
        goal: Goal,
        signals: Option<bool>,
        waiter: &Waiter<'_, 'a>,
    ) {
        let (ir, atomics) = (self.block.ir, self.block.atomics());
        self.block.distribute_reversed(end - first, |index| {
            let slot = self.slot(first + index);
            let is_selected = signals.map_or(ir.bool(true), |signals| {
                let stamp = slot + offset_of!(Descriptor, stamp) as u64;
                let request = atomics.load_word(stamp, Order::Relaxed) & REQUEST_MASK;
                request.is(Request::Signal as u64).is(ir.bool(signals))
            });
            let attempt =
                || direct::pursue(ir, atomics, self.posting, [self.address(), slot], goal);
            ir.when(is_selected, || waiter.wait(Scope::Thread, || (attempt(), ir.u32(0))));
        });
    }

    /// Posts a put or a get for each move of a batch. Such a move has one source and one
    /// destination, and it is a get if the source is remote.
    pub fn post_moves(&self, batch: Batch<'a>, waiter: &Waiter<'_, 'a>) {
        let (block, page) = (self.block, Page::of(self.block));
        block.distribute_reversed(batch.moves, |index| {
            let [from, to] = [0, 1].map(|side| page.get(batch.first + index * 2 + side));
            let is_get = from.tag().has(flags::REMOTE);
            let (local, remote) = (from.or_if(is_get, to), to.or_if(is_get, from));
            let windows = [EntryKind::Input, EntryKind::Output].into_iter().enumerate();
            let region =
                windows.fold(block.ir.u32(Descriptor::WORKSPACE), |other, (side, kind)| {
                    remote.is(kind).select(work_element!(block, regions[side]), other)
                });
            let request = |request| self.request_if(from.length().is_not(0), request);
            let slot_bytes = workspace::staging(block, Area::Network).slot_bytes;
            let whole_slots = (from.tag() >> u64::from(flags::MORE_SLOTS_SHIFT)) * slot_bytes;
            let extent = region.wide() << 32 | (whole_slots + from.length()).wide();
            let request = is_get.select(request(Request::Get), request(Request::Put));
            self.fill_slot(index, request, [local.address, remote.address, extent]);
        });
        self.submit(batch.moves, Holds::NoSignals, waiter);
    }

    /// Makes some threads wait until every posted request has been retired. The other threads need
    /// a barrier before they can rely on that.
    pub fn flush(&self, waiter: &Waiter<'_, 'a>) {
        if self.has_proxy() {
            return self.await_retired(waiter, |retired| retired.is(self.posted.get()));
        }
        self.pursue([self.completed.get(), self.posted.get()], Goal::Completed, None, waiter);
        self.completed.set(self.posted.get());
    }

    /// Makes the block wait until at most `most` of the posted requests have not been retired.
    pub fn drain_to(&self, most: u32, waiter: &Waiter<'_, 'a>) {
        let has_room = |retired| (self.posted.get() - retired).below(u64::from(most) + 1);
        match self.has_proxy() {
            true => self.await_retired(waiter, has_room),
            false => self.flush(waiter),
        }
        self.block.backend.barrier();
    }

    fn await_retired(&self, waiter: &Waiter<'_, 'a>, is_enough: impl Fn(Val<'a>) -> Val<'a>) {
        let ir = self.block.ir;
        ir.when(self.block.reversed_thread().is(0), || {
            // Entry 0 of a table is never a wait, so a report uses it to mean the network.
            waiter.wait(Scope::Thread, || (is_enough(self.retired()), ir.u32(0)));
        });
    }
}
