//! The proxy of one context, which reads descriptors from its rings and posts them to the network.
//!
//! A signal guarantees two things about the earlier requests in its ring: they have finished
//! reading their sources, and the puts to the signalled peer are visible there. Networks differ in
//! what they keep in order, so the proxy delays each signal until both guarantees hold.
//!
//! A descriptor is *issued* once the proxy has taken it from the ring. It is *retired* once it and
//! all earlier descriptors of the ring have completed. The proxy publishes the number of retired
//! descriptors in the ring's first word.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use hocket_network::{
    Action, Endpoint, Error, Key, Operation, Properties, RegionId, Result, Ticket,
};
use hocket_plan::Rank;
use hocket_plan::abi::{Descriptor, Request, Ring};

use super::gpu_watch::GpuWatch;
use crate::device::Memory;

/// The state of a descriptor that has been issued, but not yet retired.
#[derive(Clone, Copy)]
struct Issued {
    request: Request,
    remote: u64,
    /// Whether this is a put that may read its source until it completes. The endpoint copies the
    /// data of a short put when it is posted.
    is_reading: bool,
    /// Whether the request has completed.
    is_over: bool,
    /// For a get that has not been flushed yet, the address of the last byte that the get writes.
    /// See [`ProxyOptions::sink`].
    unflushed: Option<u64>,
}

/// The settings of a proxy that depend on the rank's device, and not only on the network.
#[derive(Clone, Copy, Default)]
pub struct ProxyOptions {
    /// How long the proxy may delay requests, so that they are sent in one batch with a later
    /// signal.
    pub gathers_for: Duration,
    /// The offset of a byte in every rank's workspace that nothing reads. It is set only if the NIC
    /// writes directly to GPU memory, and is used to *flush* gets.
    ///
    /// With GPU memory, a get's data and its completion take different paths, so the completion can
    /// arrive before the data. However, the NIC's next read of that memory waits for the data. The
    /// proxy therefore puts the get's last byte to this offset on the peer, and treats the get as
    /// complete only when that put has completed.
    pub sink: Option<u64>,
}

/// The proxy's end of a ring.
pub struct Reader {
    memory: Memory,
    /// The number of descriptors that have been retired.
    retired: u32,
    /// The descriptors that follow the retired ones and have been issued, in ring order.
    issued: std::collections::VecDeque<Issued>,
}

/// A registered memory region. `keys` holds the remote key of each rank's copy of the region.
pub struct Shared {
    pub id: RegionId,
    pub memory: Memory,
    pub keys: Vec<Key>,
}

/// The state of the connection to a peer, which decides what happens to requests for that peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Link {
    /// There is no connection yet, so requests stay in their rings.
    Absent,
    Open,
    /// The peer has finished. Writes to it are dropped, and a get from it is an error.
    Closed,
}

pub struct Proxy {
    /// This field comes first, so that the endpoint is dropped before the memory that it uses.
    pub endpoint: Box<dyn Endpoint>,
    /// The state of the connection to each rank.
    pub links: Vec<Link>,
    pub gpu_watch: GpuWatch,
    is_ordered: bool,
    copied_bytes: u32,
    options: ProxyOptions,
    /// When the first request of the current batch was issued. See [`Self::is_gathering`].
    gathering_since: Option<Instant>,
    /// Whether the current batch has a request that someone is likely to wait for: a signal, a get,
    /// or a put that is still reading its source.
    has_urgent: bool,
    readers: Vec<Reader>,
    /// The number of readers that the proxy was made with. Those after them are always polled.
    first_readers: usize,
    pub regions: Vec<Shared>,
    completed: Vec<Ticket>,
    /// The puts that flush gets. They wait here until the endpoint has room for them.
    flushes: Vec<(Ticket, Descriptor)>,
}

fn peer_of(remote: u64) -> Rank {
    Rank((remote >> Descriptor::PEER_SHIFT) as u32)
}

impl Reader {
    fn new(memory: Memory) -> Self {
        Self { memory, retired: 0, issued: Default::default() }
    }

