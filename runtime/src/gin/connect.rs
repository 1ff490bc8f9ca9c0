//! Opens network connections on demand, and closes them.
//!
//! Each rank has a *connector* thread, which sets up a connection when either end first needs it.
//! Because this thread answers the peers, a rank's program never has to wait for another rank's
//! program to reach a call. A proxy leaves the requests for a peer in their rings until the
//! connection to that peer is ready.
//!
//! The connectors of two ranks exchange the following messages through the bootstrap group. "Lower"
//! and "higher" refer to the two ranks' numbers.
//!
//! ```text
//! opening: 1. Either rank sends Offer, and the other rank replies with its own Offer.
//!          2. The lower rank connects its endpoints, and sends Joined.
//!          3. The higher rank then connects its endpoints, and replies with Joined.
//! closing: 1. Either rank sends Goodbye.
//!          2. The other rank replies with Goodbye, once its requests to the first have completed.
//! ```

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use hocket_bootstrap::Group;
use hocket_plan::Rank;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::proxies::Proxies;
use super::proxy::Link;
use crate::error::{Error, Result, cannot};

/// How often the connector thread checks its conditions while it is waiting for something other
/// than an event.
const POLL_INTERVAL: Duration = Duration::from_micros(200);
/// How long closing waits for a peer that does not answer.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// A callback that runs once all data from a departed rank has arrived.
pub type Then = Box<dyn FnOnce() + Send>;

#[derive(Serialize, Deserialize)]
enum Message {
    /// The sender's connect info for each context. The receiver's endpoints need it to connect.
    Offer(Vec<Vec<u8>>),
    /// The sender has connected all its endpoints to the receiver.
    Joined,
    /// The sender could not connect, for the given reason.
    Failed(String),
    /// The sender will post nothing more to the receiver, and all its earlier requests have
    /// completed.
    Goodbye,
}

enum Event {
    Wanted(Vec<Rank>),
    Message(Rank, Result<Message>),
    /// A rank has left the group. The callback is to run once everything that the rank sent has
    /// arrived.
    Left(Rank, Then),
    Close,
    Stop,
}

/// The state of the connection to one peer.
enum Peer {
    /// This rank has sent its offer, and is waiting for the peer's offer.
    Offered,
    /// This rank is waiting for the peer's `Joined`. The value is the peer's connect info, which
    /// the higher rank uses only after that message has arrived.
    Joining(Vec<Vec<u8>>),
    Connected,
    /// This rank has sent `Goodbye`, and is waiting for the peer's `Goodbye`.
    Closing,
    Gone,
}

/// A handle to the connector thread.
pub struct Connector {
    events: Sender<Event>,
    thread: Option<JoinHandle<()>>,
}

struct State {
    proxies: Arc<Proxies>,
    group: Group,
    topic: u64,
    peers: BTreeMap<Rank, Peer>,
    /// The peers that have sent `Goodbye`, and are waiting for this rank's `Goodbye`.
    awaiting_goodbye: Vec<Rank>,
    /// The peers that have left, but whose last data may still be in flight, each with its
    /// callback.
    draining: Vec<(Rank, Then)>,
    closing_since: Option<Instant>,
}

impl Connector {
    /// Starts the connector thread. All ranks must pass the same `topic`, which must not have been
    /// used before. No rank may ask for a connection until every rank has called this function.
    pub fn start(proxies: Arc<Proxies>, group: &Group, topic: u64) -> Result<Self> {
        let (events, received) = channel();
        let messages = events.clone();
        group.on_message(topic, move |from, message| {
            _ = messages.send(Event::Message(from, message.map_err(Error::from)));
        });
        let (peers, awaiting_goodbye, draining, closing_since) = Default::default();
        let state = State {
            proxies,
            group: group.clone(),
            topic,
            peers,
            awaiting_goodbye,
            draining,
            closing_since,
        };
        let thread = std::thread::Builder::new().name("hocket-connect".into());
        let thread =
            thread.spawn(move || state.run(&received)).map_err(cannot("start a thread"))?;
        Ok(Self { events, thread: Some(thread) })
    }

    pub fn want(&self, peers: Vec<Rank>) {
        _ = self.events.send(Event::Wanted(peers));
    }

    /// Returns a function that does what [`Self::want`] does, for one peer.
    pub fn opener(&self) -> impl Fn(Rank) + Send + use<> {
        let events = self.events.clone();
        move |peer| _ = events.send(Event::Wanted(vec![peer]))
    }

    /// Returns a function that tells the connector thread that a rank has left. See
    /// [`super::Gin::drainer`].
    pub fn drainer(&self) -> impl Fn(Rank, Then) + Send + Sync + use<> {
        let events = self.events.clone();
        move |rank, then| _ = events.send(Event::Left(rank, then))
    }

    /// Closes the connections, after waiting until each peer has stopped sending.
    ///
    /// A peer may still be writing words that this rank no longer needs. If this rank closed its
    /// endpoints at once, the network would report those lost writes as a failure.
    pub fn close(&mut self) {
        self.end_with(Event::Close);
    }

    fn end_with(&mut self, event: Event) {
        _ = self.events.send(event);
        self.thread.take().map(JoinHandle::join);
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        self.end_with(Event::Stop);
    }
}

