//! The entries of a rank's table, which tells a kernel what to do.
//!
//! A table starts with a *directory*, which has one entry for each lane. Each lane then has an
//! entry for each peer, followed by its *body*. A body is a list of stages, each of which consists
//! of a header, its waits, the places of its moves, and its signals.
//!
//! A table holds no addresses. The copies of a window on a domain's ranks are mapped at a constant
//! stride, so an entry only needs the distance between two ranks' copies.

use bytemuck::{Pod, Zeroable};

use super::Stage;
use crate::{Area, LaneId, Partition, Place, Rank, StepId};

/// The number of entries in a *page*, which a kernel turns into addresses all at once. No stage
/// crosses the end of a page.
pub const PAGE_ENTRIES: usize = 2048;

/// What an entry of a body describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum EntryKind {
    /// A chunk of the input.
    Input = Area::Input as u32,
    /// A chunk of the output.
    Output = Area::Output as u32,
    /// A slot of the scratch for data without flags.
    Scratch = Area::Scratch as u32,
    /// A slot of packets.
    Packets = Area::Packets as u32,
    /// A slot of lines.
    Lines = Area::Lines as u32,
    /// A slot of the network's scratch.
    Network = Area::Network as u32,
    /// A counter to wait for or to raise. A signal raises the counter that its lane has on the
    /// receiver.
    Counter,
    /// A check that a peer is making the same call, by waiting for the peer's fingerprint.
    Agree,
    /// The start of a stage.
    Header,
}

/// The bits of [`Entry::tag`]. The meaning of most bits depends on the kind of the entry.
pub mod flags {
    /// The mask of the [`super::EntryKind`].
    pub const KIND: u32 = 0xf;
    /// On a place, a counter or a peer: the rank is in another domain, and `distance` holds its
    /// number.
    pub const REMOTE: u32 = 1 << 8;

    /// On a move's first source: the move completes a reduction.
    pub const COMPLETES: u32 = 1 << 4;
    /// On a move's first source: the switch may read all sources through this one's multicast
    /// address.
    pub const MULTICAST_FROM: u32 = 1 << 5;
    /// On a move's first destination: the switch may write all destinations through this one's
    /// multicast address.
    pub const MULTICAST_TO: u32 = 1 << 6;
    /// On a source: a pre-multiplied sum multiplies it by the rank's factor.
    pub const TAKES_FACTOR: u32 = 1 << 7;
    /// On a reduction's sources, and on the first destination of a plain one: the position of the
    /// number by which an average of floats has divided the value, minus one.
    pub const DIVISOR_SHIFT: u32 = 9;
    /// The mask of the field at [`DIVISOR_SHIFT`], once it has been shifted down.
    pub const DIVISOR_MASK: u32 = crate::MAX_AVERAGED_TERMS - 1;
    /// On the first source of a plain move with [few](crate::abi::Fan::Few) sources: the position
    /// of a field that says how many sources follow the table's last one in the order of reduction.
    /// The table lists flagged sources first, which can differ from that order.
    pub const LAST_TURN_SHIFT: u32 = 29;
    /// On the first destination of a move with a formula: the position of the index of any
    /// [own source](crate::abi::OwnSource).
    pub const OWN_SOURCE_SHIFT: u32 = 9;
    /// The mask of the field at [`OWN_SOURCE_SHIFT`], once it has been shifted down.
    pub const OWN_SOURCE_MASK: u32 = 0x7f;
    /// On the source of a put or a get: the position of the number of further slots that the post
    /// carries.
    pub const MORE_SLOTS_SHIFT: u32 = 16;
    /// On the source of a put or a get in a routed program, where nothing else has this flag.
    pub const IS_POSTED: u32 = 1 << 4;
    /// On the first destination of a move that reduces along rows: the position of the number of
    /// such reductions that come before the move in its lane.
    pub const ROW_REDUCTIONS_SHIFT: u32 = 16;

    /// In the `index` and the `detail` of a place of a typed program: the position of a field that
    /// holds the operand and the [`Element`](crate::Element). That element decides the length.
    pub const TYPED_SHIFT: u32 = 28;

    /// On a counter or an agreement: the wait is made only in the last tile.
    pub const LAST_TILE: u32 = 1 << 4;
    /// On a counter: wait for the value of `depth` tiles ago, if there was such a tile.
    pub const AWAITS_CREDIT: u32 = 1 << 5;
    /// On a counter: raise it only if there is a tile `depth` later.
    pub const GIVES_CREDIT: u32 = 1 << 6;
    /// On a counter or an agreement: the word is written over the network.
    pub const FROM_NETWORK: u32 = 1 << 7;
    /// On a counter: the position of the number of the lane that raises it.
    pub const LANE_SHIFT: u32 = 16;

    /// On a header: the block's threads pass a barrier between the waits and the moves.
    pub const BARRIER: u32 = 1 << 4;
    /// On a header: a fence comes before the signals, so that the lane's writes are visible.
    pub const FENCES: u32 = 1 << 5;
    /// On a header: every signal is a credit.
    pub const ONLY_CREDITS: u32 = 1 << 6;
    /// On a header: the rest of the page after this stage is padding.
    pub const ENDS_PAGE: u32 = 1 << 7;
    /// On a header: before the moves, the block waits until its ring is empty.
    pub const FLUSHES: u32 = 1 << 8;
    /// On a header: the moves are puts and gets.
    pub const POSTS_MOVES: u32 = 1 << 9;
    /// On a header: the signals go to other domains, over the network.
    pub const POSTS_SIGNALS: u32 = 1 << 10;
    /// On a header: the position of the moves' [`crate::abi::MoveShape::code`].
    pub const SHAPE_SHIFT: u32 = 11;
    /// On a header of a routed program: the stage [receives](crate::abi::Stage::receives).
    pub const RECEIVES: u32 = 1 << 31;

