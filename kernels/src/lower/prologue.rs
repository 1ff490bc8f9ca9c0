//! Synchronises a block with its peers before the first stage, so that one call cannot disturb the
//! previous one.
//!
//! Consecutive calls use alternate halves of the workspace. This call's half of a peer's workspace
//! is therefore free once that peer has started the previous call. The prologue does three things:
//!
//! 1. Block 0 writes this rank's progress word to each peer, to say that this call has started.
//! 2. Every block waits until its peers have started the previous call. In a steady stream of calls
//!    the progress words are already there, so this costs one read. Block 0 then sends each peer
//!    its post, by which the peer can check that both have made the same call.
//! 3. If the schedule requires it, the block waits for the posts of some peers.
//!
//! A progress word also holds part of the peer's history. This matters for a rank that can finish a
//! call without hearing from a peer, such as the root of a broadcast. If that peer made a different
//! call, the rank finds out in its next prologue, so no later call succeeds.

use hocket_plan::Area;
use hocket_plan::abi::{Failure, Request, Ring, Stages, Workspace, flags};

use super::block::ThreadBlock;
use super::call_state::CallState;
use super::failure::WaitReport;
use super::network::Network;
use super::parameters::work;
use super::ring::{Holds, RequestRing};
use super::split::Split;
use super::sync_words::histories_differ;
use super::table::{LaneTable, Peer};
use super::timer::StageTimer;
use super::variant::Variant;
use super::wait::{Scope, Waiter};
use super::workspace;
use crate::backend::Order;
use crate::ir::{Val, Var};

/// Emits the prologue of one entry point.
pub struct Prologue<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    network: Network<'k, 'a>,
    table: &'k LaneTable<'k, 'a>,
    call: &'k CallState<'k, 'a>,
    waiter: &'k Waiter<'k, 'a>,
    ring: &'k RequestRing<'k, 'a>,
    /// A persistent counter, which the prologue leaves at zero.
    peers_done: Var<'a>,
    /// Whether the lane may have to wait for a peer's post before its first stage.
    agrees_first: bool,
    has_many_peers: bool,
    is_first_block: Val<'a>,
    /// The offsets in a workspace of the progress words, and of this call's posts.
    progress_row: Val<'a>,
    post_row: Val<'a>,
}

impl<'k, 'a> Prologue<'k, 'a> {
    pub fn new(
        block: ThreadBlock<'k, 'a>,
        variant: Variant,
        table: &'k LaneTable<'k, 'a>,
        call: &'k CallState<'k, 'a>,
        waiter: &'k Waiter<'k, 'a>,
        ring: &'k RequestRing<'k, 'a>,
        peers_done: Var<'a>,
    ) -> Self {
        Self {
            block,
            network: Network::new(block, variant),
            table,
            call,
            waiter,
            ring,
            peers_done,
            agrees_first: variant.shape().agrees_first(),
            has_many_peers: variant.shape().has_many_peers(),
            is_first_block: block.index().is(0),
            progress_row: workspace::row(block, block.ir.u32(0)),
            post_row: workspace::row(block, call.half() + 1),
        }
    }

    /// The second launch of a split call skips the prologue, and sets `tile` instead.
    pub fn emit(&self, timer: &StageTimer<'_, 'a>, split: Split<'_, 'a>, tile: Var<'a>) {
        let (ir, backend) = (self.block.ir, self.block.backend);
        let previous_progress = self.call.previous_progress();
        // Loading the peer's progress word now overlaps that load with those of the block's state,
        // which saves a round trip to memory.
        let prefetched = self.table.preloaded_peer().filter(|_| !backend.is_resumable());
        let prefetched = prefetched.map(|peer| self.load_progress(peer));

        backend.checkpoint();
        let is_resumed = split.runs(Stages::Receiving);
        ir.when(is_resumed, || {
            tile.set(split.first_tile());
            self.network.when_present(|| self.ring.reopen(self.waiter));
        });
        ir.when(!is_resumed, || self.synchronise(timer, previous_progress, prefetched));
    }

