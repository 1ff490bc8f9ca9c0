//! `hocket status`, and the server that it asks.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Output, Stdio};
use std::sync::Barrier;
use std::time::{Duration, Instant};

use hocket::{Backend, Call, Communicator, DataType, Error, Library, Rank};
use hocket_testing::required_variable;
use itertools::Itertools;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::{HOCKET, config, on_both};

on_both!(a_late_rank_is_named_with_the_line_that_waits_for_it, a_missing_send_is_named);

/// Few other tests use this host, so the port stays free.
fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.3:0").unwrap().local_addr().unwrap()
}

fn status(address: SocketAddr, flags: &[&str]) -> Output {
    Command::new(HOCKET).arg("status").arg(address.to_string()).args(flags).output().unwrap()
}

/// Asks until the answer has all these words, and returns it.
fn await_words(address: SocketAddr, flags: &[&str], words: &[&str]) -> String {
    let start = Instant::now();
    loop {
        let output = status(address, flags);
        let text = String::from_utf8_lossy(&output.stdout);
        if words.iter().all(|word| text.contains(word)) {
            return text.into();
        }
        assert!(start.elapsed() < Duration::from_secs(90), "not {words:?}:\n{text}\n{output:?}");
    }
}

/// Runs `call` on three ranks, but holds the last one back while `look` runs.
fn while_rank_2_is_late(
    backend: Backend,
    name: &str,
    call: impl Fn(&mut Communicator) -> Result<(), Error> + Sync,
    look: impl Fn(SocketAddr) + Sync,
) {
    let (mut config, address) = (config(backend, Duration::from_secs(120)), free_address());
    config.status = Some(address);
    let (ranks, called) = (Library::new().communicators(3, &config).unwrap(), Barrier::new(3));
    let work = |communicator: &mut Communicator| {
        communicator.set_tag(name);
        call(communicator).and_then(|()| communicator.synchronize())?;
        called.wait();
        if communicator.rank() == Rank(2) {
            look(address);
        }
        call(communicator).and_then(|()| communicator.synchronize())
    };
    hocket::on_each_rank(ranks, work).unwrap();
    let complaint = String::from_utf8(status(address, &[]).stderr).unwrap();
    assert!(complaint.contains("no job listens at"), "{complaint}");
}

fn ring(communicator: &mut Communicator) -> Result<(), Error> {
    let data = communicator.allocate(DataType::F32, 64)?;
    communicator.run(&Call::algorithm("allreduce_ring"), Some(data.view()), Some(data.view()))
}

/// The paragraph about one communicator. Those of other tests are in the same process.
fn paragraph<'t>(text: &'t str, name: &str) -> &'t str {
    text.split("\n\n").find(|it| it.contains(name)).unwrap_or_default()
}

fn await_lines(address: SocketAddr, name: &str, lines: &[&str]) {
    let start = Instant::now();
    loop {
        let text = await_words(address, &["--verbose"], &[name]);
        if lines.iter().all(|line| paragraph(&text, name).contains(line)) {
            return;
        }
        assert!(start.elapsed() < Duration::from_secs(90), "{}", paragraph(&text, name));
    }
}

fn a_late_rank_is_named_with_the_line_that_waits_for_it(backend: Backend) {
    let name = format!("late on {backend}");
    let lines = [
        "of 3 ranks: MISMATCH",
        "ranks 0-1: 2 AllReduce called",
        "rank 2: 1 AllReduce called",
        "waiting for rank 2 ",
        "rank 1: waiting for rank 0 at allreduce_ring.coll:",
        "in call 2",
    ];
    while_rank_2_is_late(backend, &name, ring, |address| await_lines(address, &name, &lines));
}

fn a_missing_send_is_named(backend: Backend) {
    let call = |communicator: &mut Communicator| {
        let data = communicator.allocate(DataType::F32, 64)?;
        match communicator.rank() {
            Rank(1) => communicator.receive(data.view(), Rank(2)),
            Rank(2) => communicator.send(data.view(), Rank(1)),
            _ => Ok(()),
        }
    };
    let (name, line) = (format!("sends on {backend}"), "rank 1: waiting for rank 2 in a receive");
    while_rank_2_is_late(backend, &name, call, |address| await_lines(address, &name, &[line]));
}

