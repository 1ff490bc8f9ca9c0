//! Puts and signals that the host makes, with no kernel and no matching call on the other rank.
//!
//! On the rank's own stream, each of these operations has ended when its method returns. On a
//! stream that belongs to the program, the operation is only queued.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use hocket_plan::abi::Descriptor;
use hocket_plan::{NicReach, Rank};
use rustc_hash::FxHashMap;

use crate::calls::View;
use crate::device::{Command, NetworkProgress};
use crate::error::{Error, Result, usage};
use crate::gin::{Gin, HostRing};
use crate::health::Monitor;
use crate::resources::Resources;

/// The counts of the signals between this rank and its peers.
#[derive(Default)]
pub struct Signals(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    /// The number of signals that this rank has sent to each peer.
    sent: FxHashMap<Rank, u64>,
    /// The number of signals from each peer that this rank has waited for.
    awaited: FxHashMap<Rank, u64>,
    /// For each peer whose signal a stream has been told to wait for, the address of its counter.
    queued: FxHashMap<Rank, u64>,
}

impl Signals {
    pub fn with<'a>(&'a self, resources: &'a Resources, monitor: Monitor<'a>) -> OneSided<'a> {
        OneSided { signals: self, resources, monitor }
    }
}

/// A communicator's [`Signals`], together with the parts that one-sided operations use.
#[derive(Clone, Copy)]
pub struct OneSided<'a> {
    signals: &'a Signals,
    resources: &'a Resources,
    monitor: Monitor<'a>,
}

impl<'a> OneSided<'a> {
    pub fn put(self, from: View, to: View, peer: Rank) -> Result<()> {
        let (team, device) = (self.resources.team(), self.resources.device());
        self.connect(peer)?;
        [from, to].iter().try_for_each(|view| view.check_device(device))?;
        if (from.len(), from.data_type()) != (to.len(), to.data_type()) {
            return usage("a put needs as many elements, of one type, on both sides");
        }
        let (Some(window), memory) = (to.window_in(team), to.memory()) else {
            return usage("a put needs a window that peers can address");
        };
        let (source, bytes) = (from.address(), from.bytes() as u64);
        match team.on_peer(peer, to.address(), memory.stride) {
            Some(to) if source.abs_diff(to) < bytes => usage("a put overlaps itself"),
            // SAFETY: both views have that many bytes, and the copy is over before they are gone.
            Some(to) => unsafe { self.queue(Command::Copy { from: source, to, bytes }) },
            None if self.resources.hardware().nic_reach < NicReach::Windows => {
                usage("this network does not reach the GPU's windows")
            }
            None if from.window_in(team).is_none() => {
                usage("a put to another domain must come from a window")
            }
            None => self.post(peer, |ring| {
                ring.put(peer, source, (window.number, to.address() - memory.address), bytes)
            }),
        }
    }

    pub fn signal(self, peer: Rank) -> Result<()> {
        let (team, workspace) = (self.resources.team(), self.resources.workspace());
        self.connect(peer)?;
        let word = increment(&mut self.counts().sent, peer);
        let offset = self.counter_offset(team.rank());
        match team.on_peer(peer, workspace.address + offset, workspace.stride) {
            // SAFETY: the word is in the peer's workspace, and only this rank writes it.
            Some(address) => unsafe { self.queue(Command::Store { address, word }) },
            None => {
                self.post(peer, |ring| ring.signal(peer, (Descriptor::WORKSPACE, offset), word))
            }
        }
    }

    pub fn wait_signal(self, peer: Rank) -> Result<()> {
        let resources = self.resources;
        self.connect(peer)?;
        let at_least = increment(&mut self.counts().awaited, peer);
        let gin = resources.gin().filter(|_| resources.team().local_rank_of(peer).is_none());
        let workspace = gin.map_or(resources.workspace(), Gin::memory);
        let address = workspace.address + self.counter_offset(peer);
        if resources.device().is_on_borrowed_stream() {
            self.counts().queued.insert(peer, address);
            // SAFETY: the word is in a workspace, which outlives the rank's calls.
            return unsafe { self.queue(Command::Await { address, at_least }) };
        }
        let has_arrived = || self.have_arrived(peer, address, at_least);
        self.await_on_host(&format!("a signal of rank {peer}"), has_arrived)
    }

    /// Waits for all of the rank's calls so far, and checks that they succeeded.
    pub fn synchronize(self) -> Result<()> {
        self.release_failed_waits();
        self.resources.device().synchronize()?;
        self.monitor.check_calls()
    }

