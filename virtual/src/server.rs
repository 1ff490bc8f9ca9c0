//! Runs a machine on a thread of its own, and serves the programs that connect to its socket.

use std::ffi::OsString;
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use hocket_virtual_protocol::{
    Call, Handle, MACHINE_VARIABLE, NicRequest, ProcessId, Reply, Request, Statistics, receive,
    send,
};
use tempfile::TempDir;

use crate::driver::{Driver, Finding, Options, Pending};
use crate::hardware::Hardware;

/// The names by which programs load the CUDA driver and NVML.
const LIBRARY_NAMES: [&str; 4] =
    ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so", "libnvidia-ml.so.1"];
/// How long a round should take while everything is waiting. The machine then rests for as long.
const IDLE_ROUND: Duration = Duration::from_millis(1);
const MAX_IDLE_POLLS: u32 = 1024;
/// After a long round, the machine waits this share of the round's time for a program's next call.
/// Otherwise each call of a sequence would take a whole round.
const SHARE_FOR_CALLS: u32 = 16;

enum Message {
    Connected,
    Call(Call, Sender<Reply>),
    ProcessEnded(ProcessId),
    EndpointClosed(Handle),
    Stop,
}

/// A running virtual machine.
pub struct Machine {
    /// Holds the socket, the links to the library, and the hosts' sysfs. Only this user can enter
    /// it.
    folder: TempDir,
    messages: Sender<Message>,
    thread: JoinHandle<Statistics>,
}

impl Machine {
    /// Starts a machine. `library` is the absolute path of the library that stands in for the
    /// driver, and `report` is called with each finding.
    pub fn start(
        options: Options,
        library: &Path,
        report: impl FnMut(Finding) + Send + 'static,
    ) -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        let folder =
            builder.prefix("hocket-").permissions(PermissionsExt::from_mode(0o700)).tempdir()?;
        LIBRARY_NAMES.iter().try_for_each(|name| symlink(library, folder.path().join(name)))?;
        options.hardware.pcie().write(&folder.path().join("sys"))?;
        let (listener, (messages, received)) = (UnixListener::bind(socket_in(&folder))?, channel());
        let sender = messages.clone();
        spawn("hocket-listen", move || listen(&listener, &sender))?;
        let thread = spawn("hocket-machine", move || run(Driver::new(options), &received, report))?;
        Ok(Self { folder, messages, thread })
    }

    /// Runs a command on a new machine, and returns its output and the machine's findings.
    pub fn run(
        hardware: Hardware,
        seed: u64,
        library: &Path,
        command: &mut Command,
    ) -> io::Result<(Output, Vec<Finding>)> {
        let options = Options { hardware, seed, is_strict: false, ptx_filter: None };
        let (sender, findings) = channel();
        let machine = Self::start(options, library, move |it| _ = sender.send(it))?;
        let output =
            command.envs(machine.environment()).env_remove("CUDA_VISIBLE_DEVICES").output();
        machine.stop();
        Ok((output?, findings.iter().collect()))
    }

    /// The environment variables that make a program use this machine's GPUs.
    pub fn environment(&self) -> [(&'static str, OsString); 2] {
        let mut folders = OsString::from(self.folder.path());
        if let Some(others) = std::env::var_os("LD_LIBRARY_PATH").filter(|it| !it.is_empty()) {
            folders.extend([":".into(), others]);
        }
        [(MACHINE_VARIABLE, socket_in(&self.folder).into()), ("LD_LIBRARY_PATH", folders)]
    }

    /// Stops the machine, with whatever is still running on it.
    pub fn stop(self) -> Statistics {
        self.messages.send(Message::Stop).ok();
        let statistics =
            self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        // This wakes the listener, which then sees that the machine has gone.
        UnixStream::connect(socket_in(&self.folder)).ok();
        statistics
    }
}

fn socket_in(folder: &TempDir) -> PathBuf {
    folder.path().join("socket")
}

fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    std::thread::Builder::new().name(name.into()).spawn(work)
}

fn listen(listener: &UnixListener, messages: &Sender<Message>) {
    for stream in listener.incoming().flatten() {
        if messages.send(Message::Connected).is_err() {
            return;
        }
        let messages = messages.clone();
        // If no thread can be started, the connection closes and the program's call fails.
        spawn("hocket-serve", move || serve(&stream, &messages)).ok();
    }
}

/// Passes one connection's calls to the machine, and tells the machine when the connection closes.
fn serve(stream: &UnixStream, messages: &Sender<Message>) {
    let mut on_close = Vec::new();
    while let Ok(call) = receive::<Call>(stream) {
        let opens_endpoint = matches!(call.request, Request::Nic(NicRequest::Open { .. }));
        if matches!(call.request, Request::Attach { .. }) {
            on_close.push(Message::ProcessEnded(call.caller.process));
        }
        let (sender, replies) = channel();
        messages.send(Message::Call(call, sender)).ok();
        let Ok(reply) = replies.recv() else { break };
        let endpoints = reply.iter().filter(|_| opens_endpoint).flat_map(|value| value.words());
        on_close.extend(endpoints.map(|&endpoint| Message::EndpointClosed(endpoint)));
        if send(stream, &reply).is_err() {
            break;
        }
    }
    on_close.into_iter().for_each(|message| _ = messages.send(message));
}

fn run(
    mut driver: Driver,
    messages: &Receiver<Message>,
    mut report: impl FnMut(Finding),
) -> Statistics {
    let mut calls = Vec::<(Pending, Sender<Reply>)>::new();
    let answer = |driver: &mut Driver, (pending, sender): &mut (Pending, Sender<Reply>)| {
        driver.poll(pending).map(|reply| _ = sender.send(reply)).is_some()
    };
    loop {
        let start = Instant::now();
        let has_work = driver.run_round();
        let (took, waiting) = (start.elapsed(), calls.len());
        driver.take_findings().into_iter().for_each(&mut report);
        calls.retain_mut(|call| !answer(&mut driver, call));

        let world = driver.world();
        let mut wait = match () {
            _ if calls.len() < waiting => Duration::ZERO,
            _ if !has_work => Duration::MAX,
            _ if world.is_idle() => {
                let polls =
                    if took < IDLE_ROUND { 2 * world.idle_polls } else { world.idle_polls / 2 };
                world.idle_polls = polls.clamp(1, MAX_IDLE_POLLS);
                took
            }
            _ => Duration::ZERO,
        };
        let (deadline, between_calls) = (Instant::now() + took, took / SHARE_FOR_CALLS);
        loop {
            match messages.recv_timeout(wait) {
                Ok(Message::Call(call, sender)) => {
                    let mut call = (Pending::new(call), sender);
                    if !answer(&mut driver, &mut call) {
                        calls.push(call);
                    }
                }
                Ok(Message::Connected) => {}
                Ok(Message::ProcessEnded(process)) => driver.end_process(process),
                Ok(Message::EndpointClosed(endpoint)) => driver.close_endpoint(endpoint),
                Err(RecvTimeoutError::Timeout) => break,
                Ok(Message::Stop) | Err(RecvTimeoutError::Disconnected) => {
                    driver.take_findings().into_iter().for_each(&mut report);
                    return driver.statistics();
                }
            }
            wait = if Instant::now() < deadline { between_calls } else { Duration::ZERO };
        }
    }
}
