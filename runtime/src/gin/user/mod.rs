//! A proxy for the puts, gets and signals of a program's own kernels.
//!
//! The kernels have a queue for each context and each peer, whose format only [`Queues`] knows. A
//! request for another domain goes to the network's proxy, and its signal to the peer's
//! `signal_ring`. Within the domain, the copy engines move the data, and the signal is a message
//! between the hosts. Either way, only the receiver's own proxy adds to a signal, so the additions
//! need not be atomic between devices.

mod request;
mod server;
mod signal_ring;
mod windows;

use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hocket_plan::Rank;
use itertools::iproduct;

pub use request::{Addition, QueueId, Queues, SignalWord, Transfer, UserRequest, WindowByte};
pub use windows::WindowList;

use super::Gin;
use super::threads::{ProxyThread, ThreadKey};
use crate::device::{Memory, RankDevice, SharedStatus};
use crate::error::Result;
use crate::team::{Team, agree};
use server::{Queue, Server, discard};
use signal_ring::SignalRing;

/// How long [`UserProxy::drain`] waits for a request that does not complete.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// Serves a program's kernels for as long as it lives.
pub struct UserProxy {
    thread: Arc<ProxyThread>,
    device: Arc<RankDevice>,
    state: Arc<Mutex<State>>,
    /// Keeps the signal rings registered with the network.
    _lease: Arc<()>,
}

enum State {
    Serving(Box<Server>, Vec<Queue>),
    Discarding(Box<dyn Queues>, Vec<Queue>),
    Changing,
}

/// The parts of a communicator that a [`UserProxy`] works with.
pub struct Surroundings<'a> {
    pub team: &'a Team,
    pub device: &'a Arc<RankDevice>,
    pub status: &'a SharedStatus,
    pub windows: WindowList,
    /// The network, with a number that none of its regions has.
    pub gin: Option<(&'a Gin, u32)>,
}

impl UserProxy {
    /// All ranks call this together, with the same number of contexts.
    pub(crate) fn start(
        Surroundings { team, device, status, windows, gin }: Surroundings,
        kernels: Box<dyn Queues>,
        contexts: u32,
    ) -> Result<Self> {
        let (group, topic, lease) = (team.group(), team.new_topic()?, Arc::new(()));
        let (sender, messages) = channel();
        group.on_message(topic, move |_, message| _ = message.map(|it| sender.send(it)));
        let bytes = u64::from(contexts) * u64::from(group.ranks()) * SignalRing::BYTES;
        let own =
            group.pausing_timeouts(|| Ok((device.allocate_in_host(bytes)?, device.copier()?)));
        agree(group, "prepare a proxy", own.as_ref().map(drop).map_err(Clone::clone))?;
        let (signal_rings, copier) = own?;
        if let Some((gin, region)) = gin {
            gin.register_in_host(group, region, &signal_rings, Arc::downgrade(&lease))?;
        }

        let queue = |((context, peer), index): (_, u64)| {
            let start = signal_rings.address + index * SignalRing::BYTES;
            let signal_ring =
                SignalRing::new(Memory::new(start, SignalRing::BYTES, signal_rings.owner.clone()));
            Queue::new(QueueId { context, peer: Rank(peer) }, signal_ring)
        };
        let queues = iproduct!(0..contexts, 0..group.ranks()).zip(0..).map(queue).collect();
        let server = Server {
            kernels,
            windows,
            copier,
            local_ranks: team.local_ranks().clone(),
            group: group.clone(),
            status: status.clone(),
            topic,
            messages,
            network: gin.map(|(gin, region)| (gin.outlet(), region)),
        };
        let state = Arc::new(Mutex::new(State::Serving(server.into(), queues)));
        let (key, polled) = (ThreadKey::for_users(device.ordinal()), state.clone());
        let thread = ProxyThread::new(key, move || poll(&polled));
        agree(group, "start a proxy", thread.as_ref().map(drop).map_err(Clone::clone))?;
        Ok(Self { thread: thread?.into(), device: device.clone(), state, _lease: lease })
    }

    /// Waits until the requests so far have completed. A kernel may end before its last signal has
    /// left, and a peer may be waiting for that signal.
    pub fn drain(&self) {
        let start = Instant::now();
        while poll(&self.state) && start.elapsed() < DRAIN_TIMEOUT {
            std::thread::yield_now();
        }
    }
}

fn poll(state: &Mutex<State>) -> bool {
    match &mut *state.lock().expect("nothing panics under it") {
        State::Serving(server, queues) => server.poll(queues),
        State::Discarding(kernels, queues) => discard(&mut **kernels, queues),
        State::Changing => false,
    }
}

impl Drop for UserProxy {
    fn drop(&mut self) {
        self.drain();
        let mut state = self.state.lock().expect("nothing panics under it");
        if let State::Serving(server, queues) = std::mem::replace(&mut *state, State::Changing) {
            // After an abort, kernels may still be posting requests.
            if server.status.is_aborted() {
                self.device.keep_for_kernels(self.thread.clone());
            }
            *state = State::Discarding(server.kernels, queues);
            // Dropping the rest of the server may wait for kernels, which need the thread.
            drop(state);
        }
    }
}
