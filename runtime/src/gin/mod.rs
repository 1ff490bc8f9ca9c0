//! GPU-initiated networking (GIN), which carries data between domains.
//!
//! A kernel requests a put, a get or a signal by writing a *descriptor* to a *ring*, which is a
//! circular queue in host memory. A *proxy* reads the descriptors and passes the requests to the
//! network. A *context* is one proxy with its own network endpoint. Every
//! context has one ring for the host's requests, and one ring for each thread block.
//!
//! With GDAKI, kernels post to the NIC by themselves, from rings in the GPU's memory (`gpu_rings`),
//! once `gpu_trial` has shown that this works. `user` is a second proxy, which serves NCCL's device
//! API and reaches the network through an `outlet`.
//!
//! A rank that runs on the CPU polls its proxies on its own thread during a call. The proxies'
//! threads sleep while it does so.

mod choice;
mod connect;
mod gpu_rings;
mod gpu_trial;
mod gpu_watch;
mod host_ring;
mod lease;
mod outlet;
mod proxies;
mod proxy;
mod regions;
mod send_buffers;
mod threads;
mod trial;
mod user;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hocket_bootstrap::Group;
use hocket_network::{Endpoint, GpuQueue, Network};
use hocket_plan::Rank;
use hocket_plan::abi::{Posting, Ring, Work};
use hocket_topology::NetworkKind;

pub use choice::{Host, choose};
pub use host_ring::{HostRing, Put};
pub use send_buffers::SendBuffers;
pub use user::{
    Addition, QueueId, Queues, SignalWord, Surroundings, Transfer, UserProxy, UserRequest,
    WindowByte, WindowList,
};

use crate::device::{Memory, NetworkProgress, RankDevice};
use crate::error::{Error, Result};
use crate::team::agree;
use connect::{Connector, Then};
use gpu_rings::GpuRings;
use lease::Lease;
use outlet::Outlet;
use proxies::Proxies;
use proxy::{Link, Proxy, ProxyOptions};
use threads::{ProxyThread, ThreadKey, Waker};

/// The extra bytes that are allocated after the workspace, for [`ProxyOptions::sink`].
const SINK_BYTES: u64 = 128;

/// How long a proxy may delay a GPU's requests in order to send them together over TCP. This is
/// about the cost of one TCP send and the matching receive.
const GATHERING: Duration = Duration::from_micros(20);

/// One rank's network transport, with its rings, its proxies and its connections.
pub struct Gin {
    /// This field comes first, so that nothing polls the proxies while they are dropped.
    threads: Vec<ProxyThread>,
    network: Network,
    name: String,
    kind: NetworkKind,
    /// The names of the NICs that this rank was given.
    nics: Vec<String>,
    /// The network's workspace, and this rank's ends of the point-to-point channels.
    memory: Memory,
    /// Whether `memory` is the device's own memory. Otherwise data is staged in host memory.
    is_direct: bool,
    rings: Memory,
    gpu_rings: Option<GpuRings>,
    /// The host's ring of each context.
    host_rings: Vec<HostRing>,
    proxies: Arc<Proxies>,
    connector: Connector,
    /// For each peer, whether this rank has already asked for a connection to that peer.
    is_wanted: Vec<AtomicBool>,
    leases: Mutex<Vec<Lease>>,
    send_buffers: Arc<SendBuffers>,
    /// The number of send buffers that have been registered so far.
    send_buffer_count: AtomicU32,
}

