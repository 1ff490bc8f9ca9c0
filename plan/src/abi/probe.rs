//! The *probe* is a short kernel that tries every path between the ranks of a domain, before any of
//! a user's data takes that path.

use bytemuck::{Pod, Zeroable};

use super::{MIN_THREADS, Work};

/// The argument of the probe.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ProbeLaunch {
    /// `workspace` is the address of this rank's [`ProbeSlot`]s, of which there are `ranks`, one
    /// for each rank of the domain. The first multicast address is that of the slots, or zero.
    /// `timeout_ns` is the deadline for the exchange of lines.
    pub work: Work,
    /// This rank's position in its domain.
    pub local_rank: u64,
}

impl ProbeLaunch {
    /// The number of peers that one block tries. Eight threads store each line.
    pub const PEERS_IN_BLOCK: u32 = MIN_THREADS / 8;
    /// The number of lines that two ranks pass back and forth.
    pub const ROUNDS: u64 = 16;
}

/// The memory through which a rank tries one peer.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ProbeSlot {
    /// The peer stores the number of a round in all these words at once.
    pub line: [u64; 16],
    /// Words that the host has written, for the peer to read and for the switch to add up.
    pub offered: [u32; 4],
    /// What this rank has read of the peer's `offered` words.
    pub read: [u32; 4],
    /// The peer's `offered` words, as the switch has multicast them.
    pub multicast: [u32; 4],
    /// In a rank's slot for itself, the switch's sum of all ranks' `offered` words.
    pub sum: [u32; 4],
    /// Has a word that is not zero if this rank has seen a line that held two different rounds.
    pub splits: [u64; 8],
}
