//! Puts and signals, which need no matching call on the other rank.
//!
//! On the rank's own stream, each of these operations has ended when its method returns. On a
//! stream that belongs to the program, and during a capture, the operation is only queued.
//!
//! The host counts the signals, so that a stream can send and await them without a multiprocessor.
//! That is impossible in a graph, and a stream cannot post to the network. The signal kernel makes
//! those operations, and from then on it keeps the count of that signal.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use hocket_plan::abi::{Descriptor, SignalLaunch, Work};
use hocket_plan::{NicReach, Rank};
use rustc_hash::FxHashMap;

use crate::calls::View;
use crate::device::{Command, LaunchAttributes, NetworkProgress};
use crate::error::{Error, Result, usage};
use crate::gin::{Gin, Put};
use crate::health::Monitor;
use crate::launcher::launch_kernel;
use crate::resources::Resources;

/// One of the signals between this rank and a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Signal {
    /// The other rank.
    pub peer: Rank,
    /// A number below [`crate::Config::signals`].
    pub index: u32,
}

/// The counts of the signals between this rank and its peers.
#[derive(Default)]
pub struct Signals(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    sent: FxHashMap<Signal, Count>,
    awaited: FxHashMap<Signal, Count>,
    /// For each signal that a stream has been told to wait for, the address of its word.
    queued: FxHashMap<Signal, u64>,
}

#[derive(Clone, Copy, Default)]
struct Count {
    on_host: u64,
    /// Whether the kernel has taken over. `on_host` then no longer changes.
    is_in_kernel: bool,
}

