//! Facts and services of the host on which this process runs: its identity, its network interfaces,
//! its limit on open files, and random bytes.

use std::fs;
use std::net::IpAddr;
use std::sync::OnceLock;

use hocket_plan::NameFilter;
use hocket_virtual_protocol::host_name;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, cannot};

/// The name prefixes of interfaces that lead only to this host's containers and virtual machines.
const BRIDGES: [&str; 9] =
    ["docker", "br-", "veth", "virbr", "cni", "podman", "lxcbr", "lxdbr", "flannel"];

/// The host and the process in which a rank runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Member {
    /// Identifies the host. It is equal for ranks that share a running kernel and a network
    /// namespace, unless they are on different hosts of a virtual machine.
    pub host: u64,
    /// Identifies the process. It is equal for ranks that are threads of one process.
    pub process: u64,
    /// The id that the process has on its host, for people to read.
    pub pid: u32,
}

impl Member {
    pub(crate) fn here() -> Self {
        static SEED: OnceLock<u64> = OnceLock::new();
        let seed = *SEED.get_or_init(|| u64::from_le_bytes(random()));
        // A forked child inherits the seed, so mix in the process id.
        let process = seed ^ u64::from(std::process::id());
        let boot = fs::read("/proc/sys/kernel/random/boot_id");
        let host = match (boot, fs::read_link("/proc/self/ns/net")) {
            (Ok(boot), Ok(network)) => {
                let (network, virtual_host) = (network.as_os_str().as_encoded_bytes(), host_name());
                u64::from_le_bytes(digest(&[&boot, network, virtual_host.as_bytes()]))
            }
            // If the host cannot be identified, assume that no other process shares it.
            _ => process,
        };
        Self { host, process, pid: std::process::id() }
    }
}

/// Raises the soft limit on open files to the hard limit, as NCCL does. The rendezvous needs a
/// socket for each rank, and a rank needs several sockets for each peer.
pub fn raise_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel always has random bytes");
    bytes
}

/// Hashes `parts` together with their lengths, so that `["ab", "c"]` and `["a", "bc"]` differ.
pub fn digest<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    let mut bytes = [0; N];
    hasher.finalize_xof().fill(&mut bytes);
    bytes
}

/// Chooses the address to listen on, among the interfaces that are up and match the [`NameFilter`]
/// in `filter`. Without a filter, loopback and container bridges are excluded.
pub fn interface_address(filter: Option<&str>, is_ipv6: Option<bool>) -> Result<IpAddr> {
    let mut interfaces = if_addrs::get_if_addrs().map_err(cannot("list the network interfaces"))?;
    // A link-local IPv6 address means nothing without a scope, which differs between hosts.
    interfaces.retain(|it| it.is_oper_up() && !(it.ip().is_ipv6() && it.is_link_local()));
    interfaces.retain(|it| is_ipv6.is_none_or(|wanted| it.ip().is_ipv6() == wanted));
    let is_host_only = |it: &if_addrs::Interface| {
        it.is_loopback() || BRIDGES.iter().any(|bridge| it.name.starts_with(bridge))
    };
    interfaces.sort_by_key(|it| (is_host_only(it), it.is_link_local(), it.ip().is_ipv6()));
    let chosen = interfaces.iter().find(|it| match filter {
        Some(filter) => NameFilter(filter).allows(&it.name, None),
        None => !is_host_only(it),
    });
    chosen.map(if_addrs::Interface::ip).ok_or_else(|| {
        let mut names: Vec<_> = interfaces.iter().map(|it| it.name.as_str()).collect();
        names.sort_unstable();
        names.dedup();
        let names = names.join(", ");
        let wanted = filter.map_or("leads to other hosts".into(), |it| format!("matches `{it}`"));
        let version = is_ipv6.map_or("", |is_ipv6| if is_ipv6 { "IPv6 " } else { "IPv4 " });
        Error::Usage(format!(
            "no {version}network interface that is up {wanted}; name one of: {names}"
        ))
    })
}
