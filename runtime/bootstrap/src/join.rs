//! A rank's side of joining a group.
//!
//! The rank connects to the rendezvous, says where it listens, and learns the addresses of its
//! neighbours in the tree. It then learns the addresses of all the other ranks with an allgather.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::thread::{self};
use std::time::{Duration, Instant};

use hocket_plan::Rank;

use crate::command::{Command, EventLoopHandle};
use crate::contact::Contact;
use crate::context::RankContext;
use crate::error::{Error, Result, cannot};
use crate::event_loop::EventLoop;
use crate::fork::Process;
use crate::frames::Frames;
use crate::group::Group;
use crate::handshake::{HandshakeError, Intent, Key};
use crate::host::{self, Member, random};
use crate::id::{RendezvousHost, UniqueId};
use crate::mailbox::{Mailbox, Route};
use crate::message::{GroupId, WorldRank};
use crate::options::{Options, REPLY_TIMEOUT};
use crate::poller::{self, Event, Poller};
use crate::rank_map::RankMap;
use crate::rendezvous::{JoinInfo, JoinRequest, JoinResponse};
use crate::share::Share;
use crate::timeout_pause::TimeoutPauses;

const GONE: &str = "is not there; it serves one group, while the process that started it lives";

/// An authenticated connection to a rendezvous.
pub struct RendezvousClient {
    id: UniqueId,
    poller: Poller,
    socket: OwnedFd,
}

impl RendezvousClient {
    pub fn connect(id: UniqueId, timeout: Option<Duration>) -> Result<Self> {
        host::raise_file_limit();
        let mut poller = Poller::new(id.secret, []).map_err(cannot("wait for sockets"))?;
        let (token, since) = (poller.token(), Instant::now());
        poller.dial(token, id.address.into(), id.secret, Intent::Join);
        let why = loop {
            let outcome = poller.poll().into_iter().find_map(|event| match event {
                Event::Dialled(_, outcome) => Some(outcome),
                _ => None,
            });
            match (outcome, timeout) {
                (Some(Ok(socket)), _) => return Ok(Self { id, poller, socket }),
                (Some(Err(HandshakeError::Rejected(why))), _) => break why,
                (Some(Err(HandshakeError::Io(error))), _)
                    if error.kind() == ErrorKind::ConnectionRefused =>
                {
                    break match id.host {
                        RendezvousHost::Creator => GONE.into(),
                        RendezvousHost::RankZero { .. } => "is not there".into(),
                    };
                }
                (Some(Err(HandshakeError::Io(error))), _) => {
                    break format!("cannot be reached: {error}");
                }
                (None, Some(timeout)) if since.elapsed() > timeout => {
                    break format!("did not answer in {timeout:?}");
                }
                (None, _) => {}
            }
        };
        Err(Error::Broken(format!("the rendezvous at {} {why}", id.address)))
    }

    /// Joins a group that has only this rendezvous.
    pub fn join(self, rank: Rank, ranks: u32, options: &Options) -> Result<Group> {
        join(self.id.secret, vec![(self, Share::WHOLE)], rank, ranks, options)
    }

    /// Opens this rank's listening sockets, and returns how to reach them.
    fn listen(&self, secret: &Key, options: &Options) -> Result<(Contact, Poller)> {
        let address = match &options.interface {
            Some(name) if !self.id.address.ip().is_loopback() => {
                host::interface_address(Some(name), options.is_ipv6)?
            }
            // Other hosts can probably reach the address from which the rendezvous was reached.
            _ => poller::local_address(&self.socket).map_err(cannot("find an address"))?.ip(),
        };
        let open = || {
            let listener = poller::listen(SocketAddr::new(address, 0))?;
            let address = poller::local_address(&listener)?;
            let contact = Contact { address, unix_name: random(), member: Member::here() };
            let listeners = [listener, poller::listen(contact.unix_address())?];
            std::io::Result::Ok((contact, Poller::new(contact.key(secret), listeners)?))
        };
        open().map_err(cannot(format!("listen on {address}")))
    }

