//! A network over one of NCCL's RMA plugins.
//!
//! Puts and gets are the plugin's own. The plugin orders only its signals after earlier puts, and a
//! signal can only add. So a store is put into the peer's mailbox with a signal, and the peer's
//! endpoint makes it. The store completes when the peer has said so.

mod mailboxes;

use std::collections::{BTreeMap, VecDeque};
use std::net::TcpStream;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use hocket_plan::Rank;
use hocket_plugins::Library;
use hocket_plugins::net::{Device, Handle};
use hocket_plugins::rma::{Place, Registration, Request, Rma};

use crate::plugin::{first_plugin, names_of};
use crate::{
    Action, Endpoint, Error, Key, Network, Operation, Placement, Properties, Region, RegionId,
    Result, Settings, Ticket,
};
use mailboxes::{Mailbox, Mailboxes, SLOT_BYTES, SLOTS, Store};

/// The first of the RMA plugins in the settings that works.
pub const RMA: Network = Network {
    is_rdma: true,
    needs_receiver: false,
    is_collective: true,
    is_usual: true,
    remedy: "see the plugin's own messages in the log, or do without the plugin",
    devices: |settings| Ok(names_of(&load(settings)?.devices)),
    open: |name, settings| {
        let (plugin, mut alone) = (load(settings)?, load(settings)?);
        let device = plugin.devices.iter().find(|device| device.name == name).cloned();
        let device =
            device.ok_or_else(|| Error::Absent(format!("{} has no {name}", plugin.file)))?;
        // SAFETY: the handle is the plugin's own.
        let connected =
            alone.listen(&device).and_then(|own| unsafe { alone.connect(&mut [own], 0, None) });
        connected.map_err(|why| Error::System(format!("in {}, {why}", plugin.file)))?;
        let traffic_class = Some(settings.traffic_class).filter(|&it| it > 0);
        let (mailboxes, mail, regions, peers, loopbacks) = Default::default();
        let rank = Rank(0);
        Ok(Box::new(RmaEndpoint {
            plugin,
            alone,
            device,
            traffic_class,
            rank,
            mailboxes,
            mail,
            regions,
            peers,
            loopbacks,
        }))
    },
};

/// The most requests to one peer that are open at once, which is NCCL's limit for a connection.
const MOST_REQUESTS: usize = 32;
/// How long an endpoint waits for its requests when it is dropped.
const LINGER: Duration = Duration::from_secs(2);

type Outcome<T> = std::result::Result<T, String>;

fn load(settings: &Settings) -> Result<Rma> {
    let from = |kind, names| first_plugin(names, |name| Rma::load(&Library::open(kind, name)?));
    // As in NCCL, a net plugin's library may have the table.
    from("rma", &settings.rma_plugins).or_else(|why| match settings.rma_plugins.is_empty() {
        true => from("net", &settings.plugins),
        false => Err(why),
    })
}

#[derive(Clone, Copy)]
struct Memory {
    start: Place,
    address: u64,
    bytes: u64,
    is_on_gpu: bool,
}

/// What the end of a request means.
enum Purpose {
    Completes(Ticket),
    /// The request has sent a peer's store on to this rank's GPU.
    LoopsBack,
    Signals,
}

#[derive(Default)]
struct Peer {
    requests: Vec<(Request, Purpose)>,
    /// The stores to the peer that it has not confirmed, and the number of all that were sent.
    stores: VecDeque<Ticket>,
    sent: u64,
    /// The numbers of the peer's stores that have been begun, made in host memory, and confirmed.
    begun: u64,
    in_host: u64,
    confirmed: u64,
}

struct RmaEndpoint {
    plugin: Rma,
    /// A second instance, whose group has only this rank.
    alone: Rma,
    device: Device,
    traffic_class: Option<u8>,
    rank: Rank,
    mailboxes: Option<Mailboxes>,
    /// The registration of the mailboxes, once the endpoint has joined the others.
    mail: Option<Registration>,
    regions: BTreeMap<RegionId, Memory>,
    peers: BTreeMap<Rank, Peer>,
    /// The number of open requests to this rank itself.
    loopbacks: usize,
}

fn place(
    regions: &BTreeMap<RegionId, Memory>,
    id: RegionId,
    offset: u64,
    bytes: u32,
) -> Outcome<Place> {
    let memory = regions.get(&id).filter(|it| offset.saturating_add(bytes.into()) <= it.bytes);
    let (registration, start) =
        memory.ok_or("a transfer lies outside the registered memory")?.start;
    Ok((registration, start + offset))
}

impl RmaEndpoint {
    fn error(&self, why: String) -> Error {
        Error::System(format!("in {}, {why}", self.plugin.file))
    }

