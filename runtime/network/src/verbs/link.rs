//! The verbs connection to one peer, which is a queue pair and its send queue.
//!
//! Requests are passed straight to `ibv_post_send`. The `sideway` crate's basic queue pair would
//! allocate for each batch, and many drivers do not support its extended queue pair.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{io, ptr};

use hocket_plan::Rank;
use rdma_mummy_sys::{
    ibv_post_send, ibv_qp, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wr_opcode, rdma_t,
};
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::AddressHandleAttribute;
use sideway::ibverbs::completion::BasicCompletionQueue;
use sideway::ibverbs::memory_region::MemoryRegion;
use sideway::ibverbs::protection_domain::ProtectionDomain;
use sideway::ibverbs::queue_pair::{
    BasicQueuePair, CreateQueuePairError, CreateQueuePairErrorKind, QueuePair, QueuePairAttribute,
    QueuePairState,
};

use super::connect_info::{ConnectInfo, NUMBER_LIMIT, Path};
use super::error::{failed, root_cause};
use super::memory;
use super::port::Port;
use crate::pages::Words;
use crate::{Action, Error, Operation, Placement, Region, RegionId, Result, Ticket};

/// The settings for "receiver not ready", which mean a delay of 0.64 ms and unlimited retries.
/// Nothing here uses a receive queue, but changing a queue pair's state requires them.
const NOT_READY_TIMER: u8 = 12;
const NOT_READY_RETRIES: u8 = 7;
/// The most requests that are passed to the NIC with one doorbell.
const BATCH: usize = 32;

/// The connection to one peer. The order of the fields matters: the queue pair must be destroyed
/// before the `words` that it reads.
pub struct Link {
    queue_pair: BasicQueuePair,
    /// The registration of `words`, which is needed only if the device cannot send inline.
    registered_words: Option<Arc<MemoryRegion>>,
    /// A ring buffer for the values of stores. It is as long as the send queue, so no value is
    /// overwritten before its request has finished.
    words: Words,
    next_word: usize,
    /// Whether this link is on the endpoint's list of links that need a doorbell.
    pub awaits_doorbell: bool,
    peer: Rank,
    connect_info: ConnectInfo,
    /// `None` until the link is connected.
    path: Option<Path>,
    /// The requests that have not been passed to the NIC yet.
    batch: Vec<(ibv_send_wr, ibv_sge)>,
    /// An entry for each unfinished request, oldest first. If an operation takes several requests,
    /// only the last has the ticket.
    tickets: VecDeque<Option<Ticket>>,
}

// SAFETY: the pointers in `batch` are set and used within one call of `ring_doorbell`.
unsafe impl Send for Link {}

impl Link {
    pub fn new(
        port: &Port,
        domain: &Arc<ProtectionDomain>,
        completions: &Arc<BasicCompletionQueue>,
        peer: Rank,
    ) -> Result<Self> {
        let mut builder = domain.create_qp_builder();
        builder.setup_send_cq(completions.clone()).setup_recv_cq(completions.clone());
        builder.setup_max_send_wr(port.send_depth as u32).setup_max_recv_wr(1);
        // A device cannot be asked how much it can send inline, so try, and fall back to nothing.
        let mut build = |bytes| Ok((builder.setup_max_inline_data(bytes).build()?, bytes));
        let built = build(port.inline_bytes).or_else(|_| build(0));
        let (mut queue_pair, inline_bytes) = built.map_err(|error: CreateQueuePairError| {
            let hint = match &error.0 {
                CreateQueuePairErrorKind::Ibverbs(error) => memory::limit_hint(error),
                _ => String::new(),
            };
            let cause = root_cause(&error);
            Error::System(format!("verbs could not create a queue pair: {cause}{hint}"))
        })?;
        let mut initial = QueuePairAttribute::new();
        initial.setup_state(QueuePairState::Init).setup_port(port.number);
        initial.setup_pkey_index(port.pkey_index);
        initial.setup_access_flags(memory::shared_access());
        queue_pair.modify(&initial).map_err(failed("initialise a queue pair"))?;

        let words = Words::new(port.send_depth)?;
        let (address, bytes) = (words.as_ptr() as u64, size_of_val(&words[..]) as u64);
        let pool = Region { id: RegionId(0), address, bytes, placement: Placement::Host };
        // SAFETY: `words` is dropped after its registration.
        let register = || unsafe { memory::register(domain, pool, AccessFlags::none()) };
        let registered_words = (inline_bytes < 8).then(register).transpose()?;

        // The first sequence number is random, so that stray packets of an earlier connection are
        // not mistaken for packets of this one.
        let first_packet = RandomState::new().hash_one(peer) as u32 % NUMBER_LIMIT;
        Ok(Self {
            connect_info: ConnectInfo {
                port_info: port.port_info,
                queue_pair: queue_pair.qp_number(),
                first_packet,
                for_gpu: None,
            },
            queue_pair,
            registered_words,
            words,
            next_word: 0,
            awaits_doorbell: false,
            peer,
            path: None,
            batch: Vec::with_capacity(BATCH),
            tickets: VecDeque::with_capacity(port.send_depth),
        })
    }

    pub fn as_raw(&self) -> *mut ibv_qp {
        // SAFETY: the pointer is only passed on.
        unsafe { self.queue_pair.qp() }.as_ptr()
    }

    pub fn connect_info(&self) -> &ConnectInfo {
        &self.connect_info
    }