#[test]
fn clients_that_send_nonsense_or_nothing_harm_no_job() {
    while_rank_2_is_late(Backend::Cpu, "pestered", ring, |address| {
        let connect = || TcpStream::connect(address).unwrap();
        let _mute = (0..100).map(|_| connect()).collect_vec();
        let long = vec![b'x'; 1 << 20];
        for bytes in [&b"\xff\0\n"[..], &long, b"STATUS", b"STATUS\n", b"TIMEOUT nan\nMONITOR\n"] {
            connect().write_all(bytes).ok();
        }
        let (mut client, mut text) = (connect(), String::new());
        let lines = "client protocol 9\r\nCONTROL PROFILER_MASK 1\nTIMEOUT -1\nTIMEOUT 0\n";
        client.write_all(format!("{lines}Verbose Status\n").as_bytes()).unwrap();
        client.shutdown(std::net::Shutdown::Write).unwrap();
        client.read_to_string(&mut text).unwrap();
        let replies = text.lines().take(4).map(|it| it.split(':').next().unwrap()).collect_vec();
        assert_eq!(replies, ["SERVER PROTOCOL 2", "ERROR", "ERROR", "OK"]);
        assert!(paragraph(&text, "pestered").contains("of 3 ranks"), "{text}");
    });
}

#[test]
fn another_server_and_a_bad_address_are_named() {
    let listener = TcpListener::bind("127.0.0.3:0").unwrap();
    let address = listener.local_addr().unwrap();
    let server = std::thread::spawn(move || {
        let mut client = BufReader::new(listener.accept().unwrap().0);
        client.read_line(&mut String::new()).unwrap();
        client.get_ref().write_all(b"HTTP/1.1 400 Bad Request\r\n").unwrap();
    });
    assert!(String::from_utf8_lossy(&status(address, &[]).stderr).contains("is not Hocket"));
    server.join().unwrap();

    let mut command = Command::new(HOCKET);
    let output = command.args(["run", "barrier"]).env("HOCKET_STATUS", "28029").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("HOCKET_STATUS is `off` or an"));
}

/// Eight processes that make calls until they are dropped.
struct Job {
    ranks: Vec<Child>,
    address: SocketAddr,
}

impl Job {
    fn start() -> Self {
        let (address, root) = (free_address(), free_address());
        let start = |rank: u32| {
            let mut command = Command::new(HOCKET);
            command.args("run allreduce_ring --backend cpu --size 1KiB --timeout 0".split(' '));
            command.args(["--calls", "1000000"]).stdout(Stdio::null()).stderr(Stdio::null());
            command.env("HOCKET_STATUS", address.to_string()).env("HOCKET_ROOT", root.to_string());
            command.env("HOCKET_RANKS", "8").env("HOCKET_RANK", rank.to_string());
            command.envs((rank == 6).then_some(("NCCL_IB_TC", "106\x1b")));
            command.env("HOCKET_SECRET", "hush").spawn().unwrap()
        };
        let job = Self { ranks: (0..8).map(start).collect(), address };
        await_words(address, &[], &["8 processes on 1 host", "AllReduce called"]);
        job
    }

    fn signal(&self, rank: usize, signal: Signal) -> String {
        kill_process(Pid::from_child(&self.ranks[rank]), signal).unwrap();
        format!("rank {rank}: process {} on ", self.ranks[rank].id())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for rank in &mut self.ranks {
            rank.kill().and_then(|()| rank.wait()).ok();
        }
    }
}

#[test]
fn stopped_processes_and_differing_settings_are_named() {
    let job = Job::start();
    // The tree of the ranks has no path around these two.
    let stopped = [job.signal(1, Signal::STOP), job.signal(3, Signal::STOP)];
    let words = [&stopped[0], &stopped[1], "does not answer", "6 processes", "waiting for rank 1"];
    let text = await_words(job.address, &[], &words);
    let odd = format!("\"106\\u{{1b}}\": process {} on", job.ranks[6].id());
    assert!(text.contains("differ in NCCL_IB_TC") && text.contains(&odd), "{text}");
    assert!(text.matches("differ in").count() == 1 && text.contains("INCOMPLETE"), "{text}");

    let output = status(job.address, &["--json", "--timeout", "5"]);
    assert_eq!(output.status.code(), Some(3));
    assert!(!String::from_utf8_lossy(&output.stdout).contains("hush"));
    let all: Value = serde_json::from_slice(&output.stdout).unwrap();
    let missing = all["communicators"][0]["missing_ranks"].as_array().unwrap();
    assert_eq!(missing.iter().map(|it| &it["rank"]).collect_vec(), [1, 3]);
    assert!(missing.iter().all(|it| it["status"]["unresponsive"] == true));

    for rank in [1, 3] {
        job.signal(rank, Signal::CONT);
    }
    await_words(job.address, &[], &["8 processes"]);
    assert!(status(job.address, &["--timeout", "30"]).status.success());
}

#[test]
fn nccls_client_names_a_stopped_process() {
    let (client, job) = (required_variable("HOCKET_NCCLRAS"), Job::start());
    let (stopped, port) = (job.signal(5, Signal::STOP), job.address.port().to_string());
    for (flags, words) in [(&["-v"][..], &*stopped), (&["-f", "json"], "\"unresponsive\":true")] {
        let mut command = Command::new(&client);
        let output = command.args(["-h", "127.0.0.3", "-p", &port]).args(flags).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains(words), "{output:?}");
    }
}