impl Count {
    /// Counts more signals, unless the kernel has to, and returns the new state.
    fn add(&mut self, signals: u32, needs_kernel: bool) -> Self {
        self.is_in_kernel |= needs_kernel;
        self.on_host += if self.is_in_kernel { 0 } else { signals.into() };
        *self
    }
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
        match self.put_in_domain([from, to], peer)? {
            Some(put) => self.send_over_network(Some(put), None, peer),
            None => Ok(()),
        }
    }

    /// Sends a signal. If a source and a destination are given, it first puts the one into the
    /// other.
    pub fn signal(self, views: Option<[View; 2]>, signal: Signal) -> Result<()> {
        let (team, workspace) = (self.resources.team(), self.resources.workspace());
        let (offset, peer) = (self.offsets(signal, team.rank())?[0], signal.peer);
        let put = views.map(|views| self.put_in_domain(views, peer)).transpose()?.flatten();
        let Some(address) = team.on_peer(peer, workspace.address + offset, workspace.stride) else {
            return self.send_over_network(put, Some(signal), peer);
        };
        let is_capturing = self.resources.device().is_capturing()?;
        let count = self.counts().sent.entry(signal).or_default().add(1, is_capturing);
        match count.is_in_kernel {
            true => self.launch(SignalLaunch { word: address, ..self.sending(signal, count)? }),
            // SAFETY: the word is in the peer's workspace, and only this rank writes it.
            false => unsafe { self.queue(Command::Store { address, word: count.on_host }) },
        }
    }

    /// Waits for `signals` more signals.
    pub fn wait(self, signal: Signal, signals: u32) -> Result<()> {
        let (resources, peer) = (self.resources, signal.peer);
        let [word, _, counter] = self.offsets(signal, peer)?;
        let gin = resources.gin().filter(|_| resources.team().local_rank_of(peer).is_none());
        let address = gin.map_or(resources.workspace(), Gin::memory).address + word;
        let is_capturing = resources.device().is_capturing()?;
        let Count { on_host: at_least, is_in_kernel } =
            self.counts().awaited.entry(signal).or_default().add(signals, is_capturing);
        if is_in_kernel {
            return self.launch(SignalLaunch {
                word: address,
                counter: resources.workspace().address + counter,
                base: at_least,
                count: signals,
                peer: peer.0,
                waits: 1,
                ..SignalLaunch::default()
            });
        }
        if resources.device().is_on_borrowed_stream() {
            self.counts().queued.insert(signal, address);
            // SAFETY: the word is in a workspace, which outlives the rank's calls.
            return unsafe { self.queue(Command::Await { address, at_least }) };
        }
        let has_arrived = || self.have_arrived(peer, address, at_least);
        self.await_on_host(&format!("a signal of rank {peer}"), has_arrived)
    }

    /// Checks a put, and makes it if the peer is in this domain. Otherwise it returns the put.
    fn put_in_domain(self, [from, to]: [View; 2], peer: Rank) -> Result<Option<Put>> {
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
            Some(to) => {
                // SAFETY: both views have that many bytes, and outlast the copy.
                unsafe { self.queue(Command::Copy { from: source, to, bytes }) }.map(|()| None)
            }
            None if self.resources.hardware().nic_reach < NicReach::Windows => {
                usage("this network does not reach the GPU's windows")
            }
            None if from.window_in(team).is_none() => {
                usage("a put to another domain must come from a window")
            }
            None => {
                let to = (window.number, to.address() - memory.address);
                Ok(Some(Put { peer, from: source, to, bytes }))
            }
        }
    }

    fn send_over_network(self, put: Option<Put>, signal: Option<Signal>, peer: Rank) -> Result<()> {
        let mut needs_kernel = self.is_only_queued()?;
        let count = signal.map(|it| self.counts().sent.entry(it).or_default().add(1, needs_kernel));
        needs_kernel |= count.is_some_and(|count| count.is_in_kernel);
        let offset = signal.map(|it| self.offsets(it, self.resources.rank())).transpose()?;
        let signal = signal.zip(count).zip(offset.map(|[word, ..]| word));
        if !needs_kernel {
            self.synchronize()?;
            let ring = self.resources.gin().expect("there are several domains").host_ring(0);
            put.inspect(|put| ring.put(put));
            if let Some(((_, count), offset)) = signal {
                ring.signal(peer, (Descriptor::WORKSPACE, offset), count.on_host);
            }
            let what = format!("the network to reach rank {peer}");
            return self.await_on_host(&what, || Ok(ring.is_flushed()));
        }
        // A launch without a signal adds nothing to the counter that it is given.
        let unused = self.sending(Signal { peer, index: 0 }, Count::default())?;
        let only_put = SignalLaunch { count: 0, is_remote: 1, ..unused };
        let mut pieces: Vec<_> = put.iter().flat_map(Put::descriptors).collect();
        let last = pieces.pop().unwrap_or_default();
        pieces.into_iter().try_for_each(|put| self.launch(SignalLaunch { put, ..only_put }))?;
        let Some(((signal, count), offset)) = signal else {
            return self.launch(SignalLaunch { put: last, ..only_put });
        };
        let word = Descriptor::remote(peer, offset);
        self.launch(SignalLaunch { put: last, word, is_remote: 1, ..self.sending(signal, count)? })
    }

    /// The parameters with which the kernel counts one more signal.
    fn sending(self, signal: Signal, count: Count) -> Result<SignalLaunch> {
        let counter = self.resources.workspace().address + self.offsets(signal, signal.peer)?[1];
        Ok(SignalLaunch { counter, base: count.on_host, count: 1, ..SignalLaunch::default() })
    }

    fn launch(self, launch: SignalLaunch) -> Result<()> {
        let resources = self.resources;
        let work = Work { blocks: 1, ..resources.common_work() };
        let work = resources.gin().map_or(work, |gin| gin.add_to(work, 0));
        let attributes = LaunchAttributes { threads: 32, cluster: 1, ..Default::default() };
        let (kernel, mut launch) = (resources.signal_kernel()?, SignalLaunch { work, ..launch });
        // SAFETY: the words are in workspaces, and the proxy checks the put.
        unsafe { launch_kernel(resources, kernel, &mut launch, attributes, &[]) }?;
        self.finish()
    }

    fn is_only_queued(self) -> Result<bool> {
        let device = self.resources.device();
        Ok(device.is_on_borrowed_stream() || device.is_capturing()?)
    }

    /// Waits for an operation that has just been queued, unless it is only to be queued.
    fn finish(self) -> Result<()> {
        if self.is_only_queued()? { Ok(()) } else { self.synchronize() }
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
        let mut gone = queued.iter().filter(|(it, _)| self.resources.status().has_left(it.peer));
        gone.try_for_each(|(it, &at)| self.have_arrived(it.peer, at, awaited[it].on_host).map(drop))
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

    /// Checks a signal and starts connecting to its peer. Returns the offsets of the words of
    /// `rank` in the signal's [rows](hocket_plan::abi::Workspace::signal_rows).
    fn offsets(self, Signal { peer, index }: Signal, rank: Rank) -> Result<[u64; 3]> {
        let layout = self.resources.layout();
        self.connect(peer)?;
        match index < layout.signals {
            true => Ok(layout.signal_rows(index).map(|row| row + 8 * u64::from(rank.0))),
            false => usage(format!("there is no signal {index}, as there are {}", layout.signals)),
        }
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

    /// Checks that `peer` is a rank, and starts connecting to it.
    fn connect(self, peer: Rank) -> Result<()> {
        self.resources.team().check_rank(peer)?;
        self.resources.connect([peer].into_iter());
        Ok(())
    }

    /// # Safety
    /// The command's addresses stay valid until it has run.
    unsafe fn queue(self, command: Command) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.resources.device().queue(&[command]) }?;
        self.finish()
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