    pub fn connect(&mut self, port: &Port, theirs: &ConnectInfo) -> Result<()> {
        let (here, there) = (&port.port_info, &theirs.port_info);
        let path = here.path_to(there).map_err(|why| Error::Peer(self.peer, why))?;
        let mut route = AddressHandleAttribute::new();
        route.setup_port(port.number).setup_dest_lid(there.lid);
        route.setup_service_level(port.service_level);
        if path.is_global {
            route.setup_grh(&there.gid.into(), 0, port.gid_index, u8::MAX, port.traffic_class);
        }
        let (mut receiving, mut sending) = (QueuePairAttribute::new(), QueuePairAttribute::new());
        receiving
            .setup_state(QueuePairState::ReadyToReceive)
            .setup_address_vector(&route)
            .setup_path_mtu(path.mtu)
            .setup_dest_qp_num(theirs.queue_pair)
            .setup_rq_psn(theirs.first_packet)
            .setup_max_dest_read_atomic(here.reads_served)
            .setup_min_rnr_timer(NOT_READY_TIMER);
        sending
            .setup_state(QueuePairState::ReadyToSend)
            .setup_sq_psn(self.connect_info.first_packet)
            .setup_max_read_atomic(port.reads_issued.min(there.reads_served))
            .setup_timeout(port.retransmission.timeout)
            .setup_retry_cnt(port.retransmission.retries)
            .setup_rnr_retry(NOT_READY_RETRIES);
        for state in [receiving, sending] {
            self.queue_pair.modify(&state).map_err(|error| {
                let cause = root_cause(&error);
                let why = format!(
                    "{here} could not connect to {there}: {cause}; check the route between them, \
                     or choose another GID index"
                );
                Error::Peer(self.peer, why)
            })?;
        }
        self.path = Some(path);
        Ok(())
    }

    /// Queues an operation, which takes several requests if it is longer than one message. Returns
    /// the number of requests, or 0 if they would exceed `room` or the send queue. `local_key` is
    /// the lkey of the local memory of a put or a get.
    pub fn post(&mut self, operation: Operation, local_key: u32, room: usize) -> Result<usize> {
        let Operation { peer, key, offset, action, ticket } = operation;
        let refuse = |why: &str| Error::System(format!("a transfer with rank {peer} {why}"));
        let longest = self.path.ok_or_else(|| refuse("came before its connection"))?.message_bytes;
        let rkey = memory::remote_key(key.token, action);
        let bytes = match action {
            Action::Put { bytes, .. } | Action::Get { bytes, .. } => bytes,
            Action::Store(_) => 8,
        };
        let (messages, depth) = (bytes.div_ceil(longest) as usize, self.words.len());
        if !(1..=depth).contains(&messages) {
            return Err(refuse(&format!("has {bytes} bytes, which this NIC cannot send at once")));
        }
        if messages > room.min(depth - self.tickets.len()) {
            return Ok(0);
        }

        let mut flags = ibv_send_flags::IBV_SEND_SIGNALED;
        let (opcode, address, lkey) = match action {
            Action::Put { address, .. } => (ibv_wr_opcode::IBV_WR_RDMA_WRITE, address, local_key),
            Action::Get { address, .. } => (ibv_wr_opcode::IBV_WR_RDMA_READ, address, local_key),
            Action::Store(value) => {
                self.next_word = (self.next_word + 1) % depth;
                self.words[self.next_word].store(value, Ordering::Release);
                if self.registered_words.is_none() {
                    flags |= ibv_send_flags::IBV_SEND_INLINE;
                }
                let address = self.words.as_ptr().wrapping_add(self.next_word) as u64;
                let lkey = self.registered_words.as_ref().map_or(0, |pool| pool.lkey());
                (ibv_wr_opcode::IBV_WR_RDMA_WRITE, address, lkey)
            }
        };
        for start in (0..bytes).step_by(longest as usize) {
            let length = longest.min(bytes - start);
            // An address that wraps around is outside its region, so the NIC refuses it.
            let remote_addr = key.base.wrapping_add(offset).wrapping_add(start.into());
            let local = ibv_sge { addr: address.wrapping_add(start.into()), length, lkey };
            // SAFETY: a request holds only numbers and raw pointers, for which zero is valid.
            let blank = unsafe { std::mem::zeroed() };
            let mut request = ibv_send_wr {
                wr_id: peer.0.into(),
                num_sge: 1,
                opcode,
                send_flags: flags.0,
                ..blank
            };
            request.wr.rdma = rdma_t { remote_addr, rkey };
            self.batch.push((request, local));
            self.tickets.push_back((start + length == bytes).then_some(ticket));
            if self.batch.len() == BATCH {
                self.ring_doorbell()?;
            }
        }
        Ok(messages)
    }

    /// Passes the queued requests to the NIC, with one doorbell.
    pub fn ring_doorbell(&mut self) -> Result<()> {
        let mut first = ptr::null_mut();
        for (request, local) in self.batch.iter_mut().rev() {
            (request.next, request.sg_list) = (first, local);
            first = request;
        }
        if first.is_null() {
            return Ok(());
        }
        // SAFETY: the list is fully linked. Inline data comes from `words`, and the NIC checks all
        // other memory against its keys.
        let code =
            unsafe { ibv_post_send(self.queue_pair.qp().as_ptr(), first, &mut ptr::null_mut()) };
        self.batch.clear();
        if code != 0 {
            let cause = io::Error::from_raw_os_error(code.abs());
            return Err(Error::Peer(self.peer, format!("the NIC refused a request: {cause}")));
        }
        Ok(())
    }

    /// Retires the oldest request, which is the one that has finished because a connection
    /// completes its requests in order. Returns a ticket if that ends an operation.
    pub fn retire(&mut self) -> Option<Ticket> {
        self.tickets.pop_front().flatten()
    }
}
