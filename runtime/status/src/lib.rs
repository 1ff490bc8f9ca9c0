//! Tells an operator where each rank of a running job is.
//!
//! Each rank [registers](Registration) with its process, and each process has a small *server*,
//! which speaks the protocol of NCCL's RAS. When a client asks, that server makes a *survey*: it
//! asks the other processes through the bootstrap, and merges their reports into a [`JobStatus`].
//!
//! Nothing here waits for a rank's program or for its GPU, because those may be what is stuck.

mod client;
mod commands;
mod facts;
mod job;
mod process;
mod registration;
mod server;
mod survey;
mod text;

use std::net::{Ipv4Addr, SocketAddr};

pub use client::ask;
pub use job::JobStatus;
pub use process::{Activity, Observed, Wait};
pub use registration::Registration;

/// Where a job listens by default. This is not NCCL's port, because a program may use both
/// libraries.
pub const USUAL_ADDRESS: SocketAddr = on_loopback(28029);
/// Where NCCL listens by default, and Hocket does when it replaces NCCL.
pub const NCCL_ADDRESS: SocketAddr = on_loopback(28028);

const fn on_loopback(port: u16) -> SocketAddr {
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), port)
}

/// Reads `host:port`. If a host has addresses of both versions of IP, this takes that of version 4.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let all = std::net::ToSocketAddrs::to_socket_addrs(text.trim());
    let first = all.ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    first.ok_or_else(|| format!("`{text}` is not a host and a port, such as localhost:28029"))
}
