//! Lets another thread post to a rank's network, through rings of its own.

use std::sync::Arc;

use hocket_plan::Rank;
use hocket_plan::abi::Ring;

use super::host_ring::HostRing;
use super::proxies::Proxies;
use super::threads::Waker;
use crate::device::host_memory;
use crate::error::Result;

/// A way for another thread to post to the network. Its caller's contexts are assigned to the
/// network's contexts in turn.
pub struct Outlet {
    pub(super) proxies: Arc<Proxies>,
    pub(super) connect: Box<dyn Fn(Rank) + Send>,
    /// The waker of each of the network's contexts.
    pub(super) wakers: Vec<Waker>,
}

impl Outlet {
    /// Makes a ring, which the proxy polls until it is dropped, and starts connecting to `peer`.
    pub fn open_ring(&self, context: u32, peer: Rank) -> Result<HostRing> {
        let memory = host_memory::allocate(Ring::BYTES)?;
        (self.connect)(peer);
        self.proxies.lock(context as usize % self.wakers.len()).add_ring(memory.clone());
        Ok(HostRing::new(memory))
    }

    /// Tells a context's proxy that work is coming.
    pub fn wake(&self, context: u32) {
        self.wakers[context as usize % self.wakers.len()].wake();
    }
}
