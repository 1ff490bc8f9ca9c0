//! The memory of a routing, and what kernels are told about it.
//!
//! ```text
//! | choices | rows | counts | peers' rows | weights |
//! ```
//!
//! The first, the second and the last table have an item for each token of each rank, up to the
//! capacity. All ranks have the same choices and weights, but their own rows and counts.
//!
//! - *Choices* are 16 bits wide, and hold an expert's number plus one, or zero for none. A token's
//!   choices are padded to whole *groups* of 8.
//! - *Rows* hold a row of this rank's routed operands plus one, or zero for none. A token has one
//!   for the rank, or one for each of its padded choices.
//! - *Counts* hold the number of rows in each *bin*. A bin is one of the rank's experts, or the
//!   whole rank if that has only one row for a token.
//! - *Peers' rows* let a rank address the rows of other ranks, and exist only if those have one row for
//!   a token. Each rank has a word here for every 4 tokens. Its lowest bits say which of those tokens
//!   the rank gets, and the other bits hold the number of rows that the rank has before them.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use serde::Serialize;

use super::entry::{Entry, flags};
use crate::{
    Experts, MAX_CHOICES, MAX_DIRECTLY_ROUTED_RANKS, Presence, Rank, RankRange, RowFor, Schedule,
};

/// The number of choices that a thread reads at once.
pub const CHOICE_GROUP: u32 = 8;

/// A group of choices that starts with this stands for a choice of an expert that does not exist.
/// The group's last 8 bytes hold that choice, so that every rank can report it.
pub const BAD_CHOICE: u32 = 0xffff;

/// The number of tokens that share a word in the table of peers' rows.
pub const TOKENS_IN_WORD: u32 = 4;

/// A kernel keeps a bit for each token of a slice in one word.
pub const MAX_SLICE_TOKENS: u64 = 32;

/// Kernels number the choices of all tokens, and the rows of an operand, with 32 bits.
const MAX_ITEMS: u64 = 1 << 28;

/// Where the tables of a routing lie. The ranges count words of 32 bits.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs, reason = "the module's comment describes the tables")]
pub struct RoutingLayout {
    pub experts: Experts,
    pub ranks: u32,
    pub choices: Range<usize>,
    pub rows: Range<usize>,
    pub counts: Range<usize>,
    pub peer_rows: Range<usize>,
    pub weights: Range<usize>,
}

impl RoutingLayout {
    /// Fails if the experts cannot be routed among so many ranks.
    pub fn new(experts: Experts, ranks: u32) -> Result<Self, String> {
        let Experts { count, choices, capacity, row_for } = experts;
        if count == 0 || count >= BAD_CHOICE || !count.is_multiple_of(ranks) {
            return Err(format!(
                "the number of experts must be a multiple of the {ranks} ranks, from {ranks} to \
                 {}, and not {count}",
                BAD_CHOICE - 1
            ));
        }
        if !(1..=MAX_CHOICES).contains(&choices) {
            return Err(format!("a token chooses 1 to {MAX_CHOICES} experts, not {choices}"));
        }
        let (tokens, width) = (ranks as usize * capacity as usize, padded(choices) as usize);
        let (bins, rows, weights) = match row_for {
            RowFor::Rank => (1, 1, 0),
            RowFor::Expert => ((count / ranks) as usize, width, choices as usize),
        };
        if tokens as u64 > MAX_ITEMS / width.max(bins) as u64 {
            return Err(format!("a capacity of {capacity} tokens is too large for these experts"));
        }
        let mut end = 0_usize;
        let is_direct = row_for == RowFor::Rank && ranks <= MAX_DIRECTLY_ROUTED_RANKS;
        let peers = if is_direct { ranks as usize } else { 0 };
        let peer_rows = peers * tokens.div_ceil(TOKENS_IN_WORD as usize);
        let [choices, rows, counts, peer_rows, weights] =
            [tokens * width / 2, tokens * rows, bins, peer_rows, tokens * weights].map(|words| {
                let start = end.next_multiple_of(4);
                end = start + words;
                start..end
            });
        Ok(Self { experts, ranks, choices, rows, counts, peer_rows, weights })
    }

    /// The number of words in the whole routing.
    pub fn words(&self) -> usize {
        self.weights.end
    }

    /// The most rows in a bin, which is the capacity of all ranks together.
    pub fn bin_rows(&self) -> u32 {
        self.ranks * self.experts.capacity
    }

    /// The most rows that a rank can get.
    pub fn most_rows(&self) -> usize {
        self.counts.len() * self.bin_rows() as usize
    }