    /// Sends this rank's request to the rendezvous. The result waits for the response.
    fn send_request(self, request: JoinRequest) -> impl FnOnce() -> Result<JoinInfo> {
        let mut frames = Frames::new(self.socket);
        frames.write(&request);
        move || Self::await_response(self.id, self.poller, frames, request.timeout)
    }

    fn await_response(
        id: UniqueId,
        mut poller: Poller,
        mut frames: Frames,
        timeout: Option<Duration>,
    ) -> Result<JoinInfo> {
        let since = Instant::now();
        let why = loop {
            match (frames.read::<JoinResponse>(), timeout) {
                (Ok(Some(response)), _) => return response.map_err(Error::Broken),
                (Err(_), _) => break "ended before all ranks had joined",
                // The rendezvous enforces the timeout, because only it knows which ranks are
                // missing. So give it extra time to report them.
                (_, Some(timeout)) if since.elapsed() > timeout.saturating_add(REPLY_TIMEOUT) => {
                    break "stopped answering";
                }
                _ => drop(poller.poll()),
            }
            frames.flush();
        };
        Err(Error::Broken(format!("the rendezvous at {} {why}", id.address)))
    }
}

/// Joins a group through the rendezvous that this rank has to visit. `secret` is the same on all
/// ranks.
pub fn join(
    secret: Key,
    visits: Vec<(RendezvousClient, Share)>,
    rank: Rank,
    ranks: u32,
    options: &Options,
) -> Result<Group> {
    let (timeout, is_whole) = (options.timeout, visits[0].1 == Share::WHOLE);
    let (contact, poller) = visits[0].0.listen(&secret, options)?;
    // A neighbour may dial while this rank still waits for its other rendezvous.
    let context = start_event_loop(poller, (secret, contact), rank, timeout)?;
    let send = |(client, share): (RendezvousClient, _)| {
        client.send_request(JoinRequest { rank, ranks, share, contact, timeout })
    };
    // Several rendezvous cannot agree on a random id. Their secrets serve only one group.
    let mut id = GroupId(u128::from_le_bytes(host::digest(&[b"group", &secret])));
    for response in visits.into_iter().map(send).collect::<Vec<_>>() {
        let JoinInfo { group, neighbours } = response()?;
        id = if is_whole { group } else { id };
        context.command(Command::AddContacts(neighbours));
    }

    let world_ranks = (0..ranks).map(WorldRank).collect();
    let group = Group::open(context.clone(), RankMap { id, me: rank, world_ranks });
    let contacts = group.allgather("join", &contact)?;
    context.members.get_or_init(|| contacts.iter().map(|contact| contact.member).collect());
    context.command(Command::AddContacts((0..ranks).map(WorldRank).zip(contacts).collect()));
    Ok(group)
}

fn start_event_loop(
    mut poller: Poller,
    (secret, contact): (Key, Contact),
    rank: Rank,
    timeout: Option<Duration>,
) -> Result<Arc<RankContext>> {
    let (handle, commands) =
        EventLoopHandle::new(&mut poller).map_err(cannot("wait for sockets"))?;
    let mailbox =
        Mailbox::new(WorldRank(rank.0), Route::Network(handle), TimeoutPauses::new().into());
    let event_loop = EventLoop::new(mailbox.clone(), poller, secret);
    let thread = thread::Builder::new().name(format!("hocket-{rank}"));
    let thread = thread.spawn(move || event_loop.serve(&commands));
    Ok(Arc::new(RankContext {
        mailbox,
        timeout,
        address: contact.address.ip(),
        process: Process::current(),
        members: OnceLock::new(),
        event_loop: Some(thread.map_err(cannot("start a thread"))?).into(),
        _local_mailboxes: None,
    }))
}
