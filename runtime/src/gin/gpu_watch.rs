//! Watches the queues to which a GPU posts by itself, because a kernel only waits for them.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use hocket_network::{Error, GpuQueue, Result};
use hocket_plan::Rank;

use crate::device::Memory;

/// How often [`GpuWatch::check`] looks for failures.
const PERIOD: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct GpuWatch {
    /// The queue to each peer that has not finished, with the word that tells kernels when it has.
    open: BTreeMap<Rank, (GpuQueue, Memory)>,
    /// Kernels go on reading the words of the peers that have finished.
    closed: Vec<Memory>,
    last_check: Option<Instant>,
}

impl GpuWatch {
    pub fn add(&mut self, peer: Rank, queue: GpuQueue, is_closed: Memory) {
        self.open.insert(peer, (queue, is_closed));
    }

    /// Tells kernels that a peer has finished.
    pub fn close(&mut self, peer: Rank) {
        if let Some((_, is_closed)) = self.open.remove(&peer) {
            // SAFETY: the word is in host memory, and kernels only load it.
            unsafe { is_closed.word(0) }.store(1, Release);
            self.closed.push(is_closed);
        }
    }

    /// Asks the queues a question, and returns the first answer with that queue's peer.
    pub fn ask(&self, ask: fn(&GpuQueue) -> Option<String>) -> Option<Error> {
        self.open.iter().find_map(|(&peer, (queue, _))| Some(Error::Peer(peer, ask(queue)?)))
    }

    pub fn check(&mut self) -> Result<()> {
        if self.open.is_empty() || self.last_check.is_some_and(|last| last.elapsed() < PERIOD) {
            return Ok(());
        }
        self.last_check = Some(Instant::now());
        self.ask(GpuQueue::failure).map_or(Ok(()), Err)
    }
}
