//! The thread that serves a process's clients. It never waits for one, and what a client can make
//! it hold is bounded.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use hocket_bootstrap::uninherited;
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token, Waker};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use serde_json::json;

use crate::commands::{Command, PROTOCOL, USUAL_TIMEOUT};
use crate::job::{JobStatus, hash};
use crate::process::Process;
use crate::survey::Survey;

const STOP: Token = Token(0);
const LISTENER: Token = Token(1);
/// Beyond this number, the oldest client is dropped.
const MAX_CLIENTS: usize = 16;
const MAX_SURVEYS: usize = 4;
/// A client that sends more than this in all is dropped.
const MAX_INPUT_BYTES: usize = 1024;
const SURVEY_TICK: Duration = Duration::from_millis(10);
const MONITOR_TICK: Duration = Duration::from_millis(200);

/// Serves clients until it is dropped.
pub struct Server {
    stop: Waker,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub fn start(address: SocketAddr, process: Arc<Process>) -> io::Result<Self> {
        let (poll, mut listener) = (Poll::new()?, listen(address)?);
        poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
        let stop = Waker::new(poll.registry(), STOP)?;
        let (clients, accepted) = (BTreeMap::new(), LISTENER.0);
        let state = State { poll, listener, process, clients, accepted, surveys: BTreeMap::new() };
        let thread = std::thread::Builder::new().name("hocket-status".into());
        Ok(Self { stop, thread: Some(thread.spawn(|| state.run())?) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.stop.wake().is_ok() {
            self.thread.take().map(JoinHandle::join);
        }
    }
}

/// All processes of a user can listen at one address, and Linux gives each client to any of them.
fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = uninherited(|| net::socket_with(family, SocketType::STREAM, flags, None))?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_socket_reuseport(&socket, true)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, i32::MAX)?;
    Ok(TcpListener::from_std(socket.into()))
}

struct State {
    poll: Poll,
    listener: TcpListener,
    process: Arc<Process>,
    /// Tokens only increase, so the first client is the oldest.
    clients: BTreeMap<Token, Client>,
    accepted: usize,
    /// By their timeouts. A survey serves all clients that have its timeout and are waiting when it
    /// ends. It runs to its end even if they leave, so that clients cannot flood the job.
    surveys: BTreeMap<Duration, Survey>,
}

impl State {
    fn run(mut self) {
        let mut events = Events::with_capacity(2 + MAX_CLIENTS);
        loop {
            let is_monitor = |client: &Client| matches!(client.stage, Stage::Monitoring(_));
            let tick = (!self.surveys.is_empty()).then_some(SURVEY_TICK);
            let tick = tick.or(self.clients.values().any(is_monitor).then_some(MONITOR_TICK));
            // Only a signal can make this call fail.
            _ = self.poll.poll(&mut events, tick);
            if events.iter().any(|event| event.token() == STOP) {
                return;
            }
            self.accept();
            let poll = |(&timeout, survey): (_, &mut Survey)| Some((timeout, survey.poll()?));
            let ended: BTreeMap<_, _> = self.surveys.iter_mut().filter_map(poll).collect();
            self.surveys.retain(|timeout, _| !ended.contains_key(timeout));
            self.clients
                .retain(|_, it| it.serve(&self.process, ended.get(&it.timeout)).unwrap_or(false));
            for client in self.clients.values().filter(|it| matches!(it.stage, Stage::Asking(_))) {
                if self.surveys.len() < MAX_SURVEYS {
                    let start = || Survey::start(self.process.clone(), client.timeout);
                    self.surveys.entry(client.timeout).or_insert_with(start);
                }
            }
        }
    }

    fn accept(&mut self) {
        for _ in 0..MAX_CLIENTS {
            let Ok(mut stream) = uninherited(|| self.listener.accept().map(|it| it.0)) else {
                return;
            };
            self.accepted += 1;
            let (token, interest) = (Token(self.accepted), Interest::READABLE | Interest::WRITABLE);
            if self.poll.registry().register(&mut stream, token, interest).is_ok() {
                self.clients.insert(token, Client::new(stream));
            }
            if self.clients.len() > MAX_CLIENTS {
                self.clients.pop_first();
            }
        }
        // More may be waiting, and only this makes the poll report them again.
        _ = self.poll.registry().reregister(&mut self.listener, LISTENER, Interest::READABLE);
    }
}