    /// Whether nothing more can be posted to the ring, and all its requests have been retired.
    fn is_abandoned(&self) -> bool {
        Arc::strong_count(&self.memory.owner) == 1
            && self.issued.is_empty()
            && self.next().is_none()
    }

    fn next(&self) -> Option<(Request, Descriptor)> {
        let number = self.retired.wrapping_add(self.issued.len() as u32);
        let start =
            Ring::DESCRIPTORS + u64::from(number % Ring::SLOTS) * size_of::<Descriptor>() as u64;
        // SAFETY: the rings are in host memory, and their words are only accessed atomically.
        let word = |index: u64, order| unsafe { self.memory.word(start + 8 * index) }.load(order);
        let stamp = word(3, Acquire);
        ((stamp >> 32) as u32 == number.wrapping_add(1)).then_some(())?;
        let [local, remote, extent] = [0, 1, 2].map(|index| word(index, Relaxed));
        Some((Request::from_repr(stamp as u32)?, Descriptor { local, remote, extent, stamp }))
    }

    /// Whether a signal has to wait for an earlier request in this ring. `signal` is the `remote`
    /// field of the signal's descriptor.
    ///
    /// A signal tells the peer that the lane has finished reading, and that the lane's puts to that
    /// peer have arrived. On an unordered network, a signal also waits for earlier signals to the
    /// same word, so that an old value cannot overwrite a newer one.
    fn holds_back(&self, signal: u64, is_ordered: bool) -> bool {
        self.issued.iter().filter(|earlier| !earlier.is_over).any(|earlier| match earlier.request {
            Request::Get => true,
            Request::Put => {
                if peer_of(earlier.remote) == peer_of(signal) {
                    !is_ordered
                } else {
                    earlier.is_reading
                }
            }
            Request::Signal => !is_ordered && earlier.remote == signal,
            Request::Nothing | Request::Store => false,
        })
    }

    fn retire(&mut self) {
        let count = self.issued.iter().take_while(|issued| issued.is_over).count();
        if count > 0 {
            self.issued.drain(..count);
            self.retired = self.retired.wrapping_add(count as u32);
            // SAFETY: the rings are in host memory, and their words are only accessed atomically.
            unsafe { self.memory.word(0) }.store(self.retired.into(), Release);
        }
    }
}

impl Proxy {
    pub fn new(
        endpoint: Box<dyn Endpoint>,
        options: ProxyOptions,
        ranks: u32,
        rings: impl Iterator<Item = Memory>,
    ) -> Self {
        let readers: Vec<_> = rings.map(Reader::new).collect();
        let Properties { is_ordered, copied_bytes, .. } = endpoint.properties();
        Self {
            endpoint,
            links: vec![Link::Absent; ranks as usize],
            gpu_watch: GpuWatch::default(),
            is_ordered,
            copied_bytes,
            options,
            gathering_since: None,
            has_urgent: false,
            first_readers: readers.len(),
            readers,
            regions: Vec::new(),
            completed: Vec::new(),
            flushes: Vec::new(),
        }
    }

    /// Notes that a peer has finished.
    pub fn close(&mut self, peer: Rank) {
        self.links[peer.index()] = Link::Closed;
        self.gpu_watch.close(peer);
    }

    /// Adds a ring, which is polled for as long as its memory has another owner.
    pub fn add_ring(&mut self, memory: Memory) {
        match self.readers[self.first_readers..].iter_mut().find(|it| it.is_abandoned()) {
            Some(unused) => *unused = Reader::new(memory),
            None => self.readers.push(Reader::new(memory)),
        }
    }