    fn on_gpu<'a>(&self, placement: Placement<'a>) -> Result<Option<Option<BorrowedFd<'a>>>> {
        match placement {
            Placement::Host => Ok(None),
            Placement::Gpu { dma_buf, .. } if self.device.reaches_gpus => Ok(Some(dma_buf)),
            Placement::Gpu { .. } => {
                Err(Error::Absent(format!("{} does not reach GPU memory", self.plugin.file)))
            }
        }
    }

    fn start(
        &mut self,
        Operation { peer: rank, key, offset, action, ticket }: Operation,
    ) -> Outcome<bool> {
        let peer = self.peers.get_mut(&rank).ok_or("there is no connection")?;
        let (mailboxes, mail) =
            self.mailboxes.as_ref().zip(self.mail.as_ref()).ok_or("there is no connection")?;
        let theirs = RegionId(key.token as u32);
        // One request is kept for a confirmation, and one for a store to the GPU.
        if peer.requests.len() + 2 >= MOST_REQUESTS {
            return Ok(false);
        }
        let (is_get, region, address, bytes) = match action {
            Action::Put { region, address, bytes } => (false, region, address, bytes),
            Action::Get { region, address, bytes } => (true, region, address, bytes),
            Action::Store(_) if peer.stores.len() as u64 == SLOTS => return Ok(false),
            Action::Store(word) => {
                let (from, to) = (Mailbox::of(rank).outgoing(peer.sent), Mailbox::of(self.rank));
                mailboxes.write(from, Store { region: theirs, offset, word });
                let put = ([(*mail, from), (*mail, to.incoming(peer.sent))], SLOT_BYTES);
                // SAFETY: all three lie in the mailboxes.
                let request =
                    unsafe { self.plugin.put_and_signal(rank.0, put, ((*mail, to.arrived()), 1)) };
                peer.requests.push((request?, Purpose::Signals));
                peer.stores.push_back(ticket);
                peer.sent += 1;
                return Ok(true);
            }
        };
        let start = self.regions.get(&region).map_or(0, |it| it.address);
        let local = place(&self.regions, region, address.wrapping_sub(start), bytes)?;
        let remote = (place(&self.regions, theirs, offset, bytes)?.0, key.base + offset);
        let ends = if is_get { [remote, local] } else { [local, remote] };
        // SAFETY: both ranges have been checked, and all copies of a region have one length.
        let request = unsafe { self.plugin.copy(is_get, rank.0, ends, bytes.into()) };
        peer.requests.push((request?, Purpose::Completes(ticket)));
        Ok(true)
    }

    /// Ends the requests that are over, and makes and confirms the peer's stores. Returns whether
    /// anything happened.
    fn serve(&mut self, rank: Rank, peer: &mut Peer, completed: &mut Vec<Ticket>) -> Outcome<bool> {
        let (Some(mailboxes), Some(mail)) = (&self.mailboxes, &self.mail) else { return Ok(false) };
        let (mailbox, before) =
            (Mailbox::of(rank), (peer.requests.len(), peer.stores.len(), peer.begun));
        for index in (0..peer.requests.len()).rev() {
            // SAFETY: a request is forgotten once it has ended.
            if unsafe { self.plugin.test(&peer.requests[index].0) }? {
                match peer.requests.swap_remove(index).1 {
                    Purpose::Completes(ticket) => completed.push(ticket),
                    Purpose::LoopsBack => self.loopbacks -= 1,
                    Purpose::Signals => {}
                }
            }
        }
        let open = peer.sent.saturating_sub(mailboxes.load(mailbox.taken())) as usize;
        completed.extend(peer.stores.drain(..peer.stores.len().saturating_sub(open)));

        let has_room = |peer: &Peer| peer.requests.len() < MOST_REQUESTS;
        let made = |peer: &Peer| peer.in_host + mailboxes.load(mailbox.landed());
        while made(peer) == peer.begun
            && self.loopbacks < MOST_REQUESTS
            && peer.begun < mailboxes.load(mailbox.arrived())
            && has_room(peer)
        {
            let slot = mailbox.incoming(peer.begun);
            let Store { region, offset, word } = mailboxes.read(slot);
            let (to, memory) = (place(&self.regions, region, offset, 8)?, self.regions[&region]);
            offset.is_multiple_of(8).then_some(()).ok_or("a store is not aligned")?;
            peer.begun += 1;
            if memory.is_on_gpu {
                // The host cannot write the GPU's memory while kernels run, but the NIC can.
                let (put, landed) = (([(*mail, slot + 16), to], 8), (*mail, mailbox.landed()));
                // SAFETY: the destination has been checked, and the rest lies in the mailboxes.
                let request = unsafe { self.plugin.put_and_signal(self.rank.0, put, (landed, 1)) };
                peer.requests.push((request?, Purpose::LoopsBack));
                self.loopbacks += 1;
            } else {
                // SAFETY: the word is aligned, lies in host memory, and is only accessed
                // atomically.
                unsafe { AtomicU64::from_ptr((memory.address + offset) as _) }.store(word, Release);
                peer.in_host += 1;
            }
        }
        let made = made(peer);
        if peer.confirmed < made && has_room(peer) {
            let signal = ((*mail, Mailbox::of(self.rank).taken()), made - peer.confirmed);
            // SAFETY: the put is empty, and the word lies in the mailboxes.
            let request =
                unsafe { self.plugin.put_and_signal(rank.0, ([(*mail, 0); 2], 0), signal) };
            peer.requests.push((request?, Purpose::Signals));
            peer.confirmed = made;
        }
        Ok(before != (peer.requests.len(), peer.stores.len(), peer.begun))
    }
}

