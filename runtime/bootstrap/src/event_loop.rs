//! The event loop of a joined rank, which sends and receives the rank's messages.
//!
//! A *link* is a TCP connection for messages. A rank sends to each peer only on the one link that
//! it dialled itself, which keeps its messages in order. So two ranks may have two links.
//!
//! A leaving rank first sends a close frame on its outgoing links, and waits until each peer has
//! closed that link. Only then does it stop listening and send a close frame on its incoming links.
//! Any peer that finds the rank gone has therefore received all its messages. If a link ends
//! without a close frame, the peer has died.

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use mio::Token;

use crate::command::{Command, StreamRequest};
use crate::contact::Contact;
use crate::frames::Frames;
use crate::handshake::{HandshakeError, Intent, Key};
use crate::mailbox::Mailbox;
use crate::message::{Body, GroupId, Message, Notice, Payload, Topic, WorldRank};
use crate::poller::{Event, Poller, TICK};
use crate::state::{DisconnectReason, State};

/// A peer that refuses connections is assumed to have left normally, unless news of its death
/// arrives within this time.
const GRACE: Duration = Duration::from_millis(200);
/// How long each stage of leaving waits for the peers.
const LINGER: Duration = Duration::from_secs(10);
/// The shorter wait that is used once a group has failed, since some peer may never answer.
const LINGER_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// An inquiry is dropped if this much is waiting for a peer, which may have been stopped.
const MAX_BACKLOG: usize = 16 << 20;
/// The close frame. Every other frame on a link holds `Some` message.
const CLOSE_FRAME: Option<Message> = None;

struct Link {
    peer: WorldRank,
    frames: Frames,
    /// Whether it has carried only inquiries. Failing to open such a link must not fail a group.
    is_optional: bool,
}

pub struct EventLoop {
    mailbox: Arc<Mailbox>,
    poller: Poller,
    secret: Key,
    contacts: HashMap<WorldRank, Contact>,
    links: HashMap<Token, Link>,
    outgoing: HashMap<WorldRank, Token>,
    incoming: HashMap<WorldRank, Token>,
    stream_requests: HashMap<Token, StreamRequest>,
    /// The peers that have sent a close frame on either link.
    closed: HashSet<WorldRank>,
    /// The peers that have refused a connection, and when they did.
    refused: HashMap<WorldRank, Instant>,
    /// The peers that have been disconnected, and are not dialled again.
    gone: HashSet<WorldRank>,
    last_tick: Instant,
}

impl EventLoop {
    pub fn new(mailbox: Arc<Mailbox>, poller: Poller, secret: Key) -> Self {
        let (contacts, links, outgoing, incoming, stream_requests, closed, refused, gone) =
            Default::default();
        Self {
            mailbox,
            poller,
            secret,
            contacts,
            links,
            outgoing,
            incoming,
            stream_requests,
            closed,
            refused,
            gone,
            last_tick: Instant::now(),
        }
    }

    /// Runs until the rank leaves, and then closes the links in the order that the module
    /// describes.
    pub fn serve(mut self, commands: &mpsc::Receiver<Command>) {
        while self.run_commands(commands) {
            self.poll();
        }
        self.linger(|this| {
            this.run_commands(commands);
            this.mailbox
                .lock()
                .pending_notices
                .values()
                .all(|pending| pending.notice == Notice::TimeoutPause)
        });
        let without_address = self.outgoing.keys().filter(|peer| !self.contacts.contains_key(peer));
        for peer in without_address.chain(self.refused.keys()).copied().collect::<Vec<_>>() {
            self.disconnect(peer, DisconnectReason::Left);
        }
        self.send_close(self.outgoing.values().copied().collect());
        self.linger(|this| this.outgoing.is_empty());
        self.poller.stop_listening();
        self.send_close(self.incoming.values().copied().collect());
        // Wait for the peers to close first. Closing a socket that has unread messages resets the
        // connection, and the peer might then never read the close frame.
        if self.outgoing.is_empty() {
            self.linger(|this| this.incoming.is_empty());
        }
    }

    fn send_close(&mut self, tokens: HashSet<Token>) {
        for (_, link) in self.links.iter_mut().filter(|(token, _)| tokens.contains(token)) {
            link.frames.write(&CLOSE_FRAME);
        }
    }

    /// Keeps polling until `is_done`, or until the time for this stage of leaving has run out.
    fn linger(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let limit =
            if self.mailbox.lock().has_failed_group { LINGER_AFTER_FAILURE } else { LINGER };
        let since = Instant::now();
        while !is_done(self) && since.elapsed() < limit {
            self.poll();
        }
    }

    /// Carries out the commands that have arrived. Returns false if the rank is to leave.
    fn run_commands(&mut self, commands: &mpsc::Receiver<Command>) -> bool {
        for command in commands.try_iter() {
            match command {
                Command::AddContacts(contacts) => {
                    for (peer, contact) in contacts {
                        if self.contacts.insert(peer, contact).is_none() {
                            self.dial_link(peer);
                        }
                    }
                }
                Command::Post(to, message) => self.post(to, message),
                Command::Dial(request) => self.dial_stream(request),
                Command::Leave => return false,
            }
        }
        true
    }

    fn post(&mut self, peer: WorldRank, message: Message) {
        if !self.outgoing.contains_key(&peer) && !self.gone.contains(&peer) {
            let token = self.poller.token();
            self.outgoing.insert(peer, token);
            self.links.insert(token, Link { peer, frames: Frames::default(), is_optional: true });
            self.dial_link(peer);
        }
        if let Some(link) = self.outgoing.get(&peer).and_then(|token| self.links.get_mut(token)) {
            let is_inquiry = matches!(message.body, Body::Data(Topic::Inquiry, _));
            link.is_optional &= is_inquiry;
            if !is_inquiry || link.frames.unsent_bytes() < MAX_BACKLOG {
                link.frames.write(&Some(message));
            }
        }
    }

