//! Asks a job for its status.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use crate::commands::PROTOCOL;
use crate::job::JobStatus;

/// How long the first attempt waits to be greeted. Each further attempt waits a fifth longer.
const FIRST_WAIT: Duration = Duration::from_millis(200);
/// How long all attempts together may take, and how long a survey may take beyond its timeouts.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: u64 = 1 << 30;

/// Asks the job that listens at `address`, which waits up to `timeout` for its silent processes.
pub fn ask(address: SocketAddr, timeout: Duration) -> io::Result<JobStatus> {
    let mut stream = connect(address)?;
    stream.get_ref().set_read_timeout(Some(timeout.saturating_mul(2).saturating_add(PATIENCE)))?;
    let seconds = timeout.as_secs_f64();
    for command in [format!("TIMEOUT {seconds}"), "SET FORMAT json".into()] {
        exchange(&mut stream, &command, "OK")?;
    }
    stream.get_ref().write_all(b"STATUS\n")?;
    serde_json::from_reader(stream.take(MAX_ANSWER_BYTES)).map_err(|error| match error.is_data() {
        true => foreign(),
        false => error.into(),
    })
}

fn foreign() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "what listens there is not Hocket")
}

/// A stopped process is still given its share of the connections, so this tries again and again.
fn connect(address: SocketAddr) -> io::Result<BufReader<TcpStream>> {
    let (start, mut wait) = (Instant::now(), FIRST_WAIT);
    while start.elapsed() < PATIENCE {
        let greeted = TcpStream::connect_timeout(&address, wait).and_then(|stream| {
            stream.set_read_timeout(Some(wait))?;
            let mut stream = BufReader::new(stream);
            let greeting = format!("CLIENT PROTOCOL {PROTOCOL}");
            exchange(&mut stream, &greeting, "SERVER PROTOCOL").map(|()| stream)
        });
        match greeted.as_ref().map_err(io::Error::kind) {
            Err(ErrorKind::WouldBlock | ErrorKind::TimedOut) => wait += wait / 5,
            _ => return greeted,
        }
    }
    Err(io::Error::new(ErrorKind::TimedOut, "no process that listens there answers"))
}

fn exchange(stream: &mut BufReader<TcpStream>, command: &str, expected: &str) -> io::Result<()> {
    stream.get_ref().write_all(format!("{command}\n").as_bytes())?;
    let mut reply = Vec::new();
    stream.take(1024).read_until(b'\n', &mut reply)?;
    if reply.starts_with(expected.as_bytes()) { Ok(()) } else { Err(foreign()) }
}
