//! What a kernel needs in order to post to a NIC by itself, without a proxy.
//!
//! Such a kernel's [rings](super::Ring) are in the GPU's memory, and each starts with a
//! [`RingHeader`]. The kernel turns a descriptor into the *entries* of the NIC's queue to the peer,
//! and rings the queue's *doorbell*. The NIC answers each entry with a *completion*.

use bytemuck::{Pod, Zeroable};

/// Who hands a kernel's requests to the NIC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::EnumCount)]
pub enum Posting {
    /// A proxy thread on the host.
    #[default]
    Proxy,
    /// The kernel itself, in the format of mlx5 NICs.
    Mlx5,
}

/// The start of a ring whose kernel posts by itself.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct RingHeader {
    /// The address of the context's [`Queue`] for each rank.
    pub queues: u64,
    /// The address of the context's first [`ListedRegion`], which is the workspace.
    pub regions: u64,
    /// The offset of a byte in every rank's workspace that nothing reads.
    pub sink: u64,
}

/// The state of one connection, which all blocks of a context share. The counts never wrap.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Queue {
    /// The NIC's side of the connection, at the addresses that the GPU uses.
    pub nic: NicQueue,
    /// The address of a word that the host sets once the peer has finished.
    pub is_closed: u64,
    /// Set while a thread rings the doorbell and takes completions.
    pub lock: u64,
    /// The number of entries that threads have reserved.
    pub reserved: u64,
    /// The number of entries that the NIC has been told of.
    pub posted: u64,
    /// The number of entries whose completions have been taken.
    pub completed: u64,
    /// Once entry `n` has been written, word `n % DEPTH` holds `n + 1`.
    pub written: [u64; Queue::DEPTH],
}

impl Queue {
    /// The most entries that are in a queue at once.
    pub const DEPTH: usize = 128;
}

/// Where a NIC keeps a queue and its completions. Both sizes are powers of two.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct NicQueue {
    /// The NIC's number for the queue.
    pub number: u64,
    /// The address of the first slot for an entry.
    pub entries: u64,
    /// The number of those slots.
    pub entry_slots: u64,
    /// The address of the first slot for a completion.
    pub completions: u64,
    /// The number of those slots.
    pub completion_slots: u64,
    /// The address of the word from which the NIC learns how many entries there are.
    pub posted_record: u64,
    /// The address of the word from which the NIC learns how many completions have been taken.
    pub completed_record: u64,
    /// The address of the NIC's register that makes it look at the queue.
    pub doorbell: u64,
}

impl NicQueue {
    /// The size of a slot of either kind.
    pub const SLOT_BYTES: u64 = 64;
}

/// A node of the list of registered regions. The base and the token of each rank's copy follow it.
///
/// A token holds the key for puts in its upper half, and the key for all else in its lower half.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ListedRegion {
    /// The address of the next node, or zero.
    pub next: u64,
    /// The region's number, as a [descriptor](super::Descriptor) gives it.
    pub number: u64,
    /// The address of this rank's copy.
    pub address: u64,
    /// The length of each copy.
    pub bytes: u64,
    /// The token with which this rank's NIC accesses this rank's copy.
    pub local_token: u64,
}
