//! How a call's elements are divided among chunks, tiles and blocks.
//!
//! ```text
//! part   |<------------------------- count elements ------------------------>|
//! chunks |<-------- piece 0 -------->|<-------- piece 1 -------->|<- piece 2 >| clipped
//! tiles  |<- tile 0 -->|<- tile 1 -->|
//! slices | b0 | b1 | b2| b0 | b1 | b2|
//! ```
//!
//! An element's tile and block depend only on the element's offset in its chunk, and on values that
//! all ranks share. Block `b` of a lane therefore only ever waits for block `b` of another lane.

use super::{Format, RankProgram, Workspace};
use crate::Area;

/// The width of a thread's memory accesses. The lengths of chunks and slices are multiples of it.
pub const VECTOR_BYTES: u64 = 16;

/// Kernels index a slice with 32 bits.
const MAX_SLICE_BYTES: u64 = 1 << 29;

/// Slots start on a cache line, because a flag must always have the same position in its line.
const SLOT_ALIGNMENT: u64 = 128;

/// The division of one call's buffers into chunks, tiles and slices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slicing {
    /// The length of a part.
    pub part_bytes: u64,
    /// The length of a chunk, unless the end of the part cuts it short.
    pub chunk_bytes: u64,
    /// The length of a slice, which is one block's share of one tile of a chunk. The end of the
    /// chunk can cut a slice short.
    pub slice_bytes: u32,
    /// The number of blocks that share each lane.
    pub slices: u32,
    /// The number of tiles.
    pub tiles: u32,
}

impl Slicing {
    /// Divides a call among at most `clusters` clusters of `cluster` blocks for each lane. Slices
    /// are as close to `slice_bytes` as the scratch allows. A typed program has a `granule`, and
    /// its chunks and slices are multiples of that many bytes.
    ///
    /// Returns `None` if the scratch cannot hold even one vector for each slot, or if the call has
    /// so many tiles that the values of its flags would repeat.
    pub fn new(
        program: &RankProgram,
        workspace: &Workspace,
        part_bytes: u64,
        (clusters, cluster): (u32, u32),
        slice_bytes: u64,
        granule: Option<u64>,
    ) -> Option<Self> {
        // Longer lengths are rounded to whole cache lines, so that no two blocks share a line.
        let round = |bytes: u64| {
            let unit = if bytes >= 1024 { SLOT_ALIGNMENT } else { VECTOR_BYTES };
            bytes.max(1).next_multiple_of(granule.unwrap_or(unit))
        };
        let chunk_bytes = round(part_bytes.div_ceil(program.pieces.into()));
        let cluster = u64::from(cluster);
        let mut clusters = u64::from(clusters)
            .clamp(1, chunk_bytes.div_ceil(granule.unwrap_or(VECTOR_BYTES) * cluster));
        let (slices, room) = loop {
            let room = largest_slice(program, workspace, clusters * cluster);
            match room - granule.map_or(0, |granule| room % granule) {
                0 if clusters == 1 => return None,
                0 => clusters /= 2,
                room => break (clusters * cluster, room),
            }
        };
        let limit = room.min(round(slice_bytes.min(MAX_SLICE_BYTES)));
        let tiles = chunk_bytes.div_ceil(slices * limit);
        let slice_bytes = round(chunk_bytes.div_ceil(tiles * slices)).min(limit);
        let tiles = chunk_bytes.div_ceil(slices * slice_bytes);

        let has_flags =
            [Area::Packets, Area::Lines].iter().any(|&area| program.scratch.slots_of(area) > 0);
        let most_ticks = if has_flags { Workspace::ERA_TICKS } else { u64::MAX };
        (tiles * u64::from(program.steps) <= most_ticks).then_some(())?;
        Some(Self {
            part_bytes,
            chunk_bytes,
            slice_bytes: slice_bytes as u32,
            slices: slices as u32,
            tiles: tiles.try_into().ok()?,
        })
    }

    /// If a part is not a whole number of vectors, returns the position in its chunk of the slice
    /// in which the part ends. All other slices are whole vectors.
    pub fn odd_slice(&self) -> Option<u32> {
        let position = self.part_bytes % self.chunk_bytes / u64::from(self.slice_bytes);
        (!self.part_bytes.is_multiple_of(VECTOR_BYTES)).then_some(position as u32)
    }

    /// Returns the distance in bytes between consecutive slots of `area`.
    pub fn slot_bytes(&self, program: &RankProgram, area: Area) -> u64 {
        let (data, stored) = Format::of(area).unit_bytes();
        ((u64::from(self.slice_bytes) * widening(program)).div_ceil(data) * stored)
            .next_multiple_of(SLOT_ALIGNMENT)
    }
}

/// Returns the longest slice for which every area of the scratch can hold all its slots.
fn largest_slice(program: &RankProgram, workspace: &Workspace, slices: u64) -> u64 {
    let room = |(area, slots): (Area, u32)| {
        let copies = u64::from(slots) * slices * u64::from(program.scratch.depth);
        let slot_bytes = workspace.area_bytes(area).checked_div(copies)?;
        let (data, stored) = Format::of(area).unit_bytes();
        Some(slot_bytes / SLOT_ALIGNMENT * SLOT_ALIGNMENT / stored * data / widening(program))
    };
    let areas = Area::STAGING.into_iter().zip(program.scratch.slots);
    let bytes = areas.filter_map(room).fold(MAX_SLICE_BYTES, u64::min);
    let unit = if bytes >= 1024 { SLOT_ALIGNMENT } else { VECTOR_BYTES };
    bytes / unit * unit
}

/// The factor by which the data in a slot can be longer than a nominal slice.
fn widening(program: &RankProgram) -> u64 {
    1 + u64::from(program.demands.is_some_and(|demands| demands.has_wide_slots))
}
