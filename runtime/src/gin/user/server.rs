//! Carries out the requests of a program's kernels, and the signals that peers send to them.

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;

use hocket_bootstrap::Group;
use hocket_plan::abi::{LocalRanks, Ring};

use super::request::{Addition, QueueId, Queues, SignalWord, Transfer, UserRequest, WindowByte};
use super::signal_ring::SignalRing;
use super::windows::WindowList;
use crate::device::{Copier, SharedStatus};
use crate::error::{Error, Result, usage};
use crate::gin::host_ring::{HostRing, LONGEST_TRANSFER, Put};
use crate::gin::outlet::Outlet;

/// The most descriptors that one request takes, which are a transfer and a signal's three words.
const DESCRIPTORS: u32 = 4;

/// A request that has been started.
struct Started {
    request: UserRequest,
    /// The number of its last copy, or the ring's count of descriptors after its last one.
    last: u64,
}

/// The proxy's end of a queue.
pub struct Queue {
    id: QueueId,
    signal_ring: SignalRing,
    /// The ring for a peer in another domain, once there has been a request for that peer.
    ring: Option<HostRing>,
    /// Whether the ring is reading how much room the peer's signal ring has.
    is_asking: bool,
    /// A request that has been taken, but cannot start yet.
    waiting: Option<UserRequest>,
    started: VecDeque<Started>,
    taken: usize,
    retired: usize,
}

pub struct Server {
    pub kernels: Box<dyn Queues>,
    pub windows: WindowList,
    pub copier: Copier,
    pub local_ranks: LocalRanks,
    pub group: Group,
    pub status: SharedStatus,
    /// The topic of the messages that carry signals within the domain, each with its context.
    pub topic: u64,
    pub messages: Receiver<(u32, Addition)>,
    /// The network, with the number of the region that holds the signal rings.
    pub network: Option<(Outlet, u32)>,
}

impl Queue {
    pub fn new(id: QueueId, signal_ring: SignalRing) -> Self {
        let (ring, is_asking, waiting, started, taken, retired) = Default::default();
        Self { id, signal_ring, ring, is_asking, waiting, started, taken, retired }
    }
}

/// Retires requests without carrying them out, because a kernel waits for room in its queue even
/// after a failure. Returns whether there were any.
pub fn discard(kernels: &mut dyn Queues, queues: &mut [Queue]) -> bool {
    queues.iter_mut().fold(false, |any, queue| {
        queue.taken += std::iter::from_fn(|| kernels.take(queue.id)).count();
        let open = std::mem::replace(&mut queue.retired, queue.taken)..queue.taken;
        any | (open.map(|_| kernels.retire(queue.id, None)).count() > 0)
    })
}

impl Server {
    /// Does all that can be done without waiting. Returns whether there was any work, or whether
    /// any request is under way.
    pub fn poll(&mut self, queues: &mut [Queue]) -> bool {
        if self.status.is_aborted() {
            return discard(&mut *self.kernels, queues);
        }
        self.serve(queues).unwrap_or_else(|why| {
            let rank = self.group.rank();
            self.group.fail(format!("a kernel's put, get or signal failed on rank {rank}: {why}"));
            self.status.abort();
            true
        })
    }

    fn serve(&mut self, queues: &mut [Queue]) -> Result<bool> {
        let (mut is_busy, copied) = (false, self.copier.ended()?);
        while let Ok((context, signal)) = self.messages.try_recv() {
            is_busy = self.add(context, signal).map(|()| true)?;
        }
        for queue in queues {
            while let Some(signal) = queue.signal_ring.receive() {
                is_busy = self.add(queue.id.context, signal).map(|()| true)?;
            }
            while queue.started.len() < SignalRing::VALUE_WORDS && self.start_next(queue)? {}
            is_busy |= queue.retired < queue.taken;
            self.retire(queue, copied)?;
        }
        Ok(is_busy)
    }

    fn add(&mut self, context: u32, Addition { word, value }: Addition) -> Result<()> {
        match word {
            SignalWord::Numbered(it) => self.kernels.add(context, it, value).map_err(Error::Usage),
            SignalWord::InWindow(byte) => match self.windows.address(byte, 8, 0)? {
                // SAFETY: the word is in a window, and only this proxy adds to it.
                address if address.is_multiple_of(8) => unsafe { self.copier.add(address, value) },
                _ => usage("a signal in a window is not aligned to 8 bytes"),
            },
        }
    }

    /// Returns false if the queue has no request, or if its next one has to wait.
    fn start_next(&mut self, queue: &mut Queue) -> Result<bool> {
        if queue.waiting.is_none() {
            let next = self.kernels.take(queue.id);
            queue.taken += usize::from(next.is_some());
            queue.waiting = next.transpose().map_err(Error::Usage)?;
        }
        let Some(request) = queue.waiting else { return Ok(false) };
        let last = match self.local_ranks.distance(queue.id.peer) {
            Some(distance) => Some(self.copy(queue, request.transfer, distance)?),
            None => self.post(queue, request)?,
        };
        let Some(last) = last else { return Ok(false) };
        queue.started.push_back(Started { request, last });
        queue.waiting = None;
        Ok(true)
    }