    /// On a peer: before its first step, the lane checks that this peer is making the same call.
    pub const AGREE_FIRST: u32 = 1;
}

/// One entry of a table. The meaning of its words depends on its kind, and is described at the
/// function that creates each kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Entry {
    /// The [`EntryKind`] and the [`flags`].
    pub tag: u32,
    /// Usually the rank whose memory is meant, as a [`LocalRanks::distance`] in two's complement.
    pub distance: u32,
    /// Usually the number of a part, a slot or a rank.
    pub index: u32,
    /// Usually the number of a piece, a step or a rank.
    pub detail: u32,
}

/// The *local ranks* of one rank's domain. A rank's local rank is its position among the ranks of
/// the domain, and is also the position of its copy of each window.
#[derive(Clone, Debug)]
pub struct LocalRanks {
    /// The rank whose domain this is.
    pub me: Rank,
    /// The local rank of each rank, or `None` for a rank in another domain.
    by_rank: Vec<Option<u32>>,
}

impl LocalRanks {
    /// Numbers the ranks in the domain of `me`. `ranks` is the total number of ranks.
    pub fn new(me: Rank, ranks: u32, domains: &Partition) -> Self {
        let mut by_rank = vec![None; ranks as usize];
        domains
            .beside(me, ranks)
            .zip(0..)
            .for_each(|(rank, local)| by_rank[rank.index()] = Some(local));
        Self { me, by_rank }
    }

    /// Returns the local rank of `rank`, or `None` if it is in another domain.
    pub fn of(&self, rank: Rank) -> Option<u32> {
        self.by_rank[rank.index()]
    }

    /// Returns the local rank of `rank` minus that of [`me`](Self::me), or `None` if `rank` is in
    /// another domain.
    pub fn distance(&self, rank: Rank) -> Option<i64> {
        Some(i64::from(self.of(rank)?) - i64::from(self.of(self.me)?))
    }

    /// Creates an entry that refers to the memory of `holder`.
    fn entry(&self, holder: Rank, tag: u32, index: u32, detail: u32) -> Entry {
        match self.distance(holder) {
            Some(distance) => Entry { tag, distance: distance as u32, index, detail },
            None => Entry { tag: tag | flags::REMOTE, distance: holder.0, index, detail },
        }
    }

    fn written_by(&self, writer: Rank) -> u32 {
        self.of(writer).map_or(flags::FROM_NETWORK, |_| 0)
    }
}

impl Entry {
    /// Creates a lane's entry in the directory. `distance` is where the lane's peers start, `index`
    /// is their number, and `detail` is the length of the body that follows them.
    pub(super) fn lane(start: usize, peers: usize, body: usize) -> Self {
        Self { tag: 0, distance: start as u32, index: peers as u32, detail: body as u32 }
    }

    /// Creates the entry of a peer with which the prologue exchanges progress words and
    /// fingerprints. `index` is the peer's rank, and `detail` is the table's own rank.
    pub(super) fn peer(local_ranks: &LocalRanks, peer: Rank, tag: u32) -> Self {
        local_ranks.entry(peer, tag, peer.0, local_ranks.me.0)
    }

    /// Creates the entry of a place. `index` is the place's part or slot, and `detail` is the
    /// piece, which determines the length.
    pub(super) fn place(local_ranks: &LocalRanks, place: Place, piece: u32, pieces: u32) -> Self {
        let index = if place.area.is_callers() { place.chunk / pieces } else { place.chunk };
        local_ranks.entry(place.rank, place.area as u32, index, piece)
    }

    /// Creates the entry of the counter that `lane` of `writer` raises in the memory of `holder`.
    /// `index` is the writer, and `detail` is the step that is signalled or waited for.
    pub(super) fn counter(
        local_ranks: &LocalRanks,
        holder: Rank,
        (writer, lane, step): (Rank, LaneId, StepId),
        when: u32,
    ) -> Self {
        let tag = EntryKind::Counter as u32 | when | lane.0 << flags::LANE_SHIFT;
        local_ranks.entry(holder, tag | local_ranks.written_by(writer), writer.0, step.0)
    }

    /// Creates the entry that checks a peer's fingerprint at the end of a call. `index` is the
    /// peer.
    pub(super) fn agree_last(local_ranks: &LocalRanks, peer: Rank) -> Self {
        let tag = EntryKind::Agree as u32 | flags::LAST_TILE | local_ranks.written_by(peer);
        Self { tag, distance: 0, index: peer.0, detail: 0 }
    }

    /// Creates the header of a stage. The lower and upper halves of `distance` count the waits and
    /// the signals. `index` counts the moves, and the halves of `detail` count each move's sources
    /// and destinations.
    pub fn header(stage: &Stage) -> Self {
        let bit = |is_set: bool, bit: u32| if is_set { bit } else { 0 };
        let tag = EntryKind::Header as u32
            | bit(stage.has_barrier, flags::BARRIER)
            | bit(stage.fences, flags::FENCES)
            | bit(stage.only_credits, flags::ONLY_CREDITS)
            | bit(stage.flushes, flags::FLUSHES)
            | bit(stage.posts_moves, flags::POSTS_MOVES)
            | bit(stage.posts_signals, flags::POSTS_SIGNALS)
            | bit(stage.receives, flags::RECEIVES)
            | stage.shape.map_or(0, |shape| shape.code()) << flags::SHAPE_SHIFT;
        Self {
            tag,
            distance: stage.waits | stage.signals << 16,
            index: stage.moves,
            detail: stage.sources | stage.destinations << 16,
        }
    }
}
