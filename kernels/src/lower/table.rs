//! Finds the block's lane in the rank's table, and reads the lane's entries.
//!
//! A table starts with a directory that has one entry for each lane. Each lane then has two runs of
//! entries: its *peers*, which the prologue synchronises with, and its *body*, which lists its
//! stages.

use hocket_plan::abi::{Stage, Walk};

use super::block::ThreadBlock;
use super::parameters::work;
use crate::ir::Val;

pub const ENTRY_BYTES: u64 = 16;

/// A run of consecutive entries in the table.
#[derive(Clone, Copy)]
pub struct EntryRange<'a> {
    pub first: Val<'a>,
    pub count: Val<'a>,
}

/// The part of the table that this block runs.
pub struct LaneTable<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    slice: Val<'a>,
    peers: EntryRange<'a>,
    body: EntryRange<'a>,
    /// If the block has a thread for each entry of a run, then each thread reads its entry only
    /// once, while the stream's previous kernel is still running.
    preloaded_peer: Option<Val<'a>>,
    preloaded_body_entry: Option<Val<'a>>,
}

impl<'k, 'a> LaneTable<'k, 'a> {
    pub fn find(block: ThreadBlock<'k, 'a>, walk: &Walk) -> Self {
        let ir = block.ir;
        let (slice, first_peer, peer_count, body_count) = match walk {
            Walk::Unrolled(lane) => {
                let entries = lane.stages.iter().map(Stage::entries).sum();
                (block.index(), ir.u32(1), ir.u32(lane.peers), ir.u32(entries))
            }
            Walk::Looped(_) => {
                let lane = block.index() / work!(block, slices);
                let slice = block.index() - lane * work!(block, slices);
                let directory = load_entry(block, lane);
                (slice, directory.lane(1), directory.lane(2), directory.lane(3))
            }
        };
        let preload = |EntryRange { first, count }, thread: Val<'a>| {
            let fits = block.has_thread_for_each(count) && count.constant() != Some(0);
            fits.then(|| load_entry(block, first + thread.min(count - 1)))
        };
        let peers = EntryRange { first: first_peer, count: peer_count };
        let preloaded_peer = preload(peers, block.reversed_thread());
        let body = EntryRange { first: first_peer + peer_count, count: body_count };
        let preloaded_body_entry = preload(body, block.backend.thread());
        Self { block, slice, peers, body, preloaded_peer, preloaded_body_entry }
    }

    /// The block's index among the blocks of its lane, which selects its slice of every chunk.
    pub fn slice(&self) -> Val<'a> {
        self.slice
    }

    pub fn peers(&self) -> EntryRange<'a> {
        self.peers
    }

    pub fn body(&self) -> EntryRange<'a> {
        self.body
    }

    /// The entry that [`for_each_peer`](Self::for_each_peer) gives to this thread, if that entry
    /// has already been read.
    pub fn preloaded_peer(&self) -> Option<Peer<'a>> {
        self.preloaded_peer.map(Peer)
    }

    /// Divides the lane's peers among the threads. `body` gets the index of a peer's entry in the
    /// table, and the entry itself.
    pub fn for_each_peer(&self, body: impl FnOnce(Val<'a>, Peer<'a>)) {
        self.block.distribute_reversed(self.peers.count, |index| {
            let index = self.peers.first + index;
            body(index, Peer(self.preloaded_peer.unwrap_or_else(|| load_entry(self.block, index))));
        });
    }

    /// Divides `count` of the lane's peers, starting at `first`, among the threads. `body` gets a
    /// peer's index relative to `first`, and its entry.
    pub fn for_some_peers(
        &self,
        first: Val<'a>,
        count: Val<'a>,
        body: impl FnOnce(Val<'a>, Peer<'a>),
    ) {
        self.block.distribute_reversed(count, |index| {
            body(index, Peer(load_entry(self.block, self.peers.first + first + index)));
        });
    }

    /// Divides `count` entries of the body, starting at `first`, among the threads. `body` gets an
    /// entry's index relative to `first`, and the entry itself.
    pub fn for_each_body_entry(
        &self,
        first: Val<'a>,
        count: Val<'a>,
        body: impl FnOnce(Val<'a>, Val<'a>),
    ) {
        self.block.distribute(count, |index| {
            let load = || load_entry(self.block, self.body.first + first + index);
            body(index, self.preloaded_body_entry.unwrap_or_else(load));
        });
    }
}

fn load_entry<'a>(block: ThreadBlock<'_, 'a>, index: Val<'a>) -> Val<'a> {
    block.atomics().load_entry(work!(block, table) + index.wide() * ENTRY_BYTES)
}

/// The table entry of one of the lane's peers.
#[derive(Clone, Copy)]
pub struct Peer<'a>(Val<'a>);

impl<'a> Peer<'a> {
    pub fn new(entry: Val<'a>) -> Self {
        Self(entry)
    }

    pub fn tag(self) -> Val<'a> {
        self.0.lane(0)
    }

    /// The peer's local rank minus this rank's. For a peer in another domain, it is the peer's
    /// rank.
    pub fn distance(self) -> Val<'a> {
        self.0.lane(1)
    }

    pub fn rank(self) -> Val<'a> {
        self.0.lane(2)
    }

    /// The rank that runs this kernel.
    pub fn own_rank(self) -> Val<'a> {
        self.0.lane(3)
    }
}
