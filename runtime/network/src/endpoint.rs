//! The interface that every network implements, and the types of its arguments.

use std::net::TcpStream;
use std::os::fd::BorrowedFd;

use hocket_plan::Rank;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::gpu_queue::GpuQueue;

/// What an endpoint guarantees, and what it needs from its caller.
#[derive(Clone, Debug)]
pub struct Properties {
    /// The NIC and its configuration, as text for logs and reports.
    pub description: String,
    /// Whether puts and stores to one peer reach its memory in the order in which they were posted.
    /// If not, an operation completes only once no later store can overtake it. Gets are never
    /// ordered.
    pub is_ordered: bool,
    /// A put of up to this many bytes copies its data when it is posted, so its source may be
    /// overwritten at once.
    pub copied_bytes: u32,
    /// Whether [`Endpoint::connect`] must be given a TCP stream to the peer.
    pub needs_stream: bool,
}

/// Identifies a registered region. All ranks use the same id for their copies of one window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RegionId(pub u32);

/// Where a region's memory is.
#[derive(Clone, Copy, Debug)]
pub enum Placement<'a> {
    /// In host memory.
    Host,
    /// In GPU memory. A network that cannot reach GPU memory refuses to register the region.
    Gpu {
        /// The GPU's ordinal.
        device: u32,
        /// A dma-buf that starts at the region's first page. Without one, the NIC needs the
        /// driver's peer-memory module to reach the region.
        dma_buf: Option<BorrowedFd<'a>>,
    },
}

/// A range of memory to be registered for transfers. It must be aligned to 8 bytes.
#[derive(Clone, Copy, Debug)]
pub struct Region<'a> {
    /// The id by which operations refer to the region.
    pub id: RegionId,
    /// The address of the first byte.
    pub address: u64,
    /// The length in bytes, which must not be zero.
    pub bytes: u64,
    /// Whether the memory is on the host or on a GPU.
    pub placement: Placement<'a>,
}

/// What a peer needs in order to access a region, like an RDMA address and rkey. Only the network
/// that made the key interprets its fields.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Key {
    /// The value to which an offset is added to form a remote address.
    pub base: u64,
    /// The value that authorises the access, such as an rkey.
    pub token: u64,
}

/// What an operation does. The length of a put or a get must be from 1 byte to 1 GiB.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each names local memory inside a registered region")]
pub enum Action {
    /// Copies local memory to the peer. Once it completes, the local memory may be overwritten.
    Put { region: RegionId, address: u64, bytes: u32 },
    /// Copies the peer's memory to local memory. Once it completes, the data is there.
    Get { region: RegionId, address: u64, bytes: u32 },
    /// Atomically writes an aligned 8-byte word on the peer. A reader that loads the word with
    /// acquire ordering also sees all the data that arrived before it.
    Store(u64),
}

/// A number that the caller gives to an operation, and gets back when the operation completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub u64);

/// One transfer between this rank and a peer.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    /// The rank whose memory is accessed.
    pub peer: Rank,
    /// The key of the peer's region.
    pub key: Key,
    /// The byte offset in the peer's region. The peer refuses an access outside the region.
    pub offset: u64,
    /// What to do at that offset.
    pub action: Action,
    /// What [`Endpoint::progress`] reports when the operation completes.
    pub ticket: Ticket,
}

/// One rank's set of connections on one NIC. Once they are set up, posting and completing
/// operations allocates no memory.
///
/// Dropping an endpoint first waits, for a bounded time, until its completed puts and stores have
/// been delivered. Its peers see no error from the drop, unless they post a get afterwards.
pub trait Endpoint: Send {
    /// What this endpoint guarantees, and what it needs from its caller.
    fn properties(&self) -> Properties;

    /// On a [collective](crate::Network::is_collective) network, returns what the other ranks need
    /// in order to join this one.
    fn introduce(&mut self, _ranks: u32) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// On such a network, all ranks call this together, with each rank's introduction.
    fn join(&mut self, _rank: Rank, _introductions: &[Vec<u8>]) -> Result<()> {
        Ok(())
    }

    /// On such a network, checks by itself that a region can be registered. If the registration
    /// failed on only one rank, the others would wait for ever.
    ///
    /// # Safety
    /// The memory must be valid.
    unsafe fn try_register(&mut self, _region: Region) -> Result<()> {
        Ok(())
    }

    /// Registers memory for use by this endpoint and its peers, and returns the key for the peers.
    ///
    /// # Safety
    /// The memory must stay valid until it is deregistered or the endpoint is dropped.
    unsafe fn register(&mut self, region: Region) -> Result<Key>;

    /// Ends all access to a region, including access by peers.
    fn deregister(&mut self, region: RegionId);

    /// Prepares a connection to `peer`. Returns the connection info, which the caller must carry to
    /// the peer and pass to [`Self::connect`] there.
    fn invite(&mut self, peer: Rank) -> Result<Vec<u8>>;

    /// Completes a connection that [`Self::invite`] prepared, using the peer's connection info.
    ///
    /// If the endpoint needs a `stream`, that must be an authenticated connection whose other end
    /// is passed to the peer's `connect`. Neither rank may post until both calls have returned.
    fn connect(&mut self, peer: Rank, connect_info: &[u8], stream: Option<TcpStream>)
    -> Result<()>;

    /// Queues an operation. Returns false if there is no room for it now. The operation may not
    /// start until the next call of [`Self::progress`].
    fn post(&mut self, operation: Operation) -> Result<bool>;

    /// Sends queued operations, serves the peers' requests, and appends the tickets of completed
    /// operations to `completed`, in any order. Returns whether anything happened. After an error,
    /// the endpoint can only be dropped.
    fn progress(&mut self, completed: &mut Vec<Ticket>) -> Result<bool>;

    /// The GPU's own queue to a connected peer. There is one only if the settings have asked for
    /// that, and the NIC allows it.
    fn gpu_queue(&self, _peer: Rank) -> Option<GpuQueue> {
        None
    }

    /// The [token](hocket_plan::abi::ListedRegion) with which the GPU's queues access a region.
    fn local_token(&self, _region: RegionId) -> u64 {
        0
    }

    /// Whether everything that a peer posted has arrived here. Ask this only about a peer that has
    /// dropped its endpoint.
    fn is_drained(&self, _peer: Rank) -> bool {
        true
    }

    /// Waits for completed puts and stores to be delivered, as dropping the endpoint does. This is
    /// for a process that exits without dropping it. Afterwards the endpoint can only be dropped.
    fn deliver(&mut self) {}

    /// Tells the endpoint that the job has failed, so that dropping it need not wait for any peer.
    fn abandon(&mut self) {}
}