    /// Whether one of the program's streams may still be waiting for a signal.
    pub fn has_queued_waits(self) -> bool {
        !self.counts().queued.is_empty() && self.resources.device().has_borrowed_calls()
    }

    /// Checks that the waits that have been queued on streams can still end.
    pub fn check_queued_waits(self) -> Result<()> {
        self.monitor.check()?;
        let Counts { queued, awaited, .. } = &*self.counts();
        let mut gone = queued.iter().filter(|&(&peer, _)| self.resources.status().has_left(peer));
        gone.try_for_each(|(peer, &at)| self.have_arrived(*peer, at, awaited[peer]).map(drop))
    }

    /// Waits until no stream is waiting for a signal. A stream's wait cannot give up, so after a
    /// failure the host writes the signals that are missing.
    pub fn release_failed_waits(self) {
        while self.has_queued_waits() {
            if self.check_queued_waits().is_err() {
                for &address in self.counts().queued.values() {
                    // SAFETY: these words are only ever accessed atomically.
                    unsafe { self.resources.device().post(address, Command::RELEASE) };
                }
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn counts(self) -> MutexGuard<'a, Counts> {
        self.signals.0.lock().expect("nothing panics under it")
    }

    /// The offset, in any rank's workspace, of the counter that `sender` writes.
    fn counter_offset(self, sender: Rank) -> u64 {
        self.resources.layout().signals() + 8 * u64::from(sender.0)
    }

    /// Whether the counter at `address` has reached `wanted`. It is an error if the peer has left
    /// without sending that many signals.
    fn have_arrived(self, peer: Rank, address: u64, wanted: u64) -> Result<bool> {
        let (has_left, mut seen) = (self.resources.status().has_left(peer), [0]);
        // SAFETY: both workspaces have this word, which is only accessed atomically.
        unsafe { self.resources.device().peek(address, &mut seen) }?;
        if has_left && seen[0] < wanted {
            let rank = self.resources.rank();
            return self
                .fail(format!("rank {rank} waits for a signal of rank {peer}, which has left"));
        }
        Ok(seen[0] >= wanted)
    }

    fn fail<T>(self, why: String) -> Result<T> {
        self.resources.group().fail(why.clone());
        Err(Error::Poisoned(why))
    }

    /// Checks that an operation with `peer` can be made now, and starts connecting to the peer.
    fn connect(self, peer: Rank) -> Result<()> {
        if self.resources.device().is_in_borrowed_capture() {
            return usage("puts and signals are counted on the host, so a graph cannot hold them");
        }
        self.resources.team().check_rank(peer)?;
        self.resources.connect([peer].into_iter());
        Ok(())
    }

    /// Queues a command. On the rank's own stream, this also waits for the command.
    ///
    /// # Safety
    /// The command's addresses stay valid until it has run.
    unsafe fn queue(self, command: Command) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.resources.device().queue(&[command]) }?;
        if self.resources.device().is_on_borrowed_stream() { Ok(()) } else { self.synchronize() }
    }

    /// Posts an operation to the network after the calls so far, and waits for it to complete.
    fn post(self, peer: Rank, post: impl FnOnce(&HostRing)) -> Result<()> {
        self.synchronize()?;
        let gin = self.resources.gin().expect("there are several domains");
        let ring = gin.host_ring(0);
        post(&ring);
        self.await_on_host(&format!("the network to reach rank {peer}"), || Ok(ring.is_flushed()))
    }

    fn await_on_host(self, what: &str, mut is_over: impl FnMut() -> Result<bool>) -> Result<()> {
        let (group, start) = (self.resources.group(), Instant::now());
        let mut since = start;
        while !is_over()? {
            self.monitor.check()?;
            if group.has_expired(&mut since) {
                let (rank, timeout) = (group.rank(), group.timeout().unwrap_or_default());
                return self.fail(format!("rank {rank} waited {timeout:?} for {what}"));
            }
            match self.resources.gin().is_some_and(Gin::drive) {
                false if start.elapsed() > Duration::from_millis(1) => {
                    std::thread::sleep(Duration::from_micros(50))
                }
                _ => std::thread::yield_now(),
            }
        }
        Ok(())
    }
}

fn increment(counts: &mut FxHashMap<Rank, u64>, peer: Rank) -> u64 {
    let count = counts.entry(peer).or_default();
    *count += 1;
    *count
}