enum Stage {
    Commanding,
    /// It is waiting for a survey, and wants verbose text or not.
    Asking(bool),
    /// It has been told of the failures of these communicators.
    Monitoring(HashSet<u128>),
    Answered,
}

struct Client {
    stream: TcpStream,
    stage: Stage,
    timeout: Duration,
    is_json: bool,
    input: Vec<u8>,
    /// How much of the input has been obeyed, and how much of the output has been sent.
    obeyed: usize,
    output: Vec<u8>,
    sent: usize,
}

impl Client {
    fn new(stream: TcpStream) -> Self {
        let (input, obeyed, output, sent, is_json) = Default::default();
        let (stage, timeout) = (Stage::Commanding, USUAL_TIMEOUT);
        Self { stream, stage, timeout, is_json, input, obeyed, output, sent }
    }

    /// Returns whether the connection is to stay open.
    fn serve(&mut self, process: &Process, status: Option<&JobStatus>) -> io::Result<bool> {
        let room = (MAX_INPUT_BYTES + 1 - self.input.len()) as u64;
        let has_ended = unless_blocked((&self.stream).take(room).read_to_end(&mut self.input))?;
        while matches!(self.stage, Stage::Commanding)
            && let Some(length) = self.input[self.obeyed..].iter().position(|&it| it == b'\n')
        {
            self.obey(Command::parse(&self.input[self.obeyed..][..length]))?;
            self.obeyed += length + 1;
        }
        self.report(process, status)?;
        while self.sent < self.output.len() {
            match unless_blocked(self.stream.write(&self.output[self.sent..]))? {
                Some(bytes) => self.sent += bytes,
                None => return Ok(self.input.len() <= MAX_INPUT_BYTES),
            }
        }
        Ok(match self.stage {
            Stage::Answered => false,
            // A client such as `nc` may close its own direction before it reads the answer.
            Stage::Asking(_) => self.input.len() <= MAX_INPUT_BYTES,
            _ => has_ended.is_none(),
        })
    }

    fn obey(&mut self, command: Option<Command>) -> io::Result<()> {
        match command {
            Some(Command::Greet) => return writeln!(self.output, "SERVER PROTOCOL {PROTOCOL}"),
            Some(Command::Timeout(timeout)) => self.timeout = timeout,
            Some(Command::Format { is_json }) => self.is_json = is_json,
            Some(Command::Monitor) => self.stage = Stage::Monitoring(HashSet::new()),
            Some(Command::Status { is_verbose }) => {
                self.stage = Stage::Asking(is_verbose);
                return Ok(());
            }
            None => return writeln!(self.output, "ERROR: Hocket does not know this command"),
        }
        writeln!(self.output, "OK")
    }

    fn report(&mut self, process: &Process, status: Option<&JobStatus>) -> io::Result<()> {
        match (&mut self.stage, status) {
            (&mut Stage::Asking(is_verbose), Some(status)) => {
                self.stage = Stage::Answered;
                let text =
                    if self.is_json { json!(status).to_string() } else { status.text(is_verbose) };
                writeln!(self.output, "{text}")
            }
            (Stage::Monitoring(told), _) => process.inquirers().iter().try_for_each(|inquirer| {
                let Some(why) = inquirer.failure().filter(|_| told.insert(inquirer.id())) else {
                    return Ok(());
                };
                let (event, hash) = ("COMMUNICATOR_FAILED", hash(inquirer.id()));
                match self.is_json {
                    true => {
                        let object = json!({"event": event, "hash": hash, "details": why});
                        writeln!(self.output, "{object}")
                    }
                    false => writeln!(self.output, "{event}: {hash}: {why:?}"),
                }
            }),
            _ => Ok(()),
        }
    }
}

fn unless_blocked<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}
