//! Virtual RDMA NICs.
//!
//! A connection has several queue pairs, and each transfer goes to one of them at random. The
//! transfers of one queue pair take effect in order, and those of different queue pairs in any
//! order. A long transfer arrives in pieces, also in any order. As with PCIe's relaxed ordering, a
//! put completes before it has arrived. Only a later store to the same peer waits for its arrival.
//!
//! Transfers come from a proxy, or from the queues that `mlx5` describes.

mod mlx5;

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use hocket_plan::abi::NicQueue;
use hocket_virtual_protocol::{Code, GpuId, Handle, Post, ProcessId, Refusal, Transfer};
use rand::RngExt;
use rand::seq::SliceRandom;

use crate::handles::Handles;
use crate::hardware::Fault;
use crate::model::{
    AddressSpace, Event, Home, Level, Message, Operation, Origin, Place, TimelineId, Unit, View,
};
use crate::pcie::Nic;
use crate::ptx::Scope;
use crate::world::{Stall, World};
use mlx5::{SendQueue, Syndrome};

const QUEUE_PAIRS: u32 = 3;
const PIECES: usize = 4;

/// Who learns that a transfer has completed: a proxy or the GPU's queue with this number.
#[derive(Clone, Copy)]
enum Poster {
    Proxy,
    Queue(u64),
}

struct Region {
    endpoint: Handle,
    place: Place,
    addresses: Range<u64>,
}

struct Endpoint {
    process: ProcessId,
    nic: Nic,
    /// The GPU whose proxy uses the endpoint, which is that of its first region.
    gpu: Option<GpuId>,
    /// Whether that region is in the GPU's memory. Kernels then poll their signals there, so a word
    /// that arrives in host memory is for the host's threads.
    is_direct: bool,
    /// The tickets that have completed, each with all that is ordered before its completion.
    completed: Vec<(u64, Rc<View>)>,
    /// The same for the GPU's queues, each with the queue's number.
    completed_entries: Vec<(u64, u64, Rc<View>)>,
    error: Option<String>,
}

/// The transfers of one queue pair. The puts that have completed but have not arrived
/// wait in a queue of this kind too.
struct QueuePair {
    timeline: TimelineId,
    /// All that is ordered before the end of the last transfer.
    view: Rc<View>,
    transfers: VecDeque<InFlight>,
    stall: Stall,
}

struct InFlight {
    /// The ticket to complete, unless that has been done.
    ticket: Option<(Poster, u64)>,
    view: View,
    /// The source, until it has been read into `data`.
    from: Option<Place>,
    data: Vec<u8>,
    to: Place,
    is_strong: bool,
    may_complete_early: bool,
    /// The operation and the pieces that have yet to be written, once the transfer has begun.
    progress: Option<(Rc<Operation>, Vec<Range<usize>>)>,
}

pub struct Nics {
    endpoints: Handles<Endpoint>,
    regions: Handles<Region>,
    /// By the endpoint, the peer's endpoint and a number.
    queue_pairs: BTreeMap<(Handle, Handle, u32), QueuePair>,
    send_queues: BTreeMap<u64, SendQueue>,
    last_queue: u64,
}

impl Default for Nics {
    fn default() -> Self {
        Self {
            endpoints: Handles::new("an endpoint", Code::InvalidHandle),
            regions: Handles::new("a registered region", Code::InvalidHandle),
            queue_pairs: BTreeMap::new(),
            send_queues: BTreeMap::new(),
            last_queue: 0x100,
        }
    }
}

impl Nics {
    pub fn open(&mut self, process: ProcessId, nic: Nic) -> Handle {
        let (gpu, is_direct, completed, completed_entries, error) = Default::default();
        self.endpoints.add(Endpoint {
            process,
            nic,
            gpu,
            is_direct,
            completed,
            completed_entries,
            error,
        })
    }

    /// Drops the transfers that the endpoint has not completed.
    pub fn close(&mut self, endpoint: Handle) {
        self.endpoints.remove(endpoint).ok();
        self.regions.retain(|region| region.endpoint != endpoint);
        self.queue_pairs.retain(|&(own, ..), _| own != endpoint);
        self.send_queues.retain(|_, queue| queue.endpoint != endpoint);
    }

    /// Adds a queue from one endpoint to another, and returns its number.
    pub fn add_queue(
        &mut self,
        world: &mut World,
        ends: [Handle; 2],
        (layout, first): (NicQueue, u64),
        space: Rc<RefCell<AddressSpace>>,
    ) -> u64 {
        self.last_queue += 1;
        let layout = NicQueue { number: self.last_queue, ..layout };
        self.send_queues.insert(layout.number, SendQueue::new(world, ends, (layout, first), space));
        layout.number
    }