    /// Issues the descriptors of the first `rings` rings and of the added ones, and handles the
    /// network's completions. Returns whether anything happened.
    pub fn progress(&mut self, rings: usize) -> Result<bool> {
        self.gpu_watch.check()?;
        let mut is_busy = false;
        while self.readers[self.first_readers..].last().is_some_and(Reader::is_abandoned) {
            self.readers.pop();
        }
        for index in (0..rings).chain(self.first_readers..self.readers.len()) {
            while self.issue(index)? {
                is_busy = true;
            }
            self.readers[index].retire();
        }
        if self.is_gathering(is_busy) {
            return Ok(true);
        }
        is_busy |= self.endpoint.progress(&mut self.completed)?;
        for Ticket(ticket) in self.completed.drain(..) {
            let reader = &mut self.readers[(ticket >> 32) as usize];
            let issued = &mut reader.issued[(ticket as u32).wrapping_sub(reader.retired) as usize];
            if let Some((local, sink)) = issued.unflushed.take().zip(self.options.sink) {
                let remote = Descriptor::remote(peer_of(issued.remote), sink);
                let extent = u64::from(Descriptor::WORKSPACE) << 32 | 1;
                self.flushes.push((Ticket(ticket), Descriptor { local, remote, extent, stamp: 0 }));
            } else {
                issued.is_over = true;
                reader.retire();
            }
        }
        while let Some(&(ticket, flush)) = self.flushes.last()
            && self.post(Request::Put, flush, ticket)?
        {
            self.flushes.pop();
        }
        Ok(is_busy)
    }

    /// Whether any request for `peer` has been posted to the network and has not completed.
    pub fn has_open(&self, peer: Rank) -> bool {
        let mut issued = self.readers.iter().flat_map(|reader| &reader.issued);
        issued.any(|issued| !issued.is_over && peer_of(issued.remote) == peer)
    }

    /// Whether to put off polling the endpoint, so that more requests join the current batch.
    ///
    /// A GPU posts its prologue, its puts and its signals only microseconds apart, and a separate
    /// send for each would cost more than waiting for the next. A batch ends when `gathers_for` has
    /// passed, or when the batch has an urgent request and the last poll found no new request.
    fn is_gathering(&mut self, has_issued: bool) -> bool {
        if has_issued && !self.options.gathers_for.is_zero() {
            self.gathering_since.get_or_insert_with(Instant::now);
        }
        let is_early =
            self.gathering_since.is_some_and(|since| since.elapsed() < self.options.gathers_for);
        let goes_on = is_early && (has_issued || !self.has_urgent);
        if !goes_on {
            (self.gathering_since, self.has_urgent) = (None, false);
        }
        goes_on
    }

    /// Issues the next descriptor of ring `index`. Returns false if the ring has no new descriptor,
    /// or if that descriptor has to wait.
    fn issue(&mut self, index: usize) -> Result<bool> {
        let reader = &self.readers[index];
        let Some((request, descriptor)) = reader.next() else { return Ok(false) };
        if request == Request::Signal && reader.holds_back(descriptor.remote, self.is_ordered) {
            return Ok(false);
        }
        let peer = peer_of(descriptor.remote);
        let is_over = match (request, self.links.get(peer.index())) {
            (Request::Nothing, _) => true,
            (_, Some(Link::Absent)) => return Ok(false),
            (Request::Get, Some(Link::Closed)) => {
                return Err(Error::Peer(peer, "it has left".into()));
            }
            (_, link) => link == Some(&Link::Closed),
        };
        let ticket = Ticket(
            (index as u64) << 32
                | u64::from(reader.retired.wrapping_add(reader.issued.len() as u32)),
        );
        if !is_over && !self.post(request, descriptor, ticket)? {
            return Ok(false);
        }
        let is_reading = request == Request::Put && descriptor.extent as u32 > self.copied_bytes;
        self.has_urgent |= is_reading || matches!(request, Request::Signal | Request::Get);
        self.readers[index].issued.push_back(Issued {
            request,
            is_reading,
            remote: descriptor.remote,
            is_over,
            unflushed: (request == Request::Get)
                .then(|| descriptor.local + u64::from(descriptor.extent as u32) - 1),
        });
        Ok(true)
    }

    fn post(&mut self, request: Request, descriptor: Descriptor, ticket: Ticket) -> Result<bool> {
        let operation = self.operation(request, descriptor, ticket).ok_or_else(|| {
            Error::System("a transfer lies outside its window, or the window is gone".into())
        })?;
        self.endpoint.post(operation)
    }

