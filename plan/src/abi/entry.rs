//! The rows of a rank's table.
//!
//! A table is a directory with one entry for each lane, then each lane's peers and body. A body is
//! a list of stages: a header, its waits, the places of its moves, and its signals. Ranks are
//! stored as distances, since all ranks' windows are mapped at a constant stride, so a table holds
//! no address.

use bytemuck::{Pod, Zeroable};

use super::Stage;
use crate::{Area, LaneId, Place, Rank, StepId};

/// A kernel turns this many entries into addresses at a time. No stage crosses such a page.
pub const PAGE_ENTRIES: usize = 2048;

/// What an entry of a body describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum EntryKind {
    /// A chunk of the input.
    Input = Area::Input as u32,
    /// A chunk of the output.
    Output = Area::Output as u32,
    /// A slot of bare scratch.
    Scratch = Area::Scratch as u32,
    /// A slot of packets.
    Packets = Area::Packets as u32,
    /// A slot of lines.
    Lines = Area::Lines as u32,
    /// A counter to wait for or to raise.
    Counter,
    /// A peer's fingerprint to wait for.
    Agree,
    /// The start of a stage.
    Header,
}

/// The bits of [`Entry::tag`].
pub mod flags {
    /// Where the [`super::EntryKind`] is.
    pub const KIND: u32 = 0x7;

    /// On a move's first source: the move completes a reduction.
    pub const COMPLETES: u32 = 1 << 3;
    /// On a move's first source: where its one bare source belongs among the flagged ones.
    pub const BARE_POSITION_SHIFT: u32 = 8;

    /// On a counter or an agreement: only in the last tile.
    pub const LAST_TILE: u32 = 1 << 3;
    /// On a counter: wait for the value of `depth` tiles ago, if there was such a tile.
    pub const AWAITS_CREDIT: u32 = 1 << 4;
    /// On a counter: raise it only if there is a tile `depth` later.
    pub const GIVES_CREDIT: u32 = 1 << 5;
    /// Where a counter's lane is.
    pub const LANE_SHIFT: u32 = 8;

    /// On a header: the block meets between the waits and the moves.
    pub const MEETS: u32 = 1 << 3;
    /// On a header: the signals publish data.
    pub const FENCES: u32 = 1 << 4;
    /// On a header: every signal is a credit.
    pub const ONLY_CREDITS: u32 = 1 << 5;
    /// On a header: the rest of the page is padding.
    pub const ENDS_PAGE: u32 = 1 << 6;
    /// Where a header's [`crate::abi::MoveShape::code`] is.
    pub const SHAPE_SHIFT: u32 = 8;

    /// On a peer: the lane agrees with it before its first step.
    pub const AGREE_FIRST: u32 = 1;
}

/// Sixteen bytes of a table. The constructors say what the words mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Entry {
    /// The kind and its [`flags`].
    pub tag: u32,
    /// The rank whose memory is meant, minus this rank, in two's complement.
    pub distance: u32,
    /// A part, a slot or a rank.
    pub index: u32,
    /// A piece, a step or a rank.
    pub detail: u32,
}

fn distance(from: Rank, to: Rank) -> u32 {
    to.0.wrapping_sub(from.0)
}

impl Entry {
    /// A directory entry: where a lane's peers start, how many it has, and the length of its body.
    pub(super) fn lane(start: usize, peers: usize, body: usize) -> Self {
        Self { tag: 0, distance: start as u32, index: peers as u32, detail: body as u32 }
    }

    /// A peer to exchange progress and fingerprints with: `index` is its rank and `detail` ours.
    pub(super) fn peer(me: Rank, peer: Rank, tag: u32) -> Self {
        Self { tag, distance: distance(me, peer), index: peer.0, detail: me.0 }
    }

    /// A place: `index` is its part or slot, and `detail` the piece that gives its length.
    pub(super) fn place(me: Rank, place: Place, piece: u32, pieces: u32) -> Self {
        let index = if place.area.is_callers() { place.chunk / pieces } else { place.chunk };
        Self { tag: place.area as u32, distance: distance(me, place.rank), index, detail: piece }
    }

    /// The counter on `holder` that `lane` of `writer` raises, at the value for `step`.
    pub(super) fn counter(
        me: Rank,
        holder: Rank,
        (writer, lane, step): (Rank, LaneId, StepId),
        when: u32,
    ) -> Self {
        let tag = EntryKind::Counter as u32 | when | lane.0 << flags::LANE_SHIFT;
        Self { tag, distance: distance(me, holder), index: writer.0, detail: step.0 }
    }

    /// The check of a peer's fingerprint at the end of a call.
    pub(super) fn agree_last(peer: Rank) -> Self {
        let tag = EntryKind::Agree as u32 | flags::LAST_TILE;
        Self { tag, distance: 0, index: peer.0, detail: 0 }
    }

    /// A stage's header: waits and signals share `distance`, sources and destinations `detail`.
    pub fn header(stage: &Stage) -> Self {
        let bit = |is_set: bool, bit: u32| if is_set { bit } else { 0 };
        let tag = EntryKind::Header as u32
            | bit(stage.meets, flags::MEETS)
            | bit(stage.fences, flags::FENCES)
            | bit(stage.only_credits, flags::ONLY_CREDITS)
            | stage.shape.map_or(0, |shape| shape.code()) << flags::SHAPE_SHIFT;
        Self {
            tag,
            distance: stage.waits | stage.signals << 16,
            index: stage.moves,
            detail: stage.sources | stage.destinations << 16,
        }
    }
}
