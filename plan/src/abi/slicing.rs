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
//!
//! The slices of a typed program consist of whole [granules](Granule). If a chunk has far fewer
//! rows than its lane has blocks, several consecutive blocks *share* each row instead. They make
//! the same moves in the same order, and exchange their sums along the row through words in the
//! packet area.
//!
//! In a routed program, the blocks take the tokens of a tile in turn. A rank often has far fewer
//! tokens than the capacity, and they would otherwise all fall to its first blocks. If peers
//! address a routed operand, which pays only for many tokens, a slice has consecutive tokens
//! instead.

use super::routing::MAX_SLICE_TOKENS;
use super::typing::SPAN_BYTES_AS_LINES;
use super::{Format, RankProgram, SPAN_ELEMENTS, Workspace, flags};
use crate::Area;

/// The width of a thread's memory accesses. The lengths of chunks and slices are multiples of it.
pub const VECTOR_BYTES: u64 = 16;

/// Kernels index a slice with 32 bits.
const MAX_SLICE_BYTES: u64 = 1 << 29;

/// Slots start on a cache line, because a flag must always have the same position in its line.
const SLOT_ALIGNMENT: u64 = 128;

/// Kernels count the granules in all moves of a stage with 32 bits.
const MAX_SLICE_GRANULES: u64 = 1 << 20;

/// The bytes of the word that holds a span's total and its flag.
pub const SPAN_TOTAL_BYTES: u64 = 8;

/// The elements that no chunk and no tile of a typed call may cut. That is a row, or a span in a
/// call without rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Granule {
    /// The number of elements.
    pub elements: u64,
    /// The size of an element of the call's type.
    pub element_bytes: u64,
    /// Whether the call runs on GPUs. A kernel on the CPU cannot wait in the middle of a move, so
    /// its blocks share no rows.
    pub is_on_gpu: bool,
}

impl Granule {
    /// The granule's nominal length.
    pub fn bytes(self) -> u64 {
        self.elements * self.element_bytes
    }

    fn spans(self) -> u64 {
        self.elements.div_ceil(SPAN_ELEMENTS.into())
    }

    fn span_bytes(self) -> u64 {
        u64::from(SPAN_ELEMENTS) * self.element_bytes
    }

    /// The granule's nominal length, if it is padded to whole spans.
    fn padded_bytes(self) -> u64 {
        self.spans() * self.span_bytes()
    }

    /// The nominal length that a granule takes up in `area`.
    fn bytes_in(self, area: Area) -> u64 {
        typed_bytes_in(area, self.bytes(), self.padded_bytes())
    }
}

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
    /// The number of blocks that share each row, which is a power of two.
    pub sharers: u32,
    /// The length of a slice, if each granule is padded to whole spans.
    pub padded_bytes: u64,
}

