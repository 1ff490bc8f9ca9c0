//! The TCP network. It uses streams that the caller has connected, and never listens itself.
//!
//! The peer acknowledges nothing. A put or a store completes as soon as the kernel has its bytes,
//! and the stream keeps them in order. Each call of `progress` makes at most one read and one write
//! for each peer.

mod frame;
mod inbox;
mod link;
mod outbox;
mod regions;

use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use hocket_plan::Rank;
use rustc_hash::FxHashMap;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::sockopt;

use self::link::Link;
use self::regions::Regions;
use crate::{
    Endpoint, Error, Key, Network, Operation, Properties, Region, RegionId, Result, Settings,
    Ticket,
};

/// How long dropping waits for a peer that does not read its data.
const LINGER: Duration = Duration::from_secs(5);

/// The most peers that one `progress` reads from. If more are ready, epoll rotates among them.
const MAX_READY: usize = 64;

/// The size of the send buffer for a peer on the same host. There is no latency to cover, and a
/// small buffer stays in the cache. Between hosts, the kernel chooses the size.
const LOCAL_SEND_BYTES: usize = 128 << 10;

struct Tcp {
    address: IpAddr,
    regions: Regions,
    links: Vec<Link>,
    /// Each peer's index in `links`.
    indices: FxHashMap<Rank, usize>,
    /// Created when the second peer connects. With a single peer it is cheaper just to try a read,
    /// which tells whether there is data and also fetches it.
    epoll: Option<OwnedFd>,
    /// How long dropping may wait for data to be delivered.
    linger: Duration,
}

/// The TCP network, which needs no special hardware or library.
pub const TCP: Network = Network {
    is_rdma: false,
    needs_receiver: true,
    is_collective: false,
    is_usual: true,
    remedy: "name an interface that reaches the other hosts with --interface, and check the \
        firewall",
    devices: |settings| Ok(vec![settings.address.to_string()]),
    open,
};

fn open(_: &str, settings: &Settings) -> Result<Box<dyn Endpoint>> {
    Ok(Box::new(Tcp {
        address: settings.address,
        regions: Regions::default(),
        links: Vec::new(),
        indices: FxHashMap::default(),
        epoll: None,
        linger: LINGER,
    }))
}

impl Tcp {
    fn add_link(&mut self, peer: Rank, stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        if stream.peer_addr()?.ip() == stream.local_addr()?.ip() {
            sockopt::set_socket_send_buffer_size(&stream, LOCAL_SEND_BYTES)?;
            // There is no congestion within a host, but a default such as BBR would still pace the
            // packets. Every kernel has Reno. If the kernel forbids it, only speed is lost.
            let _ = sockopt::set_tcp_congestion(&stream, "reno");
        }
        let watch = |epoll: &OwnedFd, stream: &TcpStream, index: usize| {
            epoll::add(
                epoll,
                stream,
                epoll::EventData::new_u64(index as u64),
                epoll::EventFlags::IN,
            )
        };
        if let [first] = &self.links[..] {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            first.stream().map_or(Ok(()), |stream| watch(&epoll, stream, 0))?;
            self.epoll = Some(epoll);
        }
        if let Some(epoll) = &self.epoll {
            watch(epoll, &stream, self.links.len())?;
        }
        self.indices.insert(peer, self.links.len());
        self.links.push(Link::new(peer, stream));
        Ok(())
    }

    fn receive(&mut self, completed: &mut Vec<Ticket>) -> Result<bool> {
        let mut receive = |link: &mut Link| {
            let has_read = link.receive(&self.regions, completed);
            link.check().map(|()| has_read)
        };
        let Some(epoll) = &self.epoll else {
            return self.links.first_mut().map_or(Ok(false), receive);
        };
        let mut events = [MaybeUninit::uninit(); MAX_READY];
        let ready = match epoll::wait(epoll, &mut events, Some(&Timespec::default())) {
            Ok((ready, _)) => ready,
            Err(Errno::INTR) => return Ok(false),
            Err(errno) => return Err(Error::System(format!("cannot poll the sockets: {errno}"))),
        };
        ready.iter().try_fold(false, |has_read, event| {
            Ok(has_read | receive(&mut self.links[event.data.u64() as usize])?)
        })
    }
}

impl Endpoint for Tcp {
    fn properties(&self) -> Properties {
        let description = format!("TCP on {}", self.address);
        Properties {
            description,
            is_ordered: true,
            copied_bytes: outbox::COPIED_BYTES,
            needs_stream: true,
        }
    }

    unsafe fn register(&mut self, region: Region) -> Result<Key> {
        self.regions.insert(region)
    }

    fn abandon(&mut self) {
        self.linger = Duration::ZERO;
    }

    fn deregister(&mut self, region: RegionId) {
        self.regions.remove(region);
        self.links.iter_mut().for_each(|link| link.stop_using(region));
    }

    fn invite(&mut self, _: Rank) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn connect(&mut self, peer: Rank, _: &[u8], stream: Option<TcpStream>) -> Result<()> {
        if self.indices.contains_key(&peer) {
            return Err(Error::System(format!("rank {peer} is already connected")));
        }
        let stream =
            stream.ok_or_else(|| Error::System(format!("TCP needs a stream to rank {peer}")))?;
        self.add_link(peer, stream).map_err(|error| Error::Peer(peer, error.to_string()))
    }

    fn post(&mut self, operation: Operation) -> Result<bool> {
        let Some(&index) = self.indices.get(&operation.peer) else {
            return Err(Error::System(format!("rank {} is not connected", operation.peer)));
        };
        self.links[index].post(operation, &self.regions)
    }

    fn progress(&mut self, completed: &mut Vec<Ticket>) -> Result<bool> {
        let mut has_sent = false;
        for link in &mut self.links {
            has_sent |= link.send(completed);
            link.check()?;
        }
        Ok(has_sent | self.receive(completed)?)
    }

    fn is_drained(&self, peer: Rank) -> bool {
        self.indices.get(&peer).is_none_or(|&index| self.links[index].stream().is_none())
    }

    fn deliver(&mut self) {
        self.indices.clear();
        self.epoll = None;
        self.links.iter_mut().for_each(Link::queue_close_frame);
        let start = Instant::now();
        self.links.retain_mut(Link::linger);
        while !self.links.is_empty() && start.elapsed() <= self.linger {
            std::thread::sleep(Duration::from_micros(50));
            self.links.retain_mut(Link::linger);
        }
        if !self.links.is_empty() && !self.linger.is_zero() {
            tracing::warn!("closing {} streams whose data has not all arrived", self.links.len());
        }
        self.links.clear();
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        self.deliver();
    }
}