    /// Describes a routing at `address` to a kernel, for a rank that has so many tokens and whose
    /// routed operands have so many rows.
    pub fn work(&self, address: u64, tokens: u32, rows: u32) -> RoutingWork {
        let start = |table: &Range<usize>| address + 4 * table.start as u64;
        let Experts { count, choices, capacity, row_for } = self.experts;
        let (row_width, bin_rows, scale_rows) = match row_for {
            RowFor::Rank => (1, rows, 1),
            RowFor::Expert => (padded(choices), self.bin_rows(), self.bin_rows()),
        };
        RoutingWork {
            choices: start(&self.choices),
            rows: start(&self.rows),
            counts: start(&self.counts),
            peer_rows: start(&self.peer_rows),
            weights: start(&self.weights),
            scales: 0,
            capacity,
            tokens,
            choice_count: choices,
            groups: choices.div_ceil(CHOICE_GROUP),
            row_width,
            own_experts: count / self.ranks,
            bins: self.counts.len() as u32,
            bin_rows,
            operand_rows: rows,
            scale_rows,
            is_weighted: 0,
            peers: if self.peer_rows.is_empty() { 0 } else { self.ranks },
        }
    }
}

fn padded(choices: u32) -> u32 {
    choices.next_multiple_of(CHOICE_GROUP)
}

/// What a kernel is told about a routing.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
#[allow(missing_docs, reason = "the addresses of the tables")]
pub struct RoutingWork {
    pub choices: u64,
    pub rows: u64,
    pub counts: u64,
    pub peer_rows: u64,
    pub weights: u64,
    /// The address of the scales of an output that has them.
    pub scales: u64,
    /// The most tokens of any rank.
    pub capacity: u32,
    /// The number of this rank's tokens.
    pub tokens: u32,
    /// The number of a token's choices, without padding.
    pub choice_count: u32,
    /// The number of a token's groups of choices.
    pub groups: u32,
    /// The number of items that a token has in the table of rows.
    pub row_width: u32,
    /// The number of experts on each rank.
    pub own_experts: u32,
    /// The number of bins.
    pub bins: u32,
    /// The number of rows that each bin has room for.
    pub bin_rows: u32,
    /// The number of rows in a routed operand.
    pub operand_rows: u32,
    /// The scales of so many consecutive rows form a matrix that is stored column by column.
    pub scale_rows: u32,
    /// Whether the table of weights has been filled. Otherwise every weight is one.
    pub is_weighted: u32,
    /// The number of ranks whose part of the table of peers' rows is filled.
    pub peers: u32,
}

/// What one launch of the [routing kernel](super::KernelKind::Routing) does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum RoutingPhase {
    /// Writes this rank's part of the table of choices.
    Choices,
    /// Writes this rank's part of the table of weights.
    Weights,
    /// Fills the tables of rows and of counts, from all ranks' choices.
    Rows,
}

/// How an [`Entry`] for a place of a routed program also holds the place's [`Presence`]. The home
/// lies above the part or the slot, and the first and the last rank lie above the piece.
pub struct RoutedEntry;

impl RoutedEntry {
    /// The width of a rank's field.
    pub const RANK_BITS: u32 = 10;
    /// The position of the home in [`Entry::index`].
    pub const HOME_SHIFT: u32 = Self::LAST_SHIFT;
    /// The position of the first rank in [`Entry::detail`].
    pub const FIRST_SHIFT: u32 = Self::LAST_SHIFT - Self::RANK_BITS;
    /// The position of the last rank in [`Entry::detail`]. If the last rank is less than the first,
    /// the place holds all tokens.
    pub const LAST_SHIFT: u32 = flags::TYPED_SHIFT - Self::RANK_BITS;

    pub(crate) fn check_limits(schedule: &Schedule) -> Result<(), String> {
        let limits = [
            (schedule.collective.ranks, Self::RANK_BITS, "ranks"),
            (schedule.pieces, Self::FIRST_SHIFT, "chunks in a part"),
            (schedule.scratch.slots.into_iter().fold(0, u32::max), Self::HOME_SHIFT, "slots"),
        ];
        match limits.into_iter().find(|&(number, bits, _)| number > 1 << bits) {
            Some((_, bits, what)) => {
                Err(format!("a routed collective has at most {} {what}", 1 << bits))
            }
            None => Ok(()),
        }
    }

    pub(super) fn add(entry: &mut Entry, Presence { home, routed_to }: Presence) {
        let (first, last) = routed_to.map_or((1, 0), |it| (it.first.0, it.last.0));
        entry.index |= home.0 << Self::HOME_SHIFT;
        entry.detail |= first << Self::FIRST_SHIFT | last << Self::LAST_SHIFT;
    }

    /// Undoes [`Self::add`].
    pub(super) fn take(entry: &mut Entry) -> Presence {
        let take = |word: &mut u32, shift: u32| {
            let rank = *word >> shift & ((1 << Self::RANK_BITS) - 1);
            *word ^= rank << shift;
            Rank(rank)
        };
        let home = take(&mut entry.index, Self::HOME_SHIFT);
        let [first, last] =
            [Self::FIRST_SHIFT, Self::LAST_SHIFT].map(|shift| take(&mut entry.detail, shift));
        Presence { home, routed_to: (first <= last).then_some(RankRange { first, last }) }
    }
}

/// The stages that one launch of a routed program runs.
///
/// A call can be *split* into two launches. The first ends in the last tile, before each lane's
/// first step that needs anything from another lane. The second does the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Stages {
    /// The call is not split.
    All,
    /// The first launch.
    Sending,
    /// The second launch.
    Receiving,
}