impl Endpoint for RmaEndpoint {
    fn properties(&self) -> Properties {
        let description = format!("{} of the RMA plugin {}", self.device.name, self.plugin.name);
        Properties { description, is_ordered: false, copied_bytes: 0, needs_stream: false }
    }

    fn introduce(&mut self, ranks: u32) -> Result<Vec<u8>> {
        self.mailboxes = Some(Mailboxes::new(ranks as usize)?);
        let handle = self.plugin.listen(&self.device).map_err(|why| self.error(why))?;
        Ok([&handle.0, self.plugin.name.as_bytes()].concat())
    }

    fn join(&mut self, rank: Rank, introductions: &[Vec<u8>]) -> Result<()> {
        let handle = |introduction: &Vec<u8>| match introduction.split_first_chunk() {
            Some((&handle, name)) if name == self.plugin.name.as_bytes() => Ok(Handle(handle)),
            _ => Err(self.error("another rank has another plugin".into())),
        };
        let mut handles: Vec<_> = introductions.iter().map(handle).collect::<Result<_>>()?;
        let mailboxes = self.mailboxes.as_ref().expect("the endpoint has introduced itself");
        // SAFETY: the handles are this plugin's, and the mailboxes are kept until it is dropped.
        let registered = unsafe {
            let connected = self.plugin.connect(&mut handles, rank.0, self.traffic_class);
            connected.and_then(|()| self.plugin.register(&self.device, mailboxes.range(), None))
        };
        (self.rank, self.mail) = (rank, Some(registered.map_err(|why| self.error(why))?.0));
        Ok(())
    }

    unsafe fn try_register(
        &mut self,
        Region { address, bytes, placement, .. }: Region,
    ) -> Result<()> {
        let gpu = self.on_gpu(placement)?;
        // SAFETY: the caller's promise, and the registration is ended at once.
        let outcome = unsafe {
            let registered = self.alone.register(&self.device, (address, bytes), gpu);
            registered.map(|(registration, _)| self.alone.deregister(registration))
        };
        outcome.map_err(|why| self.error(why))
    }

    unsafe fn register(&mut self, Region { id, address, bytes, placement }: Region) -> Result<Key> {
        self.mail.ok_or_else(|| self.error("there is no connection".into()))?;
        let gpu = self.on_gpu(placement)?;
        // SAFETY: the caller's promise.
        let registered = unsafe { self.plugin.register(&self.device, (address, bytes), gpu) };
        let start = registered.map_err(|why| self.error(why))?;
        self.regions.insert(id, Memory { start, address, bytes, is_on_gpu: gpu.is_some() });
        Ok(Key { base: start.1, token: id.0.into() })
    }

    fn deregister(&mut self, region: RegionId) {
        if let Some(memory) = self.regions.remove(&region) {
            // SAFETY: a region is deregistered only when no transfer uses it.
            unsafe { self.plugin.deregister(memory.start.0) };
        }
    }

    fn invite(&mut self, peer: Rank) -> Result<Vec<u8>> {
        self.peers.entry(peer).or_default().requests.reserve(MOST_REQUESTS);
        self.peers.entry(peer).or_default().stores.reserve(SLOTS as usize);
        Ok(Vec::new())
    }

    fn connect(&mut self, _: Rank, _: &[u8], _: Option<TcpStream>) -> Result<()> {
        Ok(())
    }

    fn post(&mut self, operation: Operation) -> Result<bool> {
        self.start(operation).map_err(|why| self.error(why))
    }

    fn progress(&mut self, completed: &mut Vec<Ticket>) -> Result<bool> {
        if self.mail.is_none() {
            return Ok(false);
        }
        self.plugin.progress().map_err(|why| self.error(why))?;
        let (mut peers, mut has_moved) = (std::mem::take(&mut self.peers), false);
        for (&rank, peer) in &mut peers {
            let failed = |why, file: &str| Error::Peer(rank, format!("in {file}, {why}"));
            has_moved |=
                self.serve(rank, peer, completed).map_err(|why| failed(why, &self.plugin.file))?;
        }
        self.peers = peers;
        Ok(has_moved)
    }

    fn deliver(&mut self) {
        let (start, completed) = (Instant::now(), &mut Vec::new());
        while self.peers.values().any(|peer| !peer.requests.is_empty())
            && start.elapsed() < LINGER
            && self.progress(completed).is_ok()
        {
            std::thread::yield_now();
        }
        self.abandon();
    }

    fn abandon(&mut self) {
        self.peers.clear();
    }
}

impl Drop for RmaEndpoint {
    fn drop(&mut self) {
        self.deliver();
        let regions = self.regions.values().map(|memory| memory.start.0);
        for registration in regions.chain(self.mail) {
            // SAFETY: no request is tested again.
            unsafe { self.plugin.deregister(registration) };
        }
    }
}