    /// Translates a descriptor into a network operation. Returns `None` unless the local range and
    /// the remote range both lie inside registered regions.
    fn operation(
        &self,
        request: Request,
        descriptor: Descriptor,
        ticket: Ticket,
    ) -> Option<Operation> {
        let Descriptor { local: address, remote, extent, .. } = descriptor;
        let (peer, offset, bytes) =
            (peer_of(remote), remote % (1 << Descriptor::PEER_SHIFT), extent as u32);
        let holds = |memory: &Memory, offset: u64, bytes: u32| {
            offset.saturating_add(bytes.into()) <= memory.bytes
        };
        let own = || {
            let has_it =
                |it: &&Shared| holds(&it.memory, address.wrapping_sub(it.memory.address), bytes);
            // An older region at the same addresses may have been freed, and have other pages.
            self.regions.iter().rfind(has_it).map(|region| region.id)
        };
        let (action, bytes) = match request {
            Request::Put => (Action::Put { region: own()?, address, bytes }, bytes),
            Request::Get => (Action::Get { region: own()?, address, bytes }, bytes),
            _ => (Action::Store(descriptor.local), 8),
        };
        let theirs =
            self.regions.iter().find(|region| region.id == RegionId((extent >> 32) as u32))?;
        let key =
            *theirs.keys.get(peer.index()).filter(|_| holds(&theirs.memory, offset, bytes))?;
        Some(Operation { peer, key, offset, action, ticket })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};

    use hocket_network::Region;

    use super::*;
    use crate::device::host_memory;

    /// A mock endpoint that sends each posted operation to the test, and completes the operation in
    /// the next call of `progress`.
    struct Echo(Sender<Operation>, Vec<Ticket>);

    impl Endpoint for Echo {
        fn properties(&self) -> Properties {
            let description = String::new();
            Properties { description, is_ordered: false, copied_bytes: 0, needs_stream: false }
        }
        unsafe fn register(&mut self, _: Region) -> Result<Key> {
            Ok(Key::default())
        }
        fn deregister(&mut self, _: RegionId) {}
        fn invite(&mut self, _: Rank) -> Result<Vec<u8>> {
            Ok(Vec::new())
        }
        fn connect(&mut self, _: Rank, _: &[u8], _: Option<std::net::TcpStream>) -> Result<()> {
            Ok(())
        }
        fn post(&mut self, operation: Operation) -> Result<bool> {
            self.1.push(operation.ticket);
            Ok(self.0.send(operation).is_ok())
        }
        fn progress(&mut self, completed: &mut Vec<Ticket>) -> Result<bool> {
            completed.append(&mut self.1);
            Ok(true)
        }
    }

    #[test]
    fn a_get_into_a_gpu_is_over_only_once_the_nic_has_read_it_back() {
        let (sender, posted) = channel();
        let [rings, memory] = [Ring::BYTES, 4096].map(|it| host_memory::allocate(it).unwrap());
        let (endpoint, start) = (Box::new(Echo(sender, Vec::new())), memory.address);
        let options = ProxyOptions { sink: Some(4000), ..ProxyOptions::default() };
        let mut proxy = Proxy::new(endpoint, options, 2, [rings.clone()].into_iter());
        proxy.links.fill(Link::Open);
        let (id, keys) = (RegionId(Descriptor::WORKSPACE), vec![Key::default(); 2]);
        proxy.regions.push(Shared { id, memory, keys });
        // SAFETY: the ring is in host memory, and no other thread uses it.
        let word = |offset| unsafe { rings.word(offset) };
        let get = [start, 1 << Descriptor::PEER_SHIFT | 512, 100, 1 << 32 | Request::Get as u64];
        (0..).zip(get).for_each(|(at, own)| word(Ring::DESCRIPTORS + 8 * at).store(own, Release));

        proxy.progress(1).unwrap();
        let [get, flush] = posted.try_iter().collect::<Vec<_>>()[..] else { panic!() };
        assert!(matches!(get.action, Action::Get { bytes: 100, .. }));
        assert!(
            matches!(flush.action, Action::Put { address, bytes: 1, .. } if address == start + 99)
        );
        assert_eq!((flush.peer, flush.offset, word(0).load(Acquire)), (Rank(1), 4000, 0));
        proxy.progress(1).unwrap();
        assert_eq!((posted.try_iter().count(), word(0).load(Acquire)), (0, 1));
    }
}
