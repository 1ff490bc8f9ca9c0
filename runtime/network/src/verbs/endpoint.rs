//! The verbs endpoint. It owns the registered regions, the link to each peer, and the completion
//! queue that the links share.

use std::collections::BTreeMap;
use std::mem::{self, MaybeUninit};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hocket_plan::Rank;
use rdma_mummy_sys::{ibv_poll_cq, ibv_wc, ibv_wc_status};
use sideway::ibverbs::completion::{
    BasicCompletionQueue, CompletionQueue, CreateCompletionQueueErrorKind,
};
use sideway::ibverbs::protection_domain::ProtectionDomain;

use super::connect_info::ConnectInfo;
use super::error::{failed, root_cause};
use super::faults::{self, Events};
use super::gpu_link::{GpuLink, Mlx5};
use super::link::Link;
use super::memory::{self, Registration};
use super::port::Port;
use crate::{
    Action, Endpoint, Error, GpuQueue, Key, Operation, Properties, Region, RegionId, Result, Ticket,
};

/// How long dropping waits for outstanding requests to finish.
const LINGER: Duration = Duration::from_secs(2);
/// The most completions that one poll retrieves.
const POLL_BATCH: usize = 64;

/// An endpoint on one verbs port. The order of the fields matters: each is dropped before those
/// that it uses.
pub struct Verbs {
    links: BTreeMap<Rank, Link>,
    /// If there is an `mlx5`, each peer has a second link, which the GPU drives.
    gpu_links: BTreeMap<Rank, GpuLink>,
    mlx5: Option<Mlx5>,
    regions: BTreeMap<RegionId, Registration>,
    completions: Arc<BasicCompletionQueue>,
    domain: Arc<ProtectionDomain>,
    port: Port,
    events: Events,
    /// The peers to which something has been posted since the last `progress`.
    needs_doorbell: Vec<Rank>,
    /// The number of unfinished requests to all peers. It never exceeds the size of the completion
    /// queue, so that queue cannot overflow however many peers there are.
    outstanding: usize,
}

impl Verbs {
    pub fn new(port: Port) -> Result<Self> {
        let mut builder = port.context.create_cq_builder();
        let built = builder.setup_cqe(port.completion_depth as u32).build();
        let completions = built.map_err(|error| {
            let hint = match &error.0 {
                CreateCompletionQueueErrorKind::Ibverbs(error) => memory::limit_hint(error),
                _ => String::new(),
            };
            let cause = root_cause(&error);
            Error::System(format!("verbs could not create a completion queue: {cause}{hint}"))
        })?;
        Ok(Self {
            links: BTreeMap::new(),
            gpu_links: BTreeMap::new(),
            mlx5: None,
            regions: BTreeMap::new(),
            completions,
            domain: port.context.alloc_pd().map_err(failed("allocate a protection domain"))?,
            events: Events::new(&port)?,
            port,
            needs_doorbell: Vec::new(),
            outstanding: 0,
        })
    }

    pub fn with_gpu_queues(mut self, mlx5: Option<Mlx5>) -> Self {
        self.mlx5 = mlx5;
        self
    }

    fn ring_doorbell(&mut self) -> Result<()> {
        while let Some(peer) = self.needs_doorbell.pop() {
            let link = link_to(&mut self.links, peer)?;
            link.awaits_doorbell = false;
            link.ring_doorbell()?;
        }
        Ok(())
    }

    /// Retires a batch of finished requests, including failed ones. Returns whether there were any.
    fn poll(&mut self, mut complete: impl FnMut(Ticket)) -> Result<bool> {
        let mut entries = [MaybeUninit::<ibv_wc>::uninit(); POLL_BATCH];
        // SAFETY: the queue is alive, and `entries` has `POLL_BATCH` elements. The C function is
        // called directly because `sideway`'s poll would allocate.
        let count = unsafe {
            ibv_poll_cq(
                self.completions.cq().as_ptr(),
                POLL_BATCH as i32,
                entries.as_mut_ptr().cast(),
            )
        };
        let count = usize::try_from(count).map_err(|_| {
            Error::System(format!("polling {} failed; read the kernel's log", self.port.name))
        })?;
        self.outstanding = self.outstanding.saturating_sub(count);
        let mut failure = None;
        for entry in &entries[..count] {
            let entry = entry.as_ptr();
            // SAFETY: drivers fill in these fields of every entry, even a failed one.
            let (peer, status) = unsafe { (Rank((*entry).wr_id as u32), (*entry).status) };
            let ticket = link_to(&mut self.links, peer)?.retire();
            if status == ibv_wc_status::IBV_WC_SUCCESS {
                ticket.into_iter().for_each(&mut complete);
            } else if failure.is_none() {
                // SAFETY: drivers fill in `vendor_err` for a failed entry.
                let why = faults::explain(status, unsafe { (*entry).vendor_err }, &self.port.name);
                failure = Some(Error::Peer(peer, why));
            }
        }
        failure.map_or(Ok(count > 0), Err)
    }

    fn check_events(&mut self) -> Result<()> {
        self.events.check(&self.port, |queue_pair| {
            let mut links = self.links.iter();
            links
                .find(|(_, link)| link.connect_info().queue_pair == queue_pair)
                .map(|(&peer, _)| peer)
        })
    }
}