    fn synchronise(
        &self,
        timer: &StageTimer<'_, 'a>,
        previous_progress: Val<'a>,
        prefetched: Option<Val<'a>>,
    ) {
        let (ir, backend, call) = (self.block.ir, self.block.backend, self.call);
        timer.record_ready(ir.u32(0));
        self.network.when_present(|| self.ring.open());
        self.clear_stale_flags();
        ir.when(self.is_first_block, || {
            self.table.for_each_peer(|_, peer| {
                self.send_if_local(peer, self.progress_row, call.progress())
            })
        });
        self.send_to_remote_peers(Request::Store, self.progress_row, &|| call.progress());

        backend.checkpoint();
        self.table.for_each_peer(|entry, peer| {
            self.await_previous_call(entry, peer, previous_progress, prefetched);
            ir.when(self.is_first_block, || self.send_if_local(peer, self.post_row, call.post()));
        });
        // The proxy may delay a `Store` in order to send it together with the first data. A lane
        // that agrees first sends no data until the posts have arrived, so it must use a `Signal`.
        let request = if self.agrees_first { Request::Signal } else { Request::Store };
        self.send_to_remote_peers(request, self.post_row, &|| call.post());

        backend.checkpoint();
        if self.agrees_first {
            self.await_posts();
        }
        timer.record_done(ir.u32(0));
    }