impl Slicing {
    /// Divides a call among at most `clusters` clusters of `cluster` blocks for each lane. Slices
    /// are as close to `slice_bytes` as the scratch allows. A typed program has a `granule`.
    ///
    /// Returns `None` if the scratch cannot hold even one vector for each slot, or if the call has
    /// so many tiles that the values of its flags would repeat.
    pub fn new(
        program: &RankProgram,
        workspace: &Workspace,
        part_bytes: u64,
        (clusters, cluster): (u32, u32),
        slice_bytes: u64,
        granule: Option<Granule>,
    ) -> Option<Self> {
        let granule_bytes = granule.map(Granule::bytes);
        let round = |bytes: u64| {
            granule_bytes.map_or_else(|| rounded(bytes), |unit| bytes.max(1).next_multiple_of(unit))
        };
        let chunk_bytes = round(part_bytes.div_ceil(program.pieces.into()));
        let shared = granule.filter(|it| it.is_on_gpu && program.can_share_rows).and_then(|row| {
            let lengths = (part_bytes, chunk_bytes);
            Self::sharing_rows(program, workspace, lengths, (clusters, cluster), row)
        });
        if let Some(shared) = shared.filter(|it| u64::from(it.slice_bytes) <= slice_bytes) {
            return Some(shared);
        }

        let cluster = u64::from(cluster);
        let mut clusters = u64::from(clusters)
            .clamp(1, chunk_bytes.div_ceil(granule_bytes.unwrap_or(VECTOR_BYTES) * cluster));
        let (slices, room) = loop {
            match largest_slice(program, workspace, clusters * cluster, granule) {
                0 if clusters == 1 => return None,
                0 => clusters /= 2,
                room => break (clusters * cluster, room),
            }
        };
        let limit = room.min(round(slice_bytes.min(MAX_SLICE_BYTES)));
        let tiles = chunk_bytes.div_ceil(slices * limit);
        let slice_bytes = round(chunk_bytes.div_ceil(tiles * slices)).min(limit);
        let tiles = chunk_bytes.div_ceil(slices * slice_bytes);

        let slicing = Self {
            part_bytes,
            chunk_bytes,
            slice_bytes: slice_bytes as u32,
            slices: slices as u32,
            tiles: tiles.try_into().ok()?,
            sharers: 1,
            padded_bytes: granule
                .map_or(slice_bytes, |it| slice_bytes / it.bytes() * it.padded_bytes()),
        };
        slicing.if_flags_differ(program)
    }

    /// Divides a call among `blocks` blocks, in slices of exactly `slice_bytes`, of which a
    /// chunk has a whole number. If the scratch is too small, the error is the longest slice that
    /// fits. If the call has too many tiles, it is `None`.
    pub fn exact(
        program: &RankProgram,
        workspace: &Workspace,
        part_bytes: u64,
        (blocks, slice_bytes): (u32, u64),
    ) -> Result<Self, Option<u64>> {
        let in_chunk = part_bytes.div_ceil(program.pieces.into()).div_ceil(slice_bytes).max(1);
        // A block without data takes part too, so that it cannot start the next call early.
        let slices = u64::from(blocks);
        let room = largest_slice(program, workspace, slices, None);
        if slice_bytes > room {
            return Err(Some(room));
        }
        let slicing = Self {
            part_bytes,
            chunk_bytes: in_chunk * slice_bytes,
            slice_bytes: slice_bytes as u32,
            slices: slices as u32,
            tiles: in_chunk.div_ceil(slices).try_into().map_err(|_| None)?,
            sharers: 1,
            padded_bytes: slice_bytes,
        };
        slicing.if_flags_differ(program).ok_or(None)
    }

    /// Returns this slicing, unless it has so many tiles that the values of its flags would repeat.
    pub(super) fn if_flags_differ(self, program: &RankProgram) -> Option<Self> {
        let has_flags =
            [Area::Packets, Area::Lines].iter().any(|&area| program.scratch.slots_of(area) > 0);
        let ticks = u64::from(self.tiles) * u64::from(program.steps);
        (!has_flags || ticks <= Workspace::ERA_TICKS).then_some(self)
    }

    /// Makes one tile, in which each block has some spans of one row. Returns `None` if there are
    /// not enough blocks for that, or if the tile does not fit in the scratch.
    fn sharing_rows(
        program: &RankProgram,
        workspace: &Workspace,
        (part_bytes, chunk_bytes): (u64, u64),
        (clusters, cluster): (u32, u32),
        row: Granule,
    ) -> Option<Self> {
        let rows = chunk_bytes / row.bytes();
        let most = (u64::from(clusters * cluster) / rows).min(row.spans().next_power_of_two());
        let sharers = 1 << most.checked_ilog2().filter(|&log| log > 0)?;
        let slices = rows * sharers;
        let span = Granule { elements: SPAN_ELEMENTS.into(), ..row };
        let slice_bytes = row.spans().div_ceil(sharers) * row.span_bytes();
        (slices.is_multiple_of(cluster.into())
            && slice_bytes <= largest_slice(program, workspace, slices, Some(span)))
        .then_some(())?;
        let slicing = Self {
            part_bytes,
            chunk_bytes,
            slice_bytes: slice_bytes as u32,
            slices: slices as u32,
            tiles: 1,
            sharers: sharers as u32,
            padded_bytes: slice_bytes,
        };
        let reductions = u64::from(program.row_reductions);
        let totals = u64::from(program.widest) * rows * reductions * row.spans();
        let end = slicing.span_totals(program) + totals * SPAN_TOTAL_BYTES;
        let can_be_numbered = reductions <= u64::from(u32::MAX >> flags::ROW_REDUCTIONS_SHIFT);
        (can_be_numbered && end <= workspace.area_bytes(Area::Packets)).then_some(slicing)
    }