    /// Checks a transfer. Returns its addresses on this rank and on the rank that is `distance`
    /// places away, and its length.
    fn ends(&self, queue: &Queue, transfer: Transfer, distance: i64) -> Result<[u64; 3]> {
        let (own, theirs, bytes) = match transfer {
            Transfer::Put { from: own, to: theirs, bytes }
            | Transfer::Get { from: theirs, to: own, bytes } => {
                (self.windows.address(own, bytes, 0)?, theirs, bytes)
            }
            Transfer::Value { value, to, bytes } => {
                (queue.signal_ring.hold(queue.taken, value), to, bytes.min(8))
            }
        };
        match bytes <= LONGEST_TRANSFER {
            true => Ok([own, self.windows.address(theirs, bytes, distance)?, bytes]),
            false => usage("one request moves more than 1 GiB"),
        }
    }

    /// Starts a transfer within the domain, and returns the number of its last copy.
    fn copy(&mut self, queue: &Queue, transfer: Option<Transfer>, distance: i64) -> Result<u64> {
        let Some(transfer) = transfer else { return Ok(0) };
        let [own, theirs, bytes] = self.ends(queue, transfer, distance)?;
        let is_get = matches!(transfer, Transfer::Get { .. });
        let (from, to) = if is_get { (theirs, own) } else { (own, theirs) };
        // SAFETY: both ranges have been checked, and the program keeps its windows registered for
        // as long as its kernels use them.
        unsafe {
            match distance == 0 && !matches!(transfer, Transfer::Value { .. }) {
                true => self.copier.copy_within(from, to, bytes),
                false => self.copier.copy(from, to, bytes),
            }
        }
    }

    /// Posts a request to the network, and returns the ring's count of descriptors. Returns `None`
    /// if there is no room for the request yet.
    fn post(&self, queue: &mut Queue, request: UserRequest) -> Result<Option<u64>> {
        let Some((outlet, region)) = &self.network else { unreachable!("the peer is remote") };
        let QueueId { context, peer } = queue.id;
        if queue.ring.is_none() {
            queue.ring = Some(outlet.open_ring(context, peer)?);
        }
        let ends = request.transfer.map(|it| self.ends(queue, it, 0)).transpose()?;
        let ring = queue.ring.as_ref().expect("it has been opened");
        let index = u64::from(context * self.group.ranks() + self.local_ranks.me.0);
        let their_signal_ring = |offset| (*region, index * SignalRing::BYTES + offset);
        outlet.wake(context);
        queue.is_asking &= !ring.is_flushed();
        if queue.is_asking || ring.open() + DESCRIPTORS > Ring::SLOTS {
            return Ok(None);
        }
        if request.signal.is_some() && !queue.signal_ring.has_room() {
            let from = queue.signal_ring.address() + SignalRing::ACKNOWLEDGED;
            ring.get(&Put { peer, from, to: their_signal_ring(SignalRing::RECEIVED), bytes: 8 });
            queue.is_asking = true;
            return Ok(None);
        }
        if let Some((transfer, [from, _, bytes])) = request.transfer.zip(ends) {
            let put = |to: WindowByte| Put { peer, from, to: (to.window, to.offset), bytes };
            match transfer {
                Transfer::Put { to, .. } | Transfer::Value { to, .. } => ring.put(&put(to)),
                Transfer::Get { from, .. } => ring.get(&put(from)),
            }
        }
        for (offset, word) in request.signal.into_iter().flat_map(|it| queue.signal_ring.send(it)) {
            ring.signal(peer, their_signal_ring(offset), word);
        }
        Ok(Some(ring.posted().into()))
    }

    /// Retires the requests that have completed, in order. Within the domain, this is also when
    /// their signals are sent. `copied` is the number of the last copy that has ended.
    fn retire(&mut self, queue: &mut Queue, copied: u64) -> Result<()> {
        let is_over = |&Started { last, .. }: &Started| match &queue.ring {
            Some(ring) => ring.posted().wrapping_sub(last as u32) >= ring.open(),
            None => last <= copied,
        };
        let QueueId { context, peer } = queue.id;
        while let Some(&Started { request, .. }) = queue.started.front().filter(|it| is_over(it)) {
            match request.signal.filter(|_| queue.ring.is_none()) {
                Some(signal) if peer == self.local_ranks.me => self.add(context, signal)?,
                Some(signal) => self.group.send(peer, self.topic, &(context, signal))?,
                None => {}
            }
            self.kernels.retire(queue.id, request.counter);
            queue.started.pop_front();
            queue.retired += 1;
        }
        Ok(())
    }
}
