//! The ring buffers through which kernels hand puts, gets and signals to a proxy thread on the
//! host. Each request is a *descriptor*, which the proxy *retires* when it has finished with it.
//! With GDAKI, the kernel retires them itself (see `queue`).
//!
//! ```text
//! | count of retired descriptors, in its own cache line | descriptor | descriptor | ... |
//! ```
//!
//! A *context* is a proxy with its own connections. Each block of a launch has a ring for each
//! context, and uses one of those rings. The block leaves the ring empty when it ends, so the count
//! of retired descriptors also says where the next launch starts writing.

use bytemuck::{Pod, Zeroable};

use crate::{MAX_RANKS, Rank};

/// What a descriptor asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
pub enum Request {
    /// Does nothing, and only occupies a slot of the ring.
    Nothing,
    /// Copies local bytes to the peer.
    Put,
    /// Copies the peer's bytes to local memory.
    Get,
    /// Writes a word on the peer. The write may be delayed, and is not ordered with other requests.
    Store,
    /// Writes a word on the peer, after the ring's earlier requests have finished and the ring's
    /// puts to that peer are visible there.
    Signal,
}

/// One request to the proxy. A kernel writes `stamp` last, which tells the proxy that the rest is
/// valid.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Descriptor {
    /// The local address of a put or a get, or the value of a store or a signal.
    pub local: u64,
    /// The offset in the peer's memory region. The bits from [`Descriptor::PEER_SHIFT`] up hold the
    /// peer's rank.
    pub remote: u64,
    /// The length in the lower half, and the number of the peer's memory region in the upper half.
    pub extent: u64,
    /// The [`Request`] in the lower half. The upper half is the descriptor's number, counted from
    /// 1.
    pub stamp: u64,
}

impl Descriptor {
    /// The position of the peer's rank in [`Descriptor::remote`].
    pub const PEER_SHIFT: u64 = 64 - MAX_RANKS.ilog2() as u64;
    /// The number of the memory region that holds the counters and the network's scratch.
    pub const WORKSPACE: u32 = 0;

    /// The value of the field [`remote`](field@Self::remote) for an offset on a peer.
    pub fn remote(peer: Rank, offset: u64) -> u64 {
        u64::from(peer.0) << Self::PEER_SHIFT | offset
    }
}

/// The layout of a ring.
pub struct Ring;

impl Ring {
    /// The byte offset of the first descriptor in a ring.
    pub const DESCRIPTORS: u64 = 128;
    /// The number of descriptors, which is a power of two.
    pub const SLOTS: u32 = 1024;
    /// The distance in bytes from one ring to the next.
    pub const BYTES: u64 = Self::DESCRIPTORS + Self::SLOTS as u64 * size_of::<Descriptor>() as u64;
    /// The most descriptors that a lane's stages post before they wait for the ring to be empty.
    pub const BURST: u32 = 768;
    /// The most peers for which a kernel's prologue posts at once. Two such batches and a
    /// [burst](Self::BURST) fill a ring.
    pub const PEERS_IN_BATCH: u32 = (Self::SLOTS - Self::BURST) / 2;
}
