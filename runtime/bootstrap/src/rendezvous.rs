//! The rendezvous, which is the server that a group's id points to, like NCCL's bootstrap root.
//!
//! It waits for a request from every rank, tells each rank the addresses of its neighbours in the
//! tree, and then ends. A large group can have several rendezvous, each for a [`Share`] of the
//! ranks.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use hocket_plan::Rank;
use mio::Token;
use serde::{Deserialize, Serialize};

use crate::contact::Contact;
use crate::error::{Result, cannot};
use crate::frames::Frames;
use crate::handshake::{Intent, Key};
use crate::host::{Member, raise_file_limit, random};
use crate::message::{GroupId, WorldRank};
use crate::poller::{self, Event, Poller};
use crate::share::Share;
use crate::tree::neighbours;

/// The longest that a failed rendezvous keeps running, so that it can tell late ranks the reason.
const LINGER: Duration = Duration::from_secs(30);

/// What a rank sends to the rendezvous.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct JoinRequest {
    pub rank: Rank,
    pub ranks: u32,
    pub share: Share,
    pub contact: Contact,
    pub timeout: Option<Duration>,
}

/// What a rank learns from the rendezvous once all the ranks have arrived.
#[derive(Serialize, Deserialize)]
pub struct JoinInfo {
    pub group: GroupId,
    pub neighbours: Vec<(WorldRank, Contact)>,
}

pub type JoinResponse = std::result::Result<JoinInfo, String>;

struct Client {
    frames: Frames,
    request: Option<JoinRequest>,
}

#[derive(Default)]
struct Rendezvous {
    clients: HashMap<Token, Client>,
    requests: BTreeMap<Rank, JoinRequest>,
    arrived: usize,
    /// The ranks to wait for, according to the request that expects the most.
    expected: [Range<u32>; 2],
    /// The earliest time at which a client's timeout expires, and the length of that timeout.
    deadline: Option<(Instant, Duration)>,
    failure: Option<(String, Instant)>,
}

/// A handle on a rendezvous that runs in this process. Dropping the handle stops the rendezvous and
/// frees its port.
pub struct RendezvousServer {
    address: SocketAddr,
    must_stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl RendezvousServer {
    /// Lets the rendezvous run on its own until it has served a group, and returns its address.
    pub fn detach(mut self) -> SocketAddr {
        self.thread = None;
        self.address
    }
}

impl Drop for RendezvousServer {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.must_stop.store(true, Ordering::Relaxed);
            _ = thread.join();
        }
    }
}

pub fn start(address: SocketAddr, secret: Key) -> Result<RendezvousServer> {
    raise_file_limit();
    let spawn = || {
        let listener = poller::listen(address)?;
        let address = poller::local_address(&listener)?;
        let poller = Poller::new(secret, [listener])?;
        let thread = std::thread::Builder::new().name("hocket-meet".into());
        let must_stop = Arc::<AtomicBool>::default();
        let stop_flag = must_stop.clone();
        let thread = Some(thread.spawn(move || Rendezvous::default().serve(poller, &stop_flag))?);
        std::io::Result::Ok(RendezvousServer { address, must_stop, thread })
    };
    spawn().map_err(cannot(format!("start a rendezvous at {address}")))
}

fn count(runs: &[Range<u32>; 2]) -> usize {
    runs.iter().map(Range::len).sum()
}

