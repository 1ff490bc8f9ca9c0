//! The rings of kernels that post to the NIC by themselves (GDAKI), and the tables that they read.
//!
//! The queues stay in the host memory that the NIC's driver has allocated, and are mapped for the
//! GPU. Mapping memory may wait for running kernels, so all connections are made at set-up.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::Ordering::Release;
use std::sync::{Mutex, MutexGuard};

use bytemuck::{Zeroable, bytes_of, cast_slice};
use hocket_network::{GpuQueue, RegionId};
use hocket_plan::Rank;
use hocket_plan::abi::{Descriptor, ListedRegion, Posting, Queue, Ring, RingHeader};

use super::proxies::Proxies;
use super::proxy::Proxy;
use crate::device::{Memory, RankDevice};
use crate::error::{Error, Result, usage};

pub struct GpuRings {
    pub posting: Posting,
    /// The rings, in the order of those that proxies read.
    pub rings: Memory,
    contexts: Vec<Context>,
}

struct Context {
    queues: Memory,
    /// The first node of the list of regions. It is in the GPU's memory, as most requests need it.
    workspace: Memory,
    /// The other nodes in host memory, where they can change while kernels run. The first is a node
    /// without a region, which the workspace's node points to. The newest region comes next.
    nodes: Mutex<Vec<(Option<RegionId>, Memory)>>,
    _mappings: Vec<Memory>,
}

impl GpuRings {
    /// Maps each peer's queue for the GPU, and makes the rings. The proxies have connected to
    /// `peers`, and have registered the workspace.
    pub fn new(
        proxies: &Proxies,
        device: &RankDevice,
        peers: &[Rank],
        ring_bytes: u64,
        sink: u64,
    ) -> Result<Self> {
        let mut posting = Posting::Proxy;
        let mut contexts = Vec::new();
        for context in 0..proxies.count() {
            let proxy = || proxies.lock(context);
            let ranks = proxy().links.len();
            let closed = device.allocate_in_host(8 * ranks as u64)?;
            let (mut queues, mut mappings) = (vec![Queue::zeroed(); ranks], BTreeMap::new());
            for &peer in peers {
                let Some(queue) = proxy().endpoint.gpu_queue(peer) else {
                    return usage("a GPU can post only to mlx5 NICs, through verbs");
                };
                let address = closed.address + 8 * u64::from(peer.0);
                let is_closed = Memory::new(address, 8, closed.owner.clone());
                queues[peer.index()] = map_queue(&queue, device, &mut mappings, address)?;
                posting = queue.posting();
                proxy().gpu_watch.add(peer, queue, is_closed);
            }
            let head = device.allocate_in_host(size_of::<ListedRegion>() as u64)?;
            contexts.push(Context {
                queues: device.upload(cast_slice(&queues))?,
                workspace: device.allocate((size_of::<ListedRegion>() + 16 * ranks) as u64)?,
                nodes: vec![(None, head)].into(),
                _mappings: mappings.into_values().collect(),
            });
        }
        let mut bytes = vec![0; ring_bytes as usize];
        for (ring, context) in bytes.chunks_mut(Ring::BYTES as usize).zip(contexts.iter().cycle()) {
            let (queues, regions) = (context.queues.address, context.workspace.address);
            ring[..size_of::<RingHeader>()].copy_from_slice(bytes_of(&RingHeader {
                queues,
                regions,
                sink,
            }));
        }
        let own = Self { posting, rings: device.upload(&bytes)?, contexts };
        own.list(proxies, device, RegionId(Descriptor::WORKSPACE)).map(|()| own)
    }

    /// Lets kernels use a region whose keys the proxies have.
    pub fn list(&self, proxies: &Proxies, device: &RankDevice, id: RegionId) -> Result<()> {
        for (index, context) in self.contexts.iter().enumerate() {
            let mut nodes = context.nodes();
            let is_workspace = id.0 == Descriptor::WORKSPACE;
            let next = nodes.get(usize::from(!is_workspace)).map_or(0, |(_, node)| node.address);
            let words = node(&proxies.lock(index), id, next);
            if is_workspace {
                // SAFETY: no call runs while the workspace is not registered.
                unsafe { device.write(context.workspace.address, cast_slice(&words)) }?;
                continue;
            }
            let memory = device.allocate_in_host(8 * words.len() as u64)?;
            (0..).step_by(8).zip(words).for_each(|(offset, word)| store(&memory, offset, word));
            store(&nodes[0].1, offset_of!(ListedRegion, next), memory.address);
            nodes.insert(1, (Some(id), memory));
        }
        Ok(())
    }

    /// Removes a region from the kernels' list. No call may be running.
    pub fn unlist(&self, id: RegionId) {
        for mut nodes in self.contexts.iter().map(Context::nodes) {
            if let Some(at) = nodes.iter().position(|(listed, _)| *listed == Some(id)) {
                let next = nodes.get(at + 1).map_or(0, |(_, node)| node.address);
                store(&nodes[at - 1].1, offset_of!(ListedRegion, next), next);
                nodes.remove(at);
            }
        }
    }
}

impl Context {
    fn nodes(&self) -> MutexGuard<'_, Vec<(Option<RegionId>, Memory)>> {
        self.nodes.lock().expect("nothing panics under it")
    }
}

fn store(node: &Memory, offset: usize, word: u64) {
    // SAFETY: the node is in host memory, and kernels read its words atomically.
    unsafe { node.word(offset as u64) }.store(word, Release);
}

/// The words of a region's node.
fn node(proxy: &Proxy, id: RegionId, next: u64) -> Vec<u64> {
    let region = proxy.regions.iter().rfind(|it| it.id == id).expect("it has been registered");
    let Memory { address, bytes, .. } = region.memory;
    let local_token = proxy.endpoint.local_token(id);
    let start = [ListedRegion { next, number: id.0.into(), address, bytes, local_token }];
    let keys = region.keys.iter().flat_map(|key| [key.base, key.token]);
    cast_slice(&start).iter().copied().chain(keys).collect()
}

fn map_queue(
    queue: &GpuQueue,
    device: &RankDevice,
    mappings: &mut BTreeMap<u64, Memory>,
    is_closed: u64,
) -> Result<Queue> {
    let map = |pages: Range<u64>, is_register| match mappings.entry(pages.start) {
        Entry::Occupied(known) => Ok::<_, Error>(known.get().address),
        Entry::Vacant(entry) => {
            let memory = Memory::new(pages.start, pages.end - pages.start, queue.owner());
            Ok(entry.insert(device.map_from_host(memory, is_register)?).address)
        }
    };
    let (nic, first) = (queue.mapped(map)?, queue.taken().into());
    Ok(Queue {
        nic,
        is_closed,
        reserved: first,
        posted: first,
        completed: first,
        ..Queue::zeroed()
    })
}
