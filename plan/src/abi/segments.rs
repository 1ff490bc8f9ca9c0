//! Several calls that run as one launch. Each of them is then a *segment* of the *fused* call.
//!
//! A *position* is one slice of one tile. Each segment is cut into chunks as a call of its own
//! would be, and gets as many consecutive positions as its chunks need:
//!
//! ```text
//!            tile 0              tile 1
//! blocks     | b0 | b1 | b2 | b3 | b0 | b1 | b2 | b3 |
//! segments   | 0  | 1            | 2  | 3       |
//! ```
//!
//! A block only ever waits for blocks at the same position, so the verifier's proof of the schedule
//! holds for each segment.

use bytemuck::{Pod, Zeroable};

use super::slicing::rounded;
use super::{RankProgram, Slicing, VECTOR_BYTES, Work};

/// The most segments in a launch. They have to fit in a kernel's 4 KiB of parameters.
pub const MAX_SEGMENTS: usize = 128;

/// One of the calls in a fused launch. The fields replace those of the [`Work`] with the same
/// names.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
#[allow(missing_docs, reason = "see `Work`")]
pub struct Segment {
    pub input: u64,
    pub output: u64,
    pub part_bytes: u32,
    pub chunk_bytes: u32,
}

impl Segment {
    /// Describes a call of `program` with the given addresses of its input and its output.
    pub fn new(program: &RankProgram, [input, output]: [u64; 2], part_bytes: u32) -> Self {
        let chunk_bytes = rounded(part_bytes.div_ceil(program.pieces).into()) as u32;
        Self { input, output, part_bytes, chunk_bytes }
    }

    /// Whether the aligned [entry point](super::entry_point) can run the segment.
    pub fn is_aligned(&self) -> bool {
        (self.input | self.output | u64::from(self.part_bytes)).is_multiple_of(VECTOR_BYTES)
    }

    /// The number of positions that the segment takes.
    pub fn positions(&self, slice_bytes: u32) -> u32 {
        self.chunk_bytes.div_ceil(slice_bytes)
    }
}

/// The argument of a kernel that [takes segments](super::KernelSpec::has_segments).
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct FusedLaunch {
    /// What all segments share. The fields that a [`Segment`] replaces are zero.
    pub work: Work,
    /// The first position of each segment. Unused entries have the greatest number.
    pub starts: [u32; MAX_SEGMENTS],
    /// The segments.
    pub segments: [Segment; MAX_SEGMENTS],
}

const _: () = assert!(size_of::<FusedLaunch>() <= 4096);

impl FusedLaunch {
    /// Puts the parameters together. `work` must have the [slicing](Slicing::of_segments) of these
    /// segments.
    pub fn new(work: Work, segments: &[Segment]) -> Self {
        let work = Work { input: 0, output: 0, part_bytes: 0, chunk_bytes: 0, ..work };
        let mut launch = Self { work, starts: [u32::MAX; MAX_SEGMENTS], ..Zeroable::zeroed() };
        launch.segments[..segments.len()].copy_from_slice(segments);
        let mut position = 0;
        for (start, segment) in launch.starts.iter_mut().zip(segments) {
            *start = position;
            position += segment.positions(work.slice_bytes);
        }
        launch
    }
}

impl Slicing {
    /// Turns the slicing of one call that is as long as all `segments` together into theirs.
    /// Returns `None` if that gives too many tiles.
    pub fn of_segments(self, program: &RankProgram, segments: &[Segment]) -> Option<Self> {
        let longest = segments.iter().map(|segment| segment.chunk_bytes).max()?;
        let slice_bytes = self.slice_bytes.min(longest);
        let positions: u32 = segments.iter().map(|segment| segment.positions(slice_bytes)).sum();
        let tiles = positions.div_ceil(self.slices);
        let padded_bytes = slice_bytes.into();
        Self { slice_bytes, padded_bytes, tiles, ..self }.if_flags_differ(program)
    }
}