    /// Dials `peer`, provided that messages are waiting for it and its address is known.
    fn dial_link(&mut self, peer: WorldRank) {
        if let (Some(&token), Some(contact)) = (self.outgoing.get(&peer), self.contacts.get(&peer))
        {
            tracing::trace!(rank = self.mailbox.world_rank.0, to = peer.0, "dialling");
            let intent = Intent::Messages { from: self.mailbox.world_rank };
            self.poller.dial(token, contact.address.into(), contact.key(&self.secret), intent);
        }
    }

    fn dial_stream(&mut self, request: StreamRequest) {
        let StreamRequest { to, group, topic, .. } = request;
        let Some(contact) = self.contacts.get(&to) else { return };
        let address = match topic {
            Topic::Descriptor(_) => contact.unix_address().into(),
            _ => contact.address.into(),
        };
        let (token, from) = (self.poller.token(), self.mailbox.world_rank);
        let intent = Intent::Stream { from, group, topic };
        self.poller.dial(token, address, contact.key(&self.secret), intent);
        self.stream_requests.insert(token, request);
    }

    fn poll(&mut self) {
        for event in self.poller.poll() {
            match event {
                Event::Accepted(token, socket, Intent::Messages { from }) => {
                    self.incoming.insert(from, token);
                    self.links.insert(
                        token,
                        Link { peer: from, frames: Frames::new(socket), is_optional: false },
                    );
                    self.serve_link(token);
                }
                Event::Accepted(_, socket, Intent::Stream { from, group, topic }) => {
                    self.hand_over(socket, from, group, topic);
                }
                Event::Accepted(_, _, Intent::Join) => {}
                Event::Dialled(token, outcome) => self.dialled(token, outcome),
                Event::Ready(token) => self.serve_link(token),
                Event::CannotAccept(error) => tracing::debug!("cannot accept a rank: {error}"),
            }
        }
        if self.last_tick.elapsed() >= TICK {
            self.last_tick = Instant::now();
            let refused = self.refused.extract_if(|_, when| when.elapsed() > GRACE);
            for (peer, _) in refused.collect::<Vec<_>>() {
                self.disconnect_once_drained(peer, DisconnectReason::Left);
            }
            self.mailbox.update(State::tick);
        }
    }

    /// Removes a stream's socket from the poller, and queues it for the thread that wants it.
    fn hand_over(&self, socket: OwnedFd, from: WorldRank, group: GroupId, topic: Topic) {
        self.poller.release(&socket);
        self.mailbox.update(|state| state.enqueue(from, group, topic, Payload::Socket(socket)));
    }

    fn dialled(&mut self, token: Token, outcome: Result<OwnedFd, HandshakeError>) {
        let (request, link) = (self.stream_requests.remove(&token), self.links.get_mut(&token));
        let peer = request.as_ref().map(|it| it.to).or(link.as_ref().map(|it| it.peer));
        let Some(peer) = peer else { return };
        match (outcome, request, link) {
            (Ok(socket), Some(request), _) => {
                self.hand_over(socket, peer, request.group, Topic::Reply(request.id));
            }
            (Ok(socket), _, Some(link)) => {
                link.frames.socket = Some(socket);
                self.serve_link(token);
            }
            (Err(_), _, Some(Link { is_optional: true, .. })) => {
                self.links.remove(&token);
                self.outgoing.remove(&peer);
            }
            (Err(HandshakeError::Io(error)), ..)
                if error.kind() != ErrorKind::ConnectionRefused =>
            {
                let why = format!("at {}: {error}", self.contacts[&peer].address);
                self.disconnect(peer, DisconnectReason::Unreachable(why));
            }
            _ => drop(self.refused.entry(peer).or_insert_with(Instant::now)),
        }
    }

    /// Sends a link's buffered output, and delivers the messages that have arrived on it.
    fn serve_link(&mut self, token: Token) {
        let Some(Link { peer, frames, .. }) = self.links.get_mut(&token) else { return };
        let peer = *peer;
        frames.flush();
        loop {
            match frames.read::<Option<Message>>() {
                Ok(Some(Some(message))) => self.mailbox.update(|it| it.deliver(peer, message)),
                Ok(Some(None)) => {
                    self.closed.insert(peer);
                    break;
                }
                Ok(None) => return,
                Err(_) => break,
            }
        }
        self.links.remove(&token);
        self.incoming.retain(|_, it| *it != token);
        let has_closed = self.closed.contains(&peer);
        let reason = if has_closed { DisconnectReason::Left } else { DisconnectReason::Died };
        self.disconnect_once_drained(peer, reason);
    }

    /// Disconnects `peer`, unless its incoming link is still open. In that case the link is read to
    /// its end first, which shows whether the peer left or died.
    fn disconnect_once_drained(&mut self, peer: WorldRank, reason: DisconnectReason) {
        if !self.incoming.contains_key(&peer) {
            self.disconnect(peer, reason);
        }
    }

    fn disconnect(&mut self, peer: WorldRank, reason: DisconnectReason) {
        let tokens = [self.outgoing.remove(&peer), self.incoming.remove(&peer)];
        for token in tokens.into_iter().flatten() {
            self.links.remove(&token);
            self.poller.cancel(token);
        }
        if self.gone.insert(peer) {
            self.mailbox.update(|state| state.disconnect(peer, reason));
        }
    }
}
