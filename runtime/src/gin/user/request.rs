//! What a program's kernels can ask of their proxy, and how the proxy learns of it.

use hocket_plan::Rank;
use serde::{Deserialize, Serialize};

/// Names the queue in which kernels leave one context's requests for one peer.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the type is documented")]
pub struct QueueId {
    pub context: u32,
    pub peer: Rank,
}

/// A byte of a window, on whichever rank the request says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowByte {
    /// The window's number.
    pub window: u32,
    /// The offset in the window.
    pub offset: u64,
}

/// The data that a request moves, which is at most 1 GiB.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each has a source, a destination and a length")]
pub enum Transfer {
    /// Copies to the peer.
    Put { from: WindowByte, to: WindowByte, bytes: u64 },
    /// Writes the first bytes of a word on the peer.
    Value { value: u64, to: WindowByte, bytes: u64 },
    /// Copies from the peer.
    Get { from: WindowByte, to: WindowByte, bytes: u64 },
}

/// The word to which a signal adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SignalWord {
    /// One of the context's own signals.
    Numbered(u32),
    /// A word in a window.
    InWindow(WindowByte),
}

/// A signal, which adds a value to a word on the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the type is documented")]
pub struct Addition {
    pub word: SignalWord,
    pub value: u64,
}

/// One request of a kernel.
#[derive(Clone, Copy, Debug, Default)]
pub struct UserRequest {
    /// The data to move.
    pub transfer: Option<Transfer>,
    /// A signal, which arrives after the data of this request and of all earlier ones in its queue.
    pub signal: Option<Addition>,
    /// The counter to increase when the request has completed.
    pub counter: Option<u32>,
}

/// The queues and signals that a program's kernels share with the host. An error is a sentence that
/// says what a kernel has done wrong.
pub trait Queues: Send {
    /// Takes the next request from a queue, if a kernel has written all of it.
    fn take(&mut self, queue: QueueId) -> Option<Result<UserRequest, String>>;
    /// Tells the kernels that the oldest request that was taken from a queue has completed.
    fn retire(&mut self, queue: QueueId, counter: Option<u32>);
    /// Adds to one of a context's signals.
    fn add(&mut self, context: u32, signal: u32, value: u64) -> Result<(), String>;
}