impl Gin {
    fn new(
        network: Network,
        endpoints: Vec<Box<dyn Endpoint>>,
        device: &RankDevice,
        memory: Memory,
        is_direct: bool,
        blocks: u32,
        (group, topic): (&Group, u64),
    ) -> Result<Self> {
        let ranks = group.ranks();
        let contexts = endpoints.len() as u64;
        let rings = device.allocate_in_host(u64::from(blocks + 1) * contexts * Ring::BYTES)?;
        let is_gpu = device.stream().is_some();
        let options = ProxyOptions {
            gathers_for: if is_gpu && !network.is_rdma { GATHERING } else { Duration::ZERO },
            sink: (is_gpu && is_direct).then(|| memory.bytes - SINK_BYTES),
        };
        let ring = |block: u32, context: u64| {
            let start = rings.address + (u64::from(block) * contexts + context) * Ring::BYTES;
            Memory::new(start, Ring::BYTES, rings.owner.clone())
        };
        let host_rings = (0..contexts).map(|context| HostRing::new(ring(0, context))).collect();
        let proxy = |(endpoint, context): (_, u64)| {
            let own = (0..=blocks).map(|block| ring(block, context));
            Proxy::new(endpoint, options, ranks, own)
        };
        let proxies = Arc::new(Proxies::new(endpoints.into_iter().zip(0..).map(proxy)));
        Ok(Self {
            network,
            name: String::new(),
            kind: if network.is_rdma { NetworkKind::Rdma } else { NetworkKind::Tcp },
            memory,
            is_direct,
            rings,
            gpu_rings: None,
            host_rings,
            nics: Vec::new(),
            connector: Connector::start(proxies.clone(), group, topic)?,
            proxies,
            threads: Vec::new(),
            is_wanted: (0..ranks).map(|_| false.into()).collect(),
            leases: Mutex::default(),
            send_buffers: Arc::default(),
            send_buffer_count: 0.into(),
        })
    }

    /// Hands the proxies to their threads. `sharer` is the number of lower ranks on the same
    /// device.
    fn start(&mut self, gpu: Option<u32>, sharer: usize) -> Result<()> {
        for context in self.contexts().rev() {
            // A graph wakes no thread. The first context sees its calls first, and wakes the
            // others.
            let others = self.threads.iter().filter(|_| context == 0);
            let others: Vec<_> = others.map(|thread| thread.waker().clone()).collect();
            let mut poll = self.proxies.clone().poller(context);
            let poll = move || {
                let is_busy = poll();
                others.iter().filter(|_| is_busy).for_each(Waker::wake);
                is_busy
            };
            self.threads.push(ProxyThread::new(ThreadKey { gpu, sharer, context }, poll)?);
        }
        self.threads.reverse();
        Ok(())
    }

    /// Lets the endpoints of a collective network join each other. All ranks call this together.
    fn join(&self, group: &Group) -> Result<()> {
        for context in self.contexts() {
            let own =
                self.proxies.lock(context).endpoint.introduce(group.ranks()).map_err(Error::from);
            let all = agree(group, "listen on its NIC", own)?;
            let joined = self.proxies.lock(context).endpoint.join(group.rank(), &all);
            agree(group, "connect its NIC", joined.map_err(Error::from))?;
        }
        Ok(())
    }

    /// Connects to `peers`, and lets kernels post to them by themselves.
    fn bypass_proxies(&mut self, device: &RankDevice, group: &Group, peers: &[Rank]) -> Result<()> {
        self.connect(peers.iter().copied());
        let is_absent =
            |peer: &Rank| self.proxies.each().any(|it| it.links[peer.index()] == Link::Absent);
        for peer in peers {
            while is_absent(peer) {
                let failure =
                    self.proxies.failure().cloned().or(group.failure().map(|it| it.to_string()));
                failure.map_or(Ok(()), |why| Err(Error::System(why)))?;
                std::thread::sleep(Duration::from_micros(200));
            }
        }
        let (ring_bytes, sink) = (self.rings.bytes, self.memory.bytes - SINK_BYTES);
        self.gpu_rings = Some(GpuRings::new(&self.proxies, device, peers, ring_bytes, sink)?);
        Ok(())
    }

    /// Who hands the requests of Hocket's own kernels to the NIC.
    pub fn posting(&self) -> Posting {
        self.gpu_rings.as_ref().map_or(Posting::Proxy, |rings| rings.posting)
    }

    /// Names one of the GPU's own queues in which entries have not completed.
    pub fn backlog(&self) -> Option<String> {
        self.proxies
            .each()
            .find_map(|it| it.gpu_watch.ask(GpuQueue::backlog))
            .map(|it| it.to_string())
    }

