//! Makes a rank known to its process's server.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use hocket_bootstrap::Group;

use crate::process::{Entry, Observed, Process};
use crate::server::Server;

/// What the ranks of a process share, for as long as any of them is registered.
#[derive(Default)]
struct Shared {
    process: Weak<Process>,
    servers: BTreeMap<SocketAddr, Weak<Server>>,
}

/// A rank is part of its job's status until this is dropped.
pub struct Registration {
    process: Arc<Process>,
    number: u64,
    server: Option<Arc<Server>>,
    maker: hocket_bootstrap::Process,
}

impl Registration {
    /// The process also listens for clients at `address`, if one is given. A job must not depend on
    /// that, so an address that is taken causes only a message in the log.
    pub fn new(group: &Group, observed: Box<dyn Observed>, address: Option<SocketAddr>) -> Self {
        // The key is the process's id, because a forked child inherits this map but no thread.
        static SHARED: Mutex<BTreeMap<u32, Shared>> = Mutex::new(BTreeMap::new());
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        let mut all = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        let shared = all.entry(std::process::id()).or_default();
        let new = || Arc::new(Process::new(group.member(group.rank())));
        let process = shared.process.upgrade().unwrap_or_else(new);
        shared.process = Arc::downgrade(&process);

        let (answering, number) = (process.clone(), NEXT_NUMBER.fetch_add(1, Ordering::Relaxed));
        let inquirer = group.on_inquiry(move |question| answering.answer(question));
        process.ranks().insert(number, Entry { inquirer, observed });

        let server = address.and_then(|address| {
            let known = shared.servers.entry(address).or_default();
            let start = || Server::start(address, process.clone()).map(Arc::new);
            let complain = |why: &_| tracing::info!("no status is served at {address}: {why}");
            let server = known.upgrade().map_or_else(start, Ok).inspect_err(complain).ok()?;
            *known = Arc::downgrade(&server);
            Some(server)
        });
        Self { process, number, server, maker: hocket_bootstrap::Process::current() }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.maker.is_current() {
            let entry = self.process.ranks().remove(&self.number);
            drop(entry);
        } else {
            // A forked child lacks the server's thread, and may find the lock held.
            std::mem::forget((self.server.take(), self.process.clone()));
        }
    }
}
