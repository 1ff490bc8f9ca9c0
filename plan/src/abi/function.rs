//! A *device function* runs a schedule inside a user's kernel. Each block of that kernel calls it
//! twice for every tile: once to send its slices, and once to receive.

use bytemuck::{Pod, Zeroable};

use super::encoder::TooWide;
use super::{KernelShape, RankProgram, Work};
use crate::{Registered, Verified};

/// A call whose buffers the host has chosen, as the device function takes it. The fields after
/// `work` and `first_receiving` are for the user's kernel, and count elements.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct BoundCall {
    /// What a kernel would be given.
    pub work: Work,
    /// The rank's [`RankProgram::first_receiving`].
    pub first_receiving: u64,
    /// The length of a part.
    pub count: u64,
    /// The length of a chunk, which is a multiple of `slice`.
    pub chunk: u64,
    /// The length of a slice.
    pub slice: u32,
    /// The number of chunks in a part.
    pub pieces: u32,
    /// The number of blocks that take part.
    pub blocks: u32,
    /// The number of tiles.
    pub tiles: u32,
}

/// Why a schedule cannot run as a device function.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message says what it means")]
pub enum NotCallable {
    #[error(
        "a device function needs plain buffers, as a peer could otherwise read a slice before the \
         kernel has computed it"
    )]
    NeedsWindows,
    #[error("a device function needs a schedule with one lane for each rank")]
    HasLanes,
    #[error("a device function cannot have types or formulas")]
    IsTyped,
    #[error(transparent)]
    TooWide(#[from] TooWide),
}

impl RankProgram {
    /// Checks that a block which has computed its own slices of a tile can run that tile.
    pub fn check_callable(&self) -> Result<(), NotCallable> {
        match self {
            _ if self.registered != Registered::NEITHER => Err(NotCallable::NeedsWindows),
            _ if self.widest > 1 => Err(NotCallable::HasLanes),
            _ if self.demands.is_some() => Err(NotCallable::IsTyped),
            _ => Ok(()),
        }
    }
}

/// Returns the shape of a device function that serves all ranks of a schedule, and the length of
/// their longest table.
pub fn function_shape(verified: &Verified) -> Result<(KernelShape, usize), NotCallable> {
    let schedule = verified.schedule();
    let (mut shape, mut entries) = (KernelShape::without_moves(), 0);
    for rank in schedule.symmetry.representatives(schedule.collective.ranks) {
        let program = RankProgram::new(verified, rank)?;
        program.check_callable()?;
        shape.include(&program.shape);
        entries = entries.max(program.table.len());
    }
    Ok((shape, entries))
}