    pub fn nics(&self) -> &[String] {
        &self.nics
    }

    /// The name of the transport, for messages and reports.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn kind(&self) -> NetworkKind {
        self.kind
    }

    /// The memory that is registered with the network. It holds a second workspace, and this rank's
    /// ends of the channels to other domains.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Whether [`Self::memory`] is the device's own memory. Otherwise data is staged in host
    /// memory.
    pub fn is_direct(&self) -> bool {
        self.is_direct
    }

    /// See [`Network::is_rdma`]. This is also true of libfabric's `tcp` provider.
    pub fn is_rdma(&self) -> bool {
        self.network.is_rdma
    }

    pub fn needs_receiver(&self) -> bool {
        self.network.needs_receiver
    }

    fn contexts(&self) -> std::ops::Range<usize> {
        0..self.proxies.count()
    }

    /// Starts connecting to each of `peers` for which no connection has been requested yet.
    /// Requests for a peer stay in their rings until the connection is ready.
    pub fn connect(&self, peers: impl Iterator<Item = Rank>) {
        let is_new = |peer: &Rank| !self.is_wanted[peer.index()].swap(true, Relaxed);
        let peers: Vec<Rank> = peers.filter(is_new).collect();
        if !peers.is_empty() {
            self.connector.want(peers);
        }
    }

    /// Returns a function to call when a rank has left the group. The function takes that rank and
    /// a callback, which runs once everything that the rank sent has arrived.
    pub fn drainer(&self) -> impl Fn(Rank, Then) + Send + Sync + use<> {
        self.connector.drainer()
    }

    /// Shuts the connections down gracefully. No call may be running.
    pub fn close(&mut self) {
        let group = self.proxies.report_to(None);
        self.connector.close();
        self.threads.clear();
        let has_failed = group.is_some_and(|group| group.failure().is_some());
        self.proxies.each().for_each(|mut proxy| match has_failed {
            true => proxy.endpoint.abandon(),
            false => proxy.endpoint.deliver(),
        });
    }

    /// The distance in bytes from one block's rings to the next block's rings.
    fn ring_stride(&self) -> u64 {
        self.contexts().len() as u64 * Ring::BYTES
    }

    /// Returns `work` with the addresses of the network's workspace and of the launch's rings
    /// filled in. The launch's rings follow the host's rings and the rings of `other_blocks`
    /// blocks, which are reserved for other launches.
    pub fn add_to(&self, work: Work, other_blocks: u32) -> Work {
        let rings = self.gpu_rings.as_ref().map_or(&self.rings, |own| &own.rings);
        self.with_rings(work, rings, other_blocks)
    }

    /// Does the same for a device function, which always posts to a proxy.
    pub fn add_to_function(&self, work: Work) -> Work {
        self.with_rings(work, &self.rings, 0)
    }

    fn with_rings(&self, work: Work, rings: &Memory, other_blocks: u32) -> Work {
        let contexts = self.contexts().len() as u32;
        let rings = rings.address + u64::from(1 + other_blocks) * self.ring_stride();
        Work { network: self.memory.address, rings, contexts, ..work }
    }

    /// Makes the proxies poll the rings that `work` uses from now on.
    pub fn watch_rings(&self, work: &Work) {
        if work.rings.wrapping_sub(self.rings.address) < self.rings.bytes {
            let first = (work.rings - self.rings.address) / self.ring_stride();
            self.proxies.watch_rings(first as u32 + work.blocks);
            self.wake();
        }
    }

    /// The ring through which the host itself posts to a context.
    pub fn host_ring(&self, context: usize) -> &HostRing {
        self.wake();
        &self.host_rings[context]
    }

    fn outlet(&self) -> Outlet {
        let wakers = self.threads.iter().map(|thread| thread.waker().clone()).collect();
        Outlet { proxies: self.proxies.clone(), connect: Box::new(self.connector.opener()), wakers }
    }

    fn wake(&self) {
        self.threads.iter().for_each(|thread| thread.waker().wake());
    }
}

impl NetworkProgress for Gin {
    fn drive(&self) -> bool {
        self.proxies.drive()
    }
}
