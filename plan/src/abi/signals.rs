//! The *signal kernel* makes a one-sided put, signal or wait that a stream cannot make by itself,
//! because the operation crosses the network or is part of a graph.
//!
//! A signal is a word that holds the number of signals so far. The host knows that number until the
//! kernel first takes part, and the kernel counts all later signals in the workspace.

use bytemuck::{Pod, Zeroable};

use super::Work;

/// The argument of the signal kernel, which runs as one warp.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct SignalLaunch {
    /// The kernel uses the network's ring, and what a failure needs.
    pub work: Work,
    /// The `local`, `remote` and `extent` of the [descriptor](super::Descriptor) of a put over the
    /// network, which comes first. They are zero if there is no put.
    pub put: [u64; 3],
    /// The address of the signal's word. For a signal over the network, this is the `remote` of its
    /// descriptor.
    pub word: u64,
    /// The address of the kernel's count of the signals that it has sent or has waited for.
    pub counter: u64,
    /// The number of signals that the host had counted before.
    pub base: u64,
    /// The number of signals to send or to wait for, which may be zero.
    pub count: u32,
    /// The other rank.
    pub peer: u32,
    /// Whether the kernel waits. Otherwise it sends.
    pub waits: u32,
    /// Whether the other rank is in another domain.
    pub is_remote: u32,
}