fn link_to(links: &mut BTreeMap<Rank, Link>, peer: Rank) -> Result<&mut Link> {
    links.get_mut(&peer).ok_or_else(|| Error::System(format!("rank {peer} has not been invited")))
}

impl Endpoint for Verbs {
    fn properties(&self) -> Properties {
        let Port { name, port_info, gid_index, pkey_index, .. } = &self.port;
        let mtu = 128 << port_info.mtu as u32;
        let description = format!(
            "{name}, {port_info}, GID index {gid_index}, key index {pkey_index}, MTU {mtu}"
        );
        Properties {
            description,
            is_ordered: self.port.keeps_order,
            copied_bytes: 0,
            needs_stream: false,
        }
    }

    unsafe fn register(&mut self, region: Region) -> Result<Key> {
        // SAFETY: the caller keeps the memory for as long as `regions` holds the registration.
        let registered =
            unsafe { Registration::new(&self.domain, region, self.port.relaxed_ordering) }?;
        let key = Key { base: region.address, token: registered.token() };
        self.regions.insert(region.id, registered);
        Ok(key)
    }

    fn deregister(&mut self, region: RegionId) {
        self.regions.remove(&region);
    }

    fn invite(&mut self, peer: Rank) -> Result<Vec<u8>> {
        if self.links.contains_key(&peer) {
            return Err(Error::System(format!("rank {peer} has already been invited")));
        }
        let link = Link::new(&self.port, &self.domain, &self.completions, peer)?;
        let mut connect_info = *link.connect_info();
        if let Some(mlx5) = self.mlx5 {
            let second = GpuLink::new(mlx5, &self.port, &self.domain, peer)?;
            let ConnectInfo { queue_pair, first_packet, .. } = *second.link().connect_info();
            connect_info.for_gpu = Some((queue_pair, first_packet));
            self.gpu_links.insert(peer, second);
        }
        self.links.insert(peer, link);
        self.needs_doorbell.reserve(self.links.len());
        Ok(connect_info.encode())
    }

    fn connect(&mut self, peer: Rank, connect_info: &[u8], _: Option<TcpStream>) -> Result<()> {
        let why = "its card is not this version's for verbs; run one version on one network";
        let connect_info =
            ConnectInfo::decode(connect_info).ok_or_else(|| Error::Peer(peer, why.into()))?;
        if let Some(second) = self.gpu_links.get(&peer) {
            let lacking = || Error::Peer(peer, "it has no queue for the GPU".into());
            let (queue_pair, first_packet) = connect_info.for_gpu.ok_or_else(lacking)?;
            let theirs = ConnectInfo { queue_pair, first_packet, ..connect_info };
            second.link().connect(&self.port, &theirs)?;
        }
        link_to(&mut self.links, peer)?.connect(&self.port, &connect_info)
    }

    fn gpu_queue(&self, peer: Rank) -> Option<GpuQueue> {
        self.gpu_links.get(&peer).map(|link| link.queue.clone())
    }

    fn local_token(&self, region: RegionId) -> u64 {
        self.regions.get(&region).map_or(0, Registration::local_token)
    }

    fn post(&mut self, operation: Operation) -> Result<bool> {
        let local_key = match operation.action {
            Action::Put { region, .. } | Action::Get { region, .. } => {
                let unknown = || Error::System(format!("region {} is not registered", region.0));
                self.regions.get(&region).ok_or_else(unknown)?.local_key(operation.action)
            }
            Action::Store(_) => 0,
        };
        let room = self.port.completion_depth - self.outstanding;
        let link = link_to(&mut self.links, operation.peer)?;
        let requests = link.post(operation, local_key, room)?;
        if requests > 0 && !mem::replace(&mut link.awaits_doorbell, true) {
            self.needs_doorbell.push(operation.peer);
        }
        self.outstanding += requests;
        Ok(requests > 0)
    }

    fn progress(&mut self, completed: &mut Vec<Ticket>) -> Result<bool> {
        let has_sent = !self.needs_doorbell.is_empty();
        self.ring_doorbell()?;
        let has_retired = self.outstanding > 0 && self.poll(|ticket| completed.push(ticket))?;
        if self.events.is_due() {
            self.check_events()?;
        }
        Ok(has_sent || has_retired)
    }
}

impl Drop for Verbs {
    fn drop(&mut self) {
        let start = Instant::now();
        // Go on after an error, so that the requests on the other connections can still finish.
        while self.outstanding > 0 && start.elapsed() < LINGER {
            if let Err(error) = self.ring_doorbell().and(self.poll(drop)) {
                tracing::debug!("while closing: {error}");
            }
            std::thread::yield_now();
        }
        if let Err(error) = self.check_events() {
            tracing::debug!("while closing: {error}");
        }
        if self.events.is_device_lost {
            // Leak the queues of a lost device. Destroying them would fail, and `sideway` would
            // panic.
            let links = (mem::take(&mut self.links), mem::take(&mut self.gpu_links));
            mem::forget((links, self.completions.clone()));
        }
    }
}
