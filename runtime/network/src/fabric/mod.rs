//! The libfabric network, which uses reliable datagram endpoints. It is how Hocket uses AWS's EFA.
//!
//! This code has run only on the `tcp` provider. It has never run on EFA or another NIC, or with
//! GPU memory.
//!
//! A write completes once it has been delivered. There are no connections whose end could tell a
//! peer that this rank has left. So each endpoint has a *close flag* for every rank. An endpoint
//! that is dropped sets its flag on each peer, and the peer then stops writing to it.
//!
//! The `tcp` provider does not meet all the requirements of [`Endpoint`], and is fit only for
//! tests:
//!
//! - It copies a store like any other bytes, so a reader may see half of the word.
//! - It finishes a peer's transfer that has begun, even if the region is deregistered meanwhile.
//! - Anyone who reaches its port can stall `progress`, by sending half a connection request and
//!   keeping the socket open.

mod library;
mod nic;
mod offers;
mod slots;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::net::TcpStream;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use hocket_plan::Rank;
use rustc_hash::FxHashMap;

use self::library::sys::{FI_MR_ENDPOINT, fi_addr_t, fi_cq_entry};
use self::nic::{Completions, LOCAL_ACCESS, Memory, Nic, REMOTE_ACCESS, Transfer};
use self::offers::Info;
use self::slots::{Request, Slots};
use crate::pages::Words;
use crate::{
    Action, Endpoint, Error, Key, Network, Operation, Placement, Properties, Region, RegionId,
    Result, Settings, Ticket,
};

const MAX_REQUESTS: usize = 1024;
/// The most peers that one endpoint connects to.
const MAX_PEERS: usize = 1 << 14;

/// How long dropping waits for the close flags to be delivered. With a software provider, that
/// happens only while the peer calls `progress`.
const LINGER: Duration = Duration::from_millis(500);

/// The network that uses a libfabric provider, such as AWS's EFA.
pub const LIBFABRIC: Network = Network {
    is_rdma: true,
    needs_receiver: false,
    is_collective: false,
    is_usual: true,
    remedy: "see `fi_info`, and choose with --provider",
    devices,
    open,
};

fn devices(settings: &Settings) -> Result<Vec<String>> {
    Ok(offers::find(settings)?.iter().map(Info::device).collect())
}

fn open(device: &str, settings: &Settings) -> Result<Box<dyn Endpoint>> {
    let offer = offers::find(settings)?.into_iter().find(|offer| offer.device() == device);
    let offer = offer.ok_or_else(|| Error::Absent(format!("libfabric has no NIC {device}")))?;
    Ok(Box::new(Fabric::new(offer)?))
}

#[derive(Clone, Copy)]
struct Peer {
    address: fi_addr_t,
    /// The key of this rank's close flag on the peer.
    close_flag: Key,
}

/// A libfabric endpoint. The order of the fields matters: the registrations must be dropped before
/// the NIC, and the NIC before the memory that it uses.
struct Fabric {
    regions: FxHashMap<RegionId, Memory>,
    words_memory: Memory,
    close_flags_memory: Memory,
    nic: Nic,
    slots: Slots,
    /// A close flag for each invited peer, which that peer sets when it leaves.
    close_flags: Words,
    close_flag_of: FxHashMap<Rank, usize>,
    peers: FxHashMap<Rank, Peer>,
    /// Requests that have been accepted but are not with the provider now. A free slot is reserved
    /// for each of them.
    waiting: VecDeque<Request>,
    max_piece_bytes: usize,
}

// SAFETY: FI_THREAD_DOMAIN lets any thread use a domain's objects, one thread at a time.
unsafe impl Send for Fabric {}

impl Fabric {
    fn new(offer: Info) -> Result<Self> {
        let requests = offer.queue_length().clamp(1, MAX_REQUESTS);
        let max_piece_bytes = offer.max_message_bytes().max(8);
        let slots = Slots::new(requests)?;
        let close_flags = Words::new(MAX_PEERS)?;
        let nic = Nic::open(offer)?;
        // SAFETY: neither set of words moves, and both are dropped after the NIC.
        let register = |address, bytes: usize, access| unsafe {
            nic.register(address, bytes as u64, Placement::Host, access)
        };
        let words = slots.words();
        Ok(Self {
            regions: FxHashMap::default(),
            words_memory: register(words.as_ptr() as u64, size_of_val(words), LOCAL_ACCESS)?,
            close_flags_memory: register(
                close_flags.as_ptr() as u64,
                8 * MAX_PEERS,
                REMOTE_ACCESS,
            )?,
            nic,
            slots,
            close_flags,
            close_flag_of: FxHashMap::default(),
            peers: FxHashMap::default(),
            waiting: VecDeque::with_capacity(requests),
            max_piece_bytes,
        })
    }