impl Rendezvous {
    fn serve(mut self, mut poller: Poller, must_stop: &AtomicBool) {
        loop {
            poller.poll().into_iter().for_each(|event| self.handle(event));
            let overdue = self.deadline.filter(|&(deadline, _)| Instant::now() > deadline);
            if let Some((_, timeout)) = overdue {
                self.fail(format!("waited {timeout:?} for {} to join", self.missing_ranks()));
            }
            let must_stop = must_stop.load(Ordering::Relaxed);
            if must_stop {
                self.fail("rank 0 aborted".into());
            }
            let is_over = (self.arrived > 0 && self.arrived >= count(&self.expected))
                || must_stop
                || overdue.is_some()
                || self.failure.as_ref().is_some_and(|(_, when)| when.elapsed() > LINGER);
            if is_over {
                // Free the port before answering, since a rank may at once start the next
                // rendezvous on it.
                drop(poller);
                return self.answer();
            }
            if self.failure.is_some() {
                self.answer();
            }
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Accepted(token, socket, Intent::Join) => {
                self.clients.insert(token, Client { frames: Frames::new(socket), request: None });
                self.read_request(token);
            }
            Event::Ready(token) => self.read_request(token),
            Event::CannotAccept(error) => self.fail(format!(
                "the rendezvous cannot accept a rank: {error}; it needs an open file for each"
            )),
            _ => {}
        }
    }

    fn read_request(&mut self, token: Token) {
        while let Some(client) = self.clients.get_mut(&token) {
            match (client.frames.read::<JoinRequest>(), client.request) {
                (Ok(None), _) => return,
                (Ok(Some(request)), None) if request.rank.0 < request.ranks => {
                    client.request = Some(request);
                    self.register(request);
                }
                (_, earlier) => {
                    self.clients.remove(&token);
                    if let Some(request) = earlier {
                        self.fail(format!("rank {} died", request.rank));
                    }
                }
            }
        }
    }

    fn register(&mut self, request: JoinRequest) {
        let JoinRequest { rank, ranks, share, timeout, .. } = request;
        self.arrived += 1;
        self.expected = std::cmp::max_by_key(self.expected.clone(), share.visitors(ranks), count);
        let deadline = timeout.and_then(|it| Some((Instant::now().checked_add(it)?, it)));
        self.deadline = self.deadline.into_iter().chain(deadline).min();
        if let Some(other) = self.requests.values().next().filter(|other| other.ranks != ranks) {
            let (other, theirs) = (other.rank, other.ranks);
            self.fail(format!("rank {other} expects {theirs} ranks, but rank {rank} {ranks}"));
        }
        if let Some(other) = self.requests.values().next().filter(|other| other.share != share) {
            self.fail(format!("ranks {} and {rank} have different lists of ids", other.rank));
        }
        if self.requests.insert(rank, request).is_some() {
            self.fail(format!("two ranks both claim to be rank {rank}"));
        }
    }

    fn fail(&mut self, why: String) {
        self.failure.get_or_insert((why, Instant::now()));
    }

    fn missing_ranks(&self) -> String {
        let expected = self.expected.clone().into_iter().flatten();
        let absent = expected.filter(|&rank| !self.requests.contains_key(&Rank(rank)));
        let named: Vec<_> = absent.take(8).map(|rank| rank.to_string()).collect();
        let list = named.join(", ");
        match count(&self.expected).saturating_sub(self.requests.len() + named.len()) {
            0 if named.len() == 1 => format!("rank {list}"),
            0 => format!("ranks {list}"),
            more => format!("ranks {list} and {more} more"),
        }
    }

    /// Sends the response to each client that has sent its request, and closes those connections.
    fn answer(&mut self) {
        let (group, here) = (GroupId(u128::from_le_bytes(random())), Member::here());
        let clients = self.clients.extract_if(|_, client| client.request.is_some());
        let mut clients: Vec<_> =
            clients.filter_map(|(_, client)| Some((client.request?, client.frames))).collect();
        // Answer the ranks of this process last, because one of them may exit on hearing of a
        // failure.
        clients.sort_by_key(|(request, _)| request.contact.member == here);
        for (request, mut frames) in clients {
            let contact = |rank: Rank| Some((WorldRank(rank.0), self.requests.get(&rank)?.contact));
            let neighbours = neighbours(request.rank, request.ranks).filter_map(contact).collect();
            frames.write(&match &self.failure {
                Some((why, _)) => JoinResponse::Err(why.clone()),
                None => Ok(JoinInfo { group, neighbours }),
            });
        }
    }
}