    /// The offset in the packet area of the words through which blocks that share a row exchange
    /// their totals. Each row of each lane has a word for every span and every reduction.
    pub fn span_totals(&self, program: &RankProgram) -> u64 {
        let slots = program.scratch.slots_of(Area::Packets) * program.scratch.depth;
        u64::from(slots) * u64::from(self.slices) * self.slot_bytes(program, Area::Packets)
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
        let bytes = match program.demands {
            Some(_) => typed_bytes_in(area, self.slice_bytes.into(), self.padded_bytes),
            None => self.slice_bytes.into(),
        };
        ((bytes * widening(program)).div_ceil(data) * stored).next_multiple_of(SLOT_ALIGNMENT)
    }
}

/// The nominal length that data takes up in an area of a typed program, whose packets and lines are
/// stored as whole spans.
fn typed_bytes_in(area: Area, bytes: u64, padded_bytes: u64) -> u64 {
    match area {
        Area::Packets => padded_bytes,
        Area::Lines => padded_bytes / u64::from(2 * SPAN_ELEMENTS) * SPAN_BYTES_AS_LINES,
        _ => bytes,
    }
}

/// Rounds the length of a chunk or a slice up. Longer ones get whole cache lines, so that no two
/// blocks share a line.
pub(super) fn rounded(bytes: u64) -> u64 {
    bytes.max(1).next_multiple_of(if bytes >= 1024 { SLOT_ALIGNMENT } else { VECTOR_BYTES })
}

/// Returns the longest slice for which every area of the scratch can hold all its slots.
fn largest_slice(
    program: &RankProgram,
    workspace: &Workspace,
    slices: u64,
    granule: Option<Granule>,
) -> u64 {
    let room = |(area, slots): (Area, u32)| {
        let copies = u64::from(slots) * slices * u64::from(program.scratch.depth);
        let slot_bytes = workspace.area_bytes(area).checked_div(copies)?;
        let (data, stored) = Format::of(area).unit_bytes();
        let bytes =
            slot_bytes / SLOT_ALIGNMENT * SLOT_ALIGNMENT / stored * data / widening(program);
        Some(granule.map_or(bytes, |it| bytes / it.bytes_in(area) * it.bytes()))
    };
    let areas = Area::STAGING.into_iter().zip(program.scratch.slots);
    let bytes = areas.filter_map(room).fold(MAX_SLICE_BYTES, u64::min);
    let is_routed = program.shape.is_routed();
    let most_granules = if is_routed { MAX_SLICE_TOKENS } else { MAX_SLICE_GRANULES };
    match granule.map(Granule::bytes) {
        Some(unit) => (bytes / unit).min(most_granules) * unit,
        None if bytes >= 1024 => bytes / SLOT_ALIGNMENT * SLOT_ALIGNMENT,
        None => bytes / VECTOR_BYTES * VECTOR_BYTES,
    }
}

/// The factor by which the data in a slot can be longer than a nominal slice.
fn widening(program: &RankProgram) -> u64 {
    1 + u64::from(program.demands.is_some_and(|demands| demands.has_wide_slots))
}
