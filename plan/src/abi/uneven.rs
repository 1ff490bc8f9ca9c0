//! The memory that describes an [uneven](crate::Lengths) call to its kernel.
//!
//! ```text
//! | summary | addresses of inputs | addresses of outputs | given | expected | gathered |
//! ```
//!
//! This *table of counts* consists of 64-bit words. The four lists in the middle each have room for
//! a word for each rank. *Given* are the counts that this rank's host has passed for its inputs,
//! and *expected* those for its outputs. *Gathered* are the counts of all ranks' inputs.
//!
//! A call takes as many tiles as its longest part needs, and each part is spread evenly over all
//! tiles and blocks. An element's tile and block then depend only on its offset, on its part's
//! count and on the longest count, so slices still line up.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::Work;
use crate::Schedule;

/// The most words that one launch of the counts kernel copies from the host.
pub const WORDS_IN_LAUNCH: usize = 256;

/// The start of a table of counts. It is all that a block reads before its first tile.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct CountsSummary {
    /// The bytes for each unit of a count. This is zero if a count is wrong, so that nothing moves.
    pub unit_bytes: u64,
    /// The number of tiles.
    pub tiles: u32,
    /// A [`Failure`](super::Failure) that the call has to report, or zero.
    pub failure: u32,
    /// The value for [`Status::call`](super::Status::call).
    pub value: u64,
    /// The value for [`Status::peer`](super::Status::peer).
    pub peer: u32,
    /// The value for [`Status::entry`](super::Status::entry).
    pub limit: u32,
}

/// Where the lists of a table of counts lie. The ranges count words.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the module's comment describes the lists")]
pub struct CountsLayout {
    pub inputs: Range<usize>,
    pub outputs: Range<usize>,
    pub given: Range<usize>,
    pub expected: Range<usize>,
    pub gathered: Range<usize>,
}

impl CountsLayout {
    /// The number of words in a [`CountsSummary`].
    pub const SUMMARY: usize = size_of::<CountsSummary>() / 8;

    /// Each rank adds `gathered` counts to the last list.
    pub fn new(ranks: u32, gathered: usize) -> Self {
        let mut end = Self::SUMMARY;
        let [inputs, outputs, given, expected, gathered] = [1, 1, 1, 1, gathered].map(|words| {
            end += words * ranks as usize;
            end - words * ranks as usize..end
        });
        Self { inputs, outputs, given, expected, gathered }
    }
}

/// What one launch of the [counts kernel](super::KernelKind::Counts) does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum CountsPhase {
    /// Copies words from the launch's parameters into the table.
    Copy,
    /// Checks the gathered counts against those that the host expects, and writes the summary.
    Compare,
    /// Checks the gathered counts against the buffers, and writes the summary and the addresses of
    /// parts that follow each other without gaps.
    Pack,
}

/// This rank's input or output, for the counts kernel.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct CountedBuffer {
    /// The address of the first part, if the parts are packed.
    pub address: u64,
    /// The number of units that the buffer has room for, if the parts are packed.
    pub room: u32,
    /// The number of parts.
    pub parts: u32,
    /// The position of the first part's count among the gathered counts.
    pub first: u32,
    /// The distance between the positions of consecutive parts' counts.
    pub step: u32,
}

/// The argument of the [counts kernel](super::KernelKind::Counts).
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CountsLaunch {
    /// The kernel uses the table, the counts, the number of ranks and the call's slicing.
    pub work: Work,
    /// The input and the output.
    pub buffers: [CountedBuffer; 2],
    /// The bytes for each unit of a count.
    pub unit_bytes: u64,
    /// The greatest count that is allowed.
    pub capacity: u64,
    /// The address to which the counts of this rank's outputs are written, or zero.
    pub received: u64,
    /// The [`CountsPhase`].
    pub phase: u32,
    /// The rank that runs the kernel.
    pub rank: u32,
    /// Whether all ranks have to give the same counts.
    pub are_shared: u32,
    /// Padding.
    pub unused: u32,
    /// The position in the table of the first word to copy.
    pub first_word: u32,
    /// The number of words to copy.
    pub word_count: u32,
    /// The words to copy.
    pub words: [u64; WORDS_IN_LAUNCH],
}

/// How an entry for a place of an uneven program also names the place's count. In place of the
/// piece, [`Entry::detail`](super::Entry::detail) has the piece plus the count's number times the
/// number of pieces.
pub struct UnevenEntry;

impl UnevenEntry {
    pub(crate) fn check_limits(schedule: &Schedule) -> Result<(), String> {
        let collective = &schedule.collective;
        let counts = u64::from(collective.input_parts()) * u64::from(collective.output_parts());
        match counts.saturating_mul(schedule.pieces.into()) <= u32::MAX.into() {
            true => Ok(()),
            false => Err(format!("its {counts} counts have more than 2^32 chunks together")),
        }
    }

    /// `carried` is a chunk of an input that the move carries.
    pub(super) fn detail(schedule: &Schedule, carried: crate::Place, piece: u32) -> u32 {
        let numbers = schedule.collective.count_numbers(carried.area, carried.rank);
        let number = numbers.expect("it is uneven").of(carried.chunk / schedule.pieces);
        number as u32 * schedule.pieces + piece
    }
}
