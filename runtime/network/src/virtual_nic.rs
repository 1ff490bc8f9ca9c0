//! The NICs of a virtual machine. The machine moves the data, and reorders transfers wherever verbs
//! allows that.

use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hocket_plan::abi::NicQueue;
use hocket_plan::{NameFilter, Rank};
use hocket_virtual_protocol::{
    Call, Caller, Connection, Handle, NicRequest, Post, Refusal, Request, Transfer, sysfs,
};
use rustc_hash::FxHashMap;

use crate::pages::Words;
use crate::{
    Action, Endpoint, Error, GpuQueue, Key, Network, Operation, Properties, Region, RegionId,
    Result, Ticket,
};

/// The network of a virtual machine, which exists only for programs that run on one.
pub const VIRTUAL: Network = Network {
    is_rdma: true,
    needs_receiver: false,
    is_collective: false,
    is_usual: true,
    remedy: "use it with --backend virtual",
    devices: |settings| {
        let absent = |why: &str| Error::Absent(why.into());
        let sysfs = sysfs().ok_or_else(|| absent("the ranks are not on a virtual machine"))?;
        let names = sysfs.join("class/infiniband").read_dir().into_iter().flatten().flatten();
        let names = names.filter_map(|entry| entry.file_name().into_string().ok());
        let names: Vec<_> =
            names.filter(|name| NameFilter(&settings.devices).allows(name, None)).collect();
        if names.is_empty() { Err(absent("the virtual host has no NIC")) } else { Ok(names) }
    },
    open: |name, settings| Ok(Box::new(VirtualNic::open(name, settings.has_gpu_queues)?)),
};

/// A GPU's queue is short, and its count starts near the end of the 16 bits that an entry has for
/// it. Both therefore wrap in every run.
const SLOTS: u64 = 8;
const FIRST_ENTRY: u64 = (1 << 16) - 2 * SLOTS;

struct VirtualNic {
    name: String,
    /// The GPU's queues, if the settings ask for them.
    gpu_queues: Option<FxHashMap<Rank, GpuQueue>>,
    connection: Connection,
    endpoint: Handle,
    keys: FxHashMap<RegionId, Handle>,
    peers: FxHashMap<Rank, Handle>,
    /// The transfers that the next call of `progress` hands to the machine.
    posts: Vec<Post>,
    /// The number of transfers that have been posted and have not completed.
    outstanding: usize,
}

fn failed(refusal: Refusal) -> Error {
    Error::System(refusal.why)
}

impl VirtualNic {
    fn open(name: &str, has_gpu_queues: bool) -> Result<Self> {
        let (keys, peers, posts) = Default::default();
        let connection = Connection::open().map_err(failed)?;
        let gpu_queues = has_gpu_queues.then(FxHashMap::default);
        let mut nic = Self {
            name: name.into(),
            gpu_queues,
            connection,
            endpoint: 0,
            keys,
            peers,
            posts,
            outstanding: 0,
        };
        nic.endpoint = nic.call(NicRequest::Open { name: name.into() })?[0];
        Ok(nic)
    }

    /// Prepares a queue's memory as libmlx5 does, with a page for each part.
    fn add_gpu_queue(&self, peer: Handle) -> Result<GpuQueue> {
        let page = rustix::param::page_size();
        let words = Arc::new(Words::new(4 * page / 8)?);
        let [entries, completions, records, doorbell] =
            [0, 1, 2, 3].map(|index| words.as_ptr() as u64 + index * page as u64);
        words[page / 8..2 * page / 8].iter().for_each(|word| word.store(0xf0 << 56, Relaxed));
        words[2 * page / 8].store(FIRST_ENTRY.to_be(), Relaxed);
        words[2 * page / 8 + 8].store((FIRST_ENTRY << 32).to_be(), Relaxed);
        let layout = NicQueue {
            number: 0,
            entries,
            entry_slots: SLOTS,
            completions,
            completion_slots: SLOTS,
            posted_record: records,
            completed_record: records + 64,
            doorbell,
        };
        let (endpoint, fields) = (self.endpoint, bytemuck::cast(layout));
        let number =
            self.call(NicRequest::AddQueue { endpoint, peer, fields, first: FIRST_ENTRY })?;
        // SAFETY: all the addresses lie in `words`.
        Ok(unsafe { GpuQueue::mlx5(&self.name, NicQueue { number: number[0], ..layout }, words) })
    }

    fn call(&self, request: NicRequest) -> Result<Vec<u64>> {
        let call = Call { caller: Caller::of_process(), request: Request::Nic(request) };
        self.connection.call(&call).map(|reply| reply.words().to_vec()).map_err(failed)
    }
}

impl Endpoint for VirtualNic {
    fn properties(&self) -> Properties {
        let description = "a virtual NIC".into();
        Properties { description, is_ordered: false, copied_bytes: 0, needs_stream: false }
    }

    unsafe fn register(&mut self, Region { id, address, bytes, .. }: Region) -> Result<Key> {
        let token = self.call(NicRequest::Register { endpoint: self.endpoint, address, bytes })?[0];
        self.keys.insert(id, token);
        Ok(Key { base: 0, token: self.local_token(id) })
    }

    fn local_token(&self, region: RegionId) -> u64 {
        self.keys.get(&region).map_or(0, |key| key << 32 | key)
    }

    fn gpu_queue(&self, peer: Rank) -> Option<GpuQueue> {
        self.gpu_queues.as_ref()?.get(&peer).cloned()
    }

    fn deregister(&mut self, region: RegionId) {
        // This fails only if the machine has gone, and the region with it.
        self.keys.remove(&region).map(|key| self.call(NicRequest::Deregister { key }));
    }

    fn invite(&mut self, _: Rank) -> Result<Vec<u8>> {
        Ok(self.endpoint.to_le_bytes().into())
    }

    fn connect(&mut self, peer: Rank, connect_info: &[u8], _: Option<TcpStream>) -> Result<()> {
        let endpoint = connect_info
            .try_into()
            .map_err(|_| Error::Peer(peer, "it has another kind of NIC".into()))?;
        let endpoint = u64::from_le_bytes(endpoint);
        let queue = self.gpu_queues.is_some().then(|| self.add_gpu_queue(endpoint)).transpose()?;
        self.gpu_queues.as_mut().zip(queue).and_then(|(all, queue)| all.insert(peer, queue));
        self.peers.insert(peer, endpoint);
        Ok(())
    }

    fn post(&mut self, Operation { peer, key, offset, action, ticket }: Operation) -> Result<bool> {
        // The machine refuses the handle 0, as it does any unknown one.
        let key_of = |region| self.keys.get(&region).copied().unwrap_or(0);
        let transfer = match action {
            Action::Put { region, address, bytes } => {
                Transfer::Put { key: key_of(region), address, bytes }
            }
            Action::Get { region, address, bytes } => {
                Transfer::Get { key: key_of(region), address, bytes }
            }
            Action::Store(word) => Transfer::Store(word),
        };
        let peer = self.peers.get(&peer).copied().unwrap_or(0);
        self.posts.push(Post { ticket: ticket.0, peer, key: key.token >> 32, offset, transfer });
        self.outstanding += 1;
        Ok(true)
    }

    fn progress(&mut self, completed: &mut Vec<Ticket>) -> Result<bool> {
        if self.outstanding == 0 {
            return Ok(false);
        }
        let posts = std::mem::take(&mut self.posts);
        let tickets = self.call(NicRequest::Progress { endpoint: self.endpoint, posts })?;
        self.outstanding -= tickets.len();
        completed.extend(tickets.iter().copied().map(Ticket));
        Ok(!tickets.is_empty())
    }
}