    pub fn register(
        &mut self,
        endpoint: Handle,
        place: Place,
        address: u64,
        bytes: u64,
    ) -> Result<Handle, Refusal> {
        let own = self.endpoints.get_mut(endpoint)?;
        if let (None, home @ (Home::Gpu(gpu) | Home::Host(gpu))) = (own.gpu, place.allocation.home)
        {
            (own.gpu, own.is_direct) = (Some(gpu), home == Home::Gpu(gpu));
        }
        Ok(self.regions.add(Region { endpoint, place, addresses: address..address + bytes }))
    }

    pub fn deregister(&mut self, key: Handle) {
        self.regions.remove(key).ok();
    }

    /// The memory at an offset in a region of `endpoint`.
    fn locate(
        &self,
        endpoint: Handle,
        key: Handle,
        offset: impl FnOnce(&Region) -> u64,
        bytes: u32,
    ) -> Result<Place, String> {
        let region = self.regions.get(key).ok().filter(|region| region.endpoint == endpoint);
        let region = region.ok_or("the region is not registered")?;
        let (offset, length) = (offset(region), region.addresses.end - region.addresses.start);
        match offset.saturating_add(bytes.into()) <= length {
            true => Ok(region.place.plus(offset)),
            false => Err("the transfer lies outside its region".into()),
        }
    }

    fn post(
        &mut self,
        world: &mut World,
        endpoint: Handle,
        (poster, view): (Poster, View),
        post: &Post,
    ) -> Result<(), (Syndrome, String)> {
        if let [Ok(own), Ok(peer)] =
            [endpoint, post.peer].map(|it| self.endpoints.get(it).map(|it| it.nic))
            && (world.hardware.has(Fault::SeparateRails) && own.rail != peer.rail
                || [own, peer].iter().any(|nic| world.hardware.has(Fault::DeadNic(nic.number))))
        {
            return Err((
                Syndrome::NoAnswer,
                format!("{} got no answer from {}", own.name(), peer.name()),
            ));
        }
        let remote = |bytes| {
            self.locate(post.peer, post.key, |_| post.offset, bytes)
                .map_err(|why| (Syndrome::RemoteAccess, why))
        };
        let local = |key, address: u64, bytes| {
            self.locate(endpoint, key, |it| address.wrapping_sub(it.addresses.start), bytes)
                .map_err(|why| (Syndrome::LocalProtection, why))
        };
        let (from, to, data) = match post.transfer {
            Transfer::Put { key, address, bytes } => {
                (Some(local(key, address, bytes)?), remote(bytes)?, vec![0; bytes as usize])
            }
            Transfer::Get { key, address, bytes } => {
                (Some(remote(bytes)?), local(key, address, bytes)?, vec![0; bytes as usize])
            }
            Transfer::Store(word) => (None, remote(8)?, word.to_le_bytes().into()),
        };
        let mut transfer = InFlight {
            ticket: Some((poster, post.ticket)),
            view,
            // A single byte cannot be torn either.
            is_strong: from.is_none() || data.len() == 1,
            may_complete_early: matches!(post.transfer, Transfer::Put { .. }),
            from,
            data,
            to,
            progress: None,
        };
        let mut number = world.random.random_range(0..QUEUE_PAIRS);
        if matches!(post.transfer, Transfer::Store(_))
            && !world.hardware.has(Fault::RelaxedOrdering)
            && let Some(arriving) = self.queue_pairs.get(&(endpoint, post.peer, QUEUE_PAIRS))
        {
            match arriving.transfers.is_empty() {
                true => transfer.view.join(&arriving.view, Level::Aliased),
                false => number = QUEUE_PAIRS,
            }
        }
        self.queue_pair(world, (endpoint, post.peer, number)).transfers.push_back(transfer);
        world.note_progress();
        Ok(())
    }

    fn queue_pair(&mut self, world: &mut World, key: (Handle, Handle, u32)) -> &mut QueuePair {
        self.queue_pairs.entry(key).or_insert_with(|| QueuePair {
            timeline: world.new_timeline(),
            view: Rc::default(),
            transfers: VecDeque::new(),
            stall: Stall::default(),
        })
    }

    /// Posts transfers, and returns the tickets that have completed.
    pub fn progress(
        &mut self,
        world: &mut World,
        handle: Handle,
        posts: &[Post],
    ) -> Result<Vec<u64>, Refusal> {
        let gpu = self.endpoints.get(handle)?.gpu;
        let gpu = gpu.ok_or_else(|| Code::InvalidValue.because("the endpoint has no region"))?;
        let outcome = posts.iter().try_for_each(|post| {
            let view = world.host.posted_by(gpu);
            self.post(world, handle, (Poster::Proxy, view), post).map_err(|(_, why)| why)
        });
        let endpoint = self.endpoints.get_mut(handle)?;
        endpoint.error = endpoint.error.take().or(outcome.err());
        if let Some(error) = &endpoint.error {
            return Err(Code::InvalidValue.because(error));
        }
        let complete = |(ticket, view): (u64, Rc<View>)| {
            world.host.complete_for(gpu, &view);
            ticket
        };
        Ok(endpoint.completed.drain(..).map(complete).collect())
    }