    fn has_left(&self, peer: Rank) -> bool {
        let is_set = |&flag: &usize| self.close_flags[flag].load(Ordering::Acquire) != 0;
        self.close_flag_of.get(&peer).is_some_and(is_set)
    }

    fn requests(&self) -> impl Iterator<Item = &Request> {
        self.slots.requests().chain(&self.waiting)
    }

    /// Checks an operation and turns it into a request, or returns `None` if there is no room. The
    /// value of a store is written to the next vacant slot, so this request must be submitted
    /// before any other.
    fn prepare(&self, operation: Operation) -> Result<Option<Request>> {
        let Operation { peer, key, offset, action, ticket } = operation;
        let refuse = |why: &str| Error::System(format!("cannot post to rank {peer}: {why}"));
        let address = self.peers.get(&peer).ok_or_else(|| refuse("it is not connected"))?.address;
        let has_room = self.slots.vacancies() > self.waiting.len();
        let Some(slot) = self.slots.vacant().filter(|_| has_room) else { return Ok(None) };
        let (region, memory, local, bytes) = match action {
            Action::Store(_) if offset % 8 != 0 => Err(refuse("the store is not aligned"))?,
            Action::Store(value) => {
                self.slots.word(slot).store(value, Ordering::Release);
                (None, &self.words_memory, self.slots.word(slot).as_ptr() as u64, 8)
            }
            Action::Put { region, address, bytes } | Action::Get { region, address, bytes } => {
                let memory =
                    self.regions.get(&region).filter(|memory| memory.holds(address, bytes));
                let memory = memory.ok_or_else(|| refuse("the local memory is not registered"))?;
                (Some(region), memory, address, bytes)
            }
        };
        // Refuse addresses from 2^63 up. None is valid, and a provider's own bounds check might
        // wrap around on them.
        let remote = key.base.checked_add(offset).filter(|&remote| remote < 1 << 63);
        let rest = Transfer {
            is_read: matches!(action, Action::Get { .. }),
            peer: address,
            local,
            descriptor: memory.descriptor,
            remote: remote.ok_or_else(|| refuse("the access is not inside its region"))?,
            token: key.token,
            bytes: bytes as usize,
        };
        Ok(Some(Request { peer, ticket, region, rest }))
    }

    /// Passes the next piece of a request to the provider. Returns false if there is no room.
    fn submit(&mut self, request: Request) -> Result<bool> {
        let Some(slot) = self.slots.vacant() else { return Ok(false) };
        let piece =
            Transfer { bytes: request.rest.bytes.min(self.max_piece_bytes), ..request.rest };
        // SAFETY: the slot stays occupied until the piece completes, and `deregister` stops the
        // endpoint before it releases memory that is in use.
        match unsafe { self.nic.start(piece, self.slots.context(slot)) }? {
            0 => self.slots.occupy(request),
            status if status == -libc::EAGAIN => return Ok(false),
            status => {
                return Err(Error::Peer(request.peer, self.nic.info.library.describe(status)));
            }
        }
        Ok(true)
    }

    fn submit_waiting(&mut self, completed: &mut Vec<Ticket>) -> Result<()> {
        for _ in 0..self.waiting.len() {
            let Some(request) = self.waiting.pop_front() else { break };
            if self.has_left(request.peer) {
                discard(request, completed)?;
            } else if !self.submit(request)? {
                self.waiting.push_back(request);
            }
        }
        Ok(())
    }

    /// Completes a request whose last piece has finished, or else queues its next piece.
    fn complete_piece(&mut self, mut request: Request, completed: &mut Vec<Ticket>) {
        if request.rest.bytes <= self.max_piece_bytes {
            return completed.push(request.ticket);
        }
        request.rest.bytes -= self.max_piece_bytes;
        request.rest.local += self.max_piece_bytes as u64;
        request.rest.remote += self.max_piece_bytes as u64;
        self.waiting.push_back(request);
    }

    /// Sets this rank's close flag on every peer, and waits a bounded time for all requests to
    /// finish.
    fn set_close_flags(&mut self) -> Result<()> {
        let mut remaining: Vec<_> =
            self.peers.iter().map(|(&rank, peer)| (rank, peer.close_flag)).collect();
        let start = Instant::now();
        while start.elapsed() < LINGER
            && (!remaining.is_empty()
                || self.requests().any(|request| !self.has_left(request.peer)))
        {
            // Skip a peer that fails, so that the other peers still get their flags.
            remaining.retain(|&(peer, key)| matches!(self.set_close_flag(peer, key), Ok(false)));
            if let Err(error @ Error::System(_)) = self.progress(&mut Vec::new()) {
                return Err(error);
            }
            std::thread::sleep(Duration::from_micros(50));
        }
        Ok(())
    }