    /// The address of this rank's word in a row of a peer's workspace.
    fn outgoing_word(&self, peer: Peer<'a>, row: Val<'a>) -> Val<'a> {
        self.network.word_address(peer.tag(), peer.distance(), row + peer.own_rank().wide() * 8)
    }

    /// Adding the offset of a row to this address gives the word that a peer writes on this rank.
    fn incoming_words(&self, peer: Peer<'a>) -> Val<'a> {
        let block = self.block;
        let remote = || work!(block, network);
        let start = self.network.select(peer.tag(), flags::REMOTE, remote, work!(block, workspace));
        start + peer.rank().wide() * 8
    }

    fn load_progress(&self, peer: Peer<'a>) -> Val<'a> {
        self.block
            .atomics()
            .load_word(self.incoming_words(peer) + self.progress_row, Order::Relaxed)
    }

    fn is_remote(&self, peer: Peer<'a>) -> Val<'a> {
        self.network.has_flag(peer.tag(), flags::REMOTE)
    }

    /// Writes `word` to a row of a peer's workspace, if the peer is in this rank's domain. A failed
    /// thread writes nothing: a call after a failed one repeats its number, which the peer would
    /// report as a disagreement.
    fn send_if_local(&self, peer: Peer<'a>, row: Val<'a>, word: Val<'a>) {
        self.block.ir.when(!self.is_remote(peer) & !self.block.backend.has_failed(), || {
            self.block.atomics().store_word(self.outgoing_word(peer, row), word)
        });
    }

    /// Makes block 0 send `word` to every peer in another domain, over the network.
    fn send_to_remote_peers(&self, request: Request, row: Val<'a>, word: &dyn Fn() -> Val<'a>) {
        let (ir, peers) = (self.block.ir, self.table.peers());
        let post = |slot, peer| {
            let is_wanted = self.is_remote(peer) & !self.block.backend.has_failed();
            self.ring.post_word(slot, request, is_wanted, self.outgoing_word(peer, row), word());
        };
        let holds = if request == Request::Signal { Holds::Signals } else { Holds::NoSignals };
        let batch = u64::from(Ring::PEERS_IN_BATCH);
        let all_at_once = || {
            self.table.for_each_peer(|entry, peer| post(entry - peers.first, peer));
            self.ring.submit(peers.count, holds, self.waiter);
        };
        let in_batches = || {
            let done = self.peers_done;
            ir.repeat(|| {
                self.block.backend.checkpoint();
                ir.when(!peers.count.below(batch + 1), || {
                    self.ring.drain_to(Ring::PEERS_IN_BATCH, self.waiter)
                });
                let count = (peers.count - done.get()).min(batch);
                self.table.for_some_peers(done.get(), count, post);
                self.ring.submit(count, holds, self.waiter);
                done.set(done.get() + count);
                done.get().below(peers.count)
            });
            done.set(ir.u32(0));
        };
        let post_all = || if self.has_many_peers { in_batches() } else { all_at_once() };
        self.network.when_present(|| ir.when(self.is_first_block, post_all));
    }

    /// Waits until a peer has started the previous call, and checks the peer's history.
    fn await_previous_call(
        &self,
        entry: Val<'a>,
        peer: Peer<'a>,
        previous_progress: Val<'a>,
        prefetched: Option<Val<'a>>,
    ) {
        let (block, ir, call) = (self.block, self.block.ir, self.call);
        // A peer that is already in a later call has compared the histories itself.
        let has_started = |word: Val<'a>| {
            word.is(previous_progress)
                | word.is(call.progress())
                | call.number().below(word >> Workspace::HISTORY_BITS)
        };
        let is_known = if block.backend.is_resumable() {
            // The peer's post for the previous call proves the same as its progress word. The host
            // tries the post first, because only the post is still in the CPU's cache.
            let post = self.incoming_words(peer) + workspace::row(block, (call.half() ^ 1) + 1);
            block.atomics().load_word(post, Order::Acquire).is(call.previous_post())
        } else {
            prefetched.map_or(ir.bool(false), has_started)
        };
        ir.when(!is_known, || {
            self.waiter.wait_with_report(Scope::Thread, || {
                let word = self.load_progress(peer);
                let differs = histories_differ(word, previous_progress, Workspace::HISTORY_BITS);
                let failure = differs.select(ir.u32(Failure::Mismatch as u32), 0);
                (has_started(word), WaitReport { entry, call: None, failure, peer: peer.rank() })
            });
        });
    }

    /// Waits for the posts of the peers that the lane must agree with before its first stage.
    fn await_posts(&self) {
        self.table.for_each_peer(|entry, peer| {
            self.block.ir.when(peer.tag().has(flags::AGREE_FIRST), || {
                self.waiter.wait(Scope::Thread, || {
                    let address = self.incoming_words(peer) + self.post_row;
                    let post = self.block.atomics().load_word(address, Order::Acquire);
                    (post.is(self.call.post()), entry)
                });
            });
        });
    }

    /// Flags have 31 bits, so their values eventually repeat. To keep an old flag from being taken
    /// for a new one, block 0 clears the flags once in each era of the clock.
    ///
    /// It clears the half of the workspace that the next call will use, and does so in two
    /// consecutive calls to cover both halves. That is safe because no peer writes to the other
    /// half until it has seen this call's progress word.
    fn clear_stale_flags(&self) {
        let (block, ir) = (self.block, self.block.ir);
        ir.when(self.is_first_block & self.call.is_in_new_era(), || {
            let other_half = self.call.half() ^ 1;
            let packets = workspace::staging(block, Area::Packets).offset;
            let packets = (packets + other_half * work!(block, half_bytes)).wide();
            block.distribute(work!(block, flagged_bytes) / 16, |index| {
                let address = work!(block, workspace) + packets + index.wide() * 16;
                block.backend.store(address, ir.words(4), 16, ir.bool(true));
            });
            // A post for the previous call may still arrive if this rank did not need it. So the
            // posts are cleared atomically.
            block.distribute(work!(block, row_bytes) / 8, |index| {
                let offset = workspace::row(block, other_half + 1) + index.wide() * 8;
                let clear = |start| block.atomics().store_word(start + offset, ir.u64(0));
                clear(work!(block, workspace));
                self.network.when_present(|| clear(work!(block, network)));
            });
            block.backend.barrier();
            block.atomics().fence();
        });
    }
}