    /// Gives each queue pair its turn, and returns whether any has transfers left.
    pub fn advance(&mut self, world: &mut World) -> bool {
        let mut overtakable = Vec::new();
        for (&(own, peer, _), pair) in
            self.queue_pairs.iter_mut().filter(|(_, it)| !it.transfers.is_empty())
        {
            let Ok(endpoint) = self.endpoints.get_mut(own) else { continue };
            if !pair.stall.holds(world, 3, 12) {
                overtakable.extend(
                    pair.advance(world, endpoint).map(|write| ((own, peer, QUEUE_PAIRS), write)),
                );
            }
        }
        for (key, write) in overtakable {
            self.queue_pair(world, key).transfers.push_back(write);
        }
        self.advance_send_queues(world);
        self.queue_pairs.values().any(|pair| !pair.transfers.is_empty())
            || self.send_queues.values().any(|queue| queue.is_busy(world))
    }

    fn advance_send_queues(&mut self, world: &mut World) {
        let mut queues = std::mem::take(&mut self.send_queues);
        for (&number, queue) in &mut queues {
            let Ok(endpoint) = self.endpoints.get_mut(queue.endpoint) else { continue };
            for (_, entry, view) in endpoint.completed_entries.extract_if(.., |it| it.0 == number) {
                queue.finish(entry, Ok(view));
            }
            let owner = endpoint.gpu.map(|gpu| (endpoint.process, gpu));
            if queue.is_busy(world)
                && let Some((post, view)) = queue.advance(world, owner)
                && let Err((syndrome, _)) =
                    self.post(world, queue.endpoint, (Poster::Queue(number), view), &post)
            {
                queue.finish(post.ticket, Err(syndrome));
            }
        }
        self.send_queues = queues;
    }
}

impl QueuePair {
    /// Takes one step of the first transfer. Returns that transfer if it has completed early.
    fn advance(&mut self, world: &mut World, endpoint: &mut Endpoint) -> Option<InFlight> {
        let (transfer, gpu) = (self.transfers.front_mut()?, endpoint.gpu?);
        world.note_progress();
        let (operation, pieces) = transfer.progress.get_or_insert_with(|| {
            transfer.view.join(&self.view, Level::Aliased);
            transfer.view.promote(Level::Ordered);
            let (bytes, origin) = (transfer.data.len(), Origin::Nic);
            let step = bytes.div_ceil(PIECES).next_multiple_of(4096);
            let mut pieces: Vec<_> =
                (0..bytes).step_by(step).map(|at| at..bytes.min(at + step)).collect();
            pieces.shuffle(&mut world.random);
            (world.new_operation(self.timeline, (endpoint.process, gpu), origin), pieces)
        });
        let (operation, mut is_early) = (operation.clone(), false);
        if let Some(from) = transfer.from.take() {
            let event = Event::of_operation(&operation, world.tick(), false);
            world.read_as(event, &mut transfer.view, &from, &mut transfer.data);
            transfer.view.add_threads(&operation.stamp(0, Unit::Block, world.tick()), 1);
            is_early = std::mem::take(&mut transfer.may_complete_early);
        } else if let Some(piece) = pieces.pop() {
            let released = Rc::new(transfer.view.clone());
            let is_in_host = matches!(transfer.to.allocation.home, Home::Host(_));
            if transfer.is_strong && endpoint.is_direct && is_in_host {
                world.host.synchronise(&released);
            }
            let message = Message {
                released: std::array::from_fn(|_| Some(released.clone())),
                at_barrier: None,
            };
            let event = Event {
                scope: transfer.is_strong.then_some(Scope::System),
                message: transfer.is_strong.then(|| message.into()),
                ..Event::of_operation(&operation, world.tick(), true)
            };
            world.write_as(
                event,
                &transfer.view,
                &transfer.to.plus(piece.start as u64),
                &transfer.data[piece],
            );
        }
        if !is_early && !pieces.is_empty() {
            return None;
        }
        let mut transfer = self.transfers.pop_front()?;
        self.view = world.end_of(&operation, transfer.view.clone());
        match transfer.ticket.take() {
            Some((Poster::Proxy, ticket)) => endpoint.completed.push((ticket, self.view.clone())),
            Some((Poster::Queue(queue), entry)) => {
                endpoint.completed_entries.push((queue, entry, self.view.clone()));
            }
            None => {}
        }
        is_early.then_some(InFlight { progress: None, ..transfer })
    }
}