impl State {
    fn run(mut self, events: &Receiver<Event>) {
        while !self.is_closed() {
            let is_waiting = self.closing_since.is_some()
                || !self.awaiting_goodbye.is_empty()
                || !self.draining.is_empty();
            match events.recv_timeout(if is_waiting { POLL_INTERVAL } else { Duration::MAX }) {
                Ok(Event::Wanted(peers)) => {
                    tracing::debug!(rank = self.group.rank().0, ?peers, "connecting");
                    peers.into_iter().for_each(|peer| self.step(peer, |it| it.offer(peer)));
                }
                Ok(Event::Message(peer, message)) => {
                    self.step(peer, |it| it.handle_message(peer, message?))
                }
                Ok(Event::Left(peer, then)) => {
                    self.disconnect(peer);
                    self.draining.push((peer, then));
                }
                Ok(Event::Close) => self.closing_since = Some(Instant::now()),
                Err(RecvTimeoutError::Timeout) => {}
                Ok(Event::Stop) | Err(RecvTimeoutError::Disconnected) => return,
            }
            self.do_deferred_work();
        }
    }

    fn is_closed(&self) -> bool {
        self.closing_since.is_some_and(|since| {
            self.awaiting_goodbye.is_empty()
                && self.peers.values().all(|peer| matches!(peer, Peer::Gone))
                || since.elapsed() > CLOSE_TIMEOUT
                || self.group.failure().is_some()
        })
    }

    /// Does the work that had to wait for the proxies, or for a connection to be established.
    ///
    /// It answers a peer's `Goodbye` once no request for that peer is in flight, and runs a
    /// departed peer's callback once that peer's data has arrived. While this rank is closing, it
    /// also sends `Goodbye` to every connected peer.
    fn do_deferred_work(&mut self) {
        let proxies = self.proxies.clone();
        let has_failed = proxies.failure().is_some();
        let is_quiet = |peer: &mut Rank| has_failed || proxies.each().all(|it| !it.has_open(*peer));
        for peer in self.awaiting_goodbye.extract_if(.., is_quiet).collect_vec() {
            self.send(peer, Message::Goodbye);
        }
        let is_drained = |(peer, _): &mut (Rank, Then)| {
            has_failed || proxies.each().all(|proxy| proxy.endpoint.is_drained(*peer))
        };
        self.draining.extract_if(.., is_drained).for_each(|(_, then)| then());
        if self.closing_since.is_some() {
            let connected = self.peers.iter().filter(|(_, state)| matches!(state, Peer::Connected));
            for peer in connected.map(|(&peer, _)| peer).collect_vec() {
                self.peers.insert(peer, Peer::Closing);
                self.send(peer, Message::Goodbye);
            }
        }
    }

    /// Sends a message and ignores any error. Sending fails only if the group is broken, and every
    /// rank learns of that anyway.
    fn send(&self, peer: Rank, message: Message) {
        _ = self.group.send(peer, self.topic, &message);
    }

    /// Runs one step of the handshake with `peer`. If the step fails, this reports the error to the
    /// peer and to the proxies.
    fn step(&mut self, peer: Rank, step: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = step(self) {
            self.send(peer, Message::Failed(error.to_string()));
            self.peers.insert(peer, Peer::Gone);
            self.proxies.fail(error.to_string());
        }
    }

    fn offer(&mut self, peer: Rank) -> Result<()> {
        if !self.peers.contains_key(&peer) {
            let connect_infos =
                self.proxies.each().map(|mut it| it.endpoint.invite(peer)).try_collect()?;
            self.peers.insert(peer, Peer::Offered);
            self.send(peer, Message::Offer(connect_infos));
        }
        Ok(())
    }

    fn handle_message(&mut self, peer: Rank, message: Message) -> Result<()> {
        let is_lower = self.group.rank() < peer;
        match (message, self.peers.get(&peer)) {
            (Message::Offer(_), None) if self.closing_since.is_some() => {
                self.send(peer, Message::Goodbye)
            }
            (Message::Offer(connect_infos), None | Some(Peer::Offered)) => {
                self.offer(peer)?;
                if is_lower {
                    self.join(peer, &connect_infos)?;
                }
                self.peers.insert(peer, Peer::Joining(connect_infos));
            }
            (Message::Joined, Some(Peer::Joining(connect_infos))) => {
                if !is_lower {
                    self.join(peer, connect_infos)?;
                }
                tracing::trace!(rank = self.group.rank().0, to = peer.0, "connected");
                self.peers.insert(peer, Peer::Connected);
                self.proxies.each().for_each(|mut proxy| proxy.links[peer.index()] = Link::Open);
            }
            (Message::Failed(why), _) => {
                self.peers.insert(peer, Peer::Gone);
                self.proxies.fail(format!("rank {peer} cannot connect: {why}"));
            }
            (Message::Goodbye, state) => {
                if matches!(state, Some(Peer::Connected)) {
                    self.awaiting_goodbye.push(peer);
                }
                self.disconnect(peer);
            }
            // The notice that a rank has left can overtake that rank's last messages, so these two
            // may arrive when the peer is already marked as gone.
            (Message::Offer(_) | Message::Joined, _) => {}
        }
        Ok(())
    }

    /// Connects the endpoint of every context to `peer`, and then sends `Joined`.
    ///
    /// Some endpoints need a TCP stream to the peer, which the lower rank dials and the higher rank
    /// answers. No proxy is locked while this function waits for a stream.
    fn join(&self, peer: Rank, connect_infos: &[Vec<u8>]) -> Result<()> {
        let (group, needs_stream) =
            (&self.group, self.proxies.lock(0).endpoint.properties().needs_stream);
        let stream = || match group.rank() < peer {
            true => group.dial(peer, self.topic),
            false => group.answer(peer, self.topic),
        };
        for (context, connect_info) in (0..self.proxies.count()).zip(connect_infos) {
            let stream = needs_stream.then(stream).transpose()?;
            self.proxies.lock(context).endpoint.connect(peer, connect_info, stream)?;
        }
        self.send(peer, Message::Joined);
        Ok(())
    }

    fn disconnect(&mut self, peer: Rank) {
        self.peers.insert(peer, Peer::Gone);
        self.proxies.each().for_each(|mut proxy| proxy.close(peer));
    }
}