    fn set_close_flag(&mut self, peer: Rank, key: Key) -> Result<bool> {
        self.post(Operation { peer, key, offset: 0, action: Action::Store(1), ticket: Ticket(0) })
    }
}

/// Ends a request to a peer that has left. A write counts as completed, and a read fails.
fn discard(request: Request, completed: &mut Vec<Ticket>) -> Result<()> {
    if request.rest.is_read {
        return Err(Error::Peer(request.peer, "it has left, and cannot answer a get".into()));
    }
    completed.push(request.ticket);
    Ok(())
}

impl Endpoint for Fabric {
    fn properties(&self) -> Properties {
        let info = &self.nic.info;
        let description = format!("libfabric's {} provider on {}", info.provider(), info.device());
        Properties { description, is_ordered: false, copied_bytes: 0, needs_stream: false }
    }

    unsafe fn register(&mut self, region: Region) -> Result<Key> {
        let Region { id, address, bytes, placement } = region;
        if self.regions.contains_key(&id) {
            return Err(Error::System("the region is already registered".into()));
        }
        // SAFETY: the caller keeps the memory valid, and `regions` is dropped before the NIC.
        let memory =
            unsafe { self.nic.register(address, bytes, placement, LOCAL_ACCESS | REMOTE_ACCESS) }?;
        Ok(self.regions.entry(id).or_insert(memory).key)
    }

    fn deregister(&mut self, region: RegionId) {
        if self.requests().any(|request| request.region == Some(region)) {
            self.nic.stop();
        }
        self.regions.remove(&region);
    }

    /// The connection info is the key of the peer's close flag, followed by this endpoint's
    /// address.
    fn invite(&mut self, peer: Rank) -> Result<Vec<u8>> {
        let next = self.close_flag_of.len();
        if next == MAX_PEERS {
            return Err(Error::System(format!("libfabric connects to at most {MAX_PEERS} peers")));
        }
        let flag = *self.close_flag_of.entry(peer).or_insert(next);
        let Key { base, token } = self.close_flags_memory.key;
        let key = [base + 8 * flag as u64, token].map(u64::to_le_bytes);
        Ok([key.as_flattened(), &self.nic.name()?].concat())
    }

    fn connect(&mut self, peer: Rank, connect_info: &[u8], _: Option<TcpStream>) -> Result<()> {
        let foreign = || Error::Peer(peer, "its address is not one of this provider's".into());
        let (&key, name) = connect_info.split_first_chunk::<16>().ok_or_else(foreign)?;
        let [base, token] = bytemuck::cast::<_, [u64; 2]>(key).map(u64::from_le);
        let address = self.nic.resolve(name).ok_or_else(foreign)?;
        self.peers.insert(peer, Peer { address, close_flag: Key { base, token } });
        Ok(())
    }

    fn post(&mut self, operation: Operation) -> Result<bool> {
        let Some(request) = self.prepare(operation)? else { return Ok(false) };
        if self.has_left(request.peer) {
            self.waiting.push_back(request);
            return Ok(true);
        }
        self.submit(request)
    }

    fn progress(&mut self, completed: &mut Vec<Ticket>) -> Result<bool> {
        let mut entries = [fi_cq_entry::default(); 64];
        let completed_before = completed.len();
        match self.nic.poll(&mut entries)? {
            Completions::Done(count) => {
                for entry in &entries[..count] {
                    if let Some(request) = self.slots.release(entry.op_context) {
                        self.complete_piece(request, completed);
                    }
                }
            }
            Completions::Failed(context, why) => match self.slots.release(context) {
                Some(request) if self.has_left(request.peer) => discard(request, completed)?,
                Some(request) => return Err(Error::Peer(request.peer, why)),
                // Anyone who reaches a software provider's port can cause this, so it is not fatal.
                None => tracing::warn!("libfabric reports a failure of no operation: {why}"),
            },
        }
        self.submit_waiting(completed)?;
        Ok(completed.len() > completed_before)
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        if let Err(error) = self.set_close_flags() {
            tracing::debug!("not every peer has had a goodbye: {error}");
        }
        // Stop the transfers before their registrations are dropped. But with `FI_MR_ENDPOINT` the
        // registrations are bound to the endpoint, and have to be closed first.
        if !self.nic.info.requires(FI_MR_ENDPOINT) {
            self.nic.stop();
        }
    }
}
