//! A program's connection to its machine.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::code::{Code, Refusal};
use crate::request::{Call, Reply};

/// The environment variable that holds the path of the machine's socket.
pub const MACHINE_VARIABLE: &str = "HOCKET_VIRTUAL_MACHINE";
/// The environment variable that holds the number of the host that a process is on, or `all`.
pub const HOST_VARIABLE: &str = "HOCKET_VIRTUAL_HOST";

/// The host of a virtual machine that this process is on.
pub fn host_name() -> String {
    std::env::var(HOST_VARIABLE).unwrap_or("0".into())
}

/// The folder that stands in for `/sys` on this process's host, if the process is on a machine. The
/// folders of all hosts are in `sys`, beside the machine's socket.
pub fn sysfs() -> Option<PathBuf> {
    Some(PathBuf::from(std::env::var_os(MACHINE_VARIABLE)?).with_file_name("sys").join(host_name()))
}

/// Writes one message, with its length in front.
pub fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut bytes = postcard::to_extend(message, vec![0; 8]).map_err(io::Error::other)?;
    let length = bytes.len() as u64 - 8;
    bytes[..8].copy_from_slice(&length.to_le_bytes());
    stream.write_all(&bytes)
}

/// Reads a message that [`send`] has written.
pub fn receive<T: DeserializeOwned>(mut stream: &UnixStream) -> io::Result<T> {
    let mut length = [0; 8];
    stream.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    let mut bytes = Vec::with_capacity(length.min(1 << 20) as usize);
    stream.take(length).read_to_end(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}

/// A socket that carries one call at a time.
pub struct Connection(UnixStream);

impl Connection {
    /// Whether this process has been started on a virtual machine.
    pub fn has_machine() -> bool {
        std::env::var_os(MACHINE_VARIABLE).is_some()
    }

    /// Connects to the machine that the environment names.
    pub fn open() -> Result<Self, Refusal> {
        let path = std::env::var_os(MACHINE_VARIABLE);
        let path = path.ok_or_else(|| Code::NoDevice.because("no virtual machine is running"))?;
        UnixStream::connect(path).map(Self).map_err(unreachable)
    }

    /// Makes a call, and waits for its reply.
    pub fn call(&self, call: &Call) -> Reply {
        send(&self.0, call).and_then(|()| receive(&self.0)).map_err(unreachable)?
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn unreachable(error: io::Error) -> Refusal {
    Code::OperatingSystem.because(format!("cannot reach the virtual machine: {error}"))
}
