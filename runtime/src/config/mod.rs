//! A communicator's settings.

mod network;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hocket_bootstrap::Options;
use hocket_plan::abi::ChannelBudget;
use hocket_topology::{Distance, Topology};
use strum::{Display, EnumString, VariantNames};

use crate::error::{Result, usage};
use crate::programs::Kernels;
pub use network::{NetworkConfig, Transport};

/// What the ranks run on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// Use GPUs if there are any, and otherwise the CPU.
    #[default]
    Auto,
    /// Run each call on the CPU thread that makes the call.
    Cpu,
    /// Use the visible NVIDIA GPUs.
    Cuda,
}

impl Backend {
    /// Replaces `Auto` with `Cuda` if this machine has a GPU, and otherwise with `Cpu`.
    pub fn resolved(self) -> Self {
        match self {
            Self::Auto if crate::device::gpu_count().is_ok() => Self::Cuda,
            Self::Auto => Self::Cpu,
            chosen => chosen,
        }
    }
}

/// The settings that apply to all calls of a communicator.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// What the ranks run on.
    pub backend: Backend,
    /// The index of this rank's GPU among the visible GPUs. By default, the ranks of a host are
    /// assigned to its GPUs in round-robin order.
    pub gpu: Option<u32>,
    /// How long a single wait may last before the call fails. The default is five minutes.
    pub timeout: Option<Duration>,
    /// Pretends that the ranks are divided evenly among this many nodes, in rank order. By default,
    /// each host is one node.
    pub nodes: Option<u32>,
    /// The topology of the machine, which must have one GPU for each rank, in rank order. Schedules
    /// use only the topology's links, and ranks that share a host pretend to be on the topology's
    /// nodes. All ranks must have the same topology.
    ///
    /// If neither this field nor `nodes` is set, the environment variable `HOCKET_TOPOLOGY` may
    /// [name](crate::load_topology) a topology.
    pub topology: Option<Arc<Topology>>,
    /// Forces a transport. A forced network carries all traffic between nodes, or all traffic
    /// between ranks if there is only one node. By default, each pair of ranks uses the best
    /// transport that works.
    pub transport: Option<Transport>,
    /// Whether GPUs may address each other's memory. The default is true.
    ///
    /// If one rank turns off this setting, `peer_memory_between_hosts` or `shared_memory`, that
    /// setting is off for all ranks. All three are ignored if a transport is forced.
    pub peer_memory: bool,
    /// The greatest distance at which two GPUs may address each other's memory. By default, there
    /// is no limit. The smallest limit of any rank applies to all.
    pub peer_distance: Distance,
    /// A file in NCCL's XML that says where the host's GPUs and NICs are in its PCIe tree, for
    /// hosts on which Linux does not know that.
    pub pcie_tree: Option<PathBuf>,
    /// Whether GPUs on different hosts may address each other's memory, over multi-node NVLink. The
    /// default is true.
    pub peer_memory_between_hosts: bool,
    /// Whether ranks may share host memory. The default is true. Ranks that can share neither GPU
    /// memory nor host memory use the network.
    pub shared_memory: bool,
    /// Whether windows are bound to an NVLS multicast object, if the NVLink switch supports that.
    /// The default is true.
    pub nvls: bool,
    /// Turns on the invariant mode, in which a reduction gives the same bits for an element
    /// regardless of the size of the message and of the element's position. Setting
    /// `HOCKET_INVARIANT=1` also turns the mode on. All ranks must agree on the mode.
    pub invariant: bool,
    /// Turns on a lenient form of the invariant mode. A pre-multiplied sum of floats with fewer
    /// than 32 bits cannot be invariant. With only this setting, such a call runs with a warning,
    /// whereas `invariant` refuses the call.
    pub prefers_invariant: bool,
    /// Overrides the default amount of memory for sends and receives. All ranks must have the same
    /// value.
    pub channels: Option<ChannelBudget>,
    /// The number of one-sided signals between two ranks, from 1 to 256. The default is 1. All
    /// ranks must have the same value.
    pub signals: u32,
    /// The number of blocks that may call a device function together, if that is more than a call
    /// may use. It is at most 256, and the largest number of any rank applies to all.
    #[doc(hidden)]
    pub function_blocks: u32,
    /// When the specialised kernels for calls are compiled.
    pub kernels: Kernels,
    /// Where the process listens for requests for the job's status, if it does. The default is
    /// `localhost:28029`. The environment variable `HOCKET_STATUS` overrides this.
    pub status: Option<SocketAddr>,
    /// The settings of the network transports.
    pub network: NetworkConfig,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            backend: Backend::Auto,
            gpu: None,
            timeout: Some(Duration::from_secs(300)),
            nodes: None,
            topology: None,
            transport: None,
            peer_memory: true,
            peer_distance: Distance::default(),
            pcie_tree: None,
            peer_memory_between_hosts: true,
            shared_memory: true,
            nvls: true,
            invariant: false,
            prefers_invariant: false,
            channels: None,
            signals: 1,
            function_blocks: 0,
            kernels: Kernels::default(),
            status: Some(hocket_status::USUAL_ADDRESS),
            network: NetworkConfig::default(),
        }
    }
}

impl Config {
    pub(crate) fn is_invariant(&self) -> Result<bool> {
        Ok(self.requires_invariant()? || self.prefers_invariant)
    }

    pub(crate) fn requires_invariant(&self) -> Result<bool> {
        match std::env::var_os("HOCKET_INVARIANT") {
            Some(value) if value == "1" => Ok(true),
            Some(value) if value != "0" && !value.is_empty() => {
                usage(format!("HOCKET_INVARIANT is 0 or 1, not `{}`", value.display()))
            }
            _ => Ok(self.invariant),
        }
    }

    pub(crate) fn signals(&self) -> Result<u32> {
        match self.signals {
            count @ 1..=256 => Ok(count),
            count => usage(format!("two ranks have 1 to 256 one-sided signals, not {count}")),
        }
    }

    pub(crate) fn status_address(&self) -> Result<Option<SocketAddr>> {
        match std::env::var_os("HOCKET_STATUS").unwrap_or_default().to_string_lossy().trim() {
            "" => Ok(self.status),
            "off" => Ok(None),
            text => hocket_status::parse_address(text)
                .map(Some)
                .or_else(|why| usage(format!("HOCKET_STATUS is `off` or an address, but {why}"))),
        }
    }

    /// Returns the settings that apply to a [`crate::Group`].
    pub fn options(&self) -> Options {
        let NetworkConfig { interface, is_ipv6, .. } = &self.network;
        Options { timeout: self.timeout, interface: interface.clone(), is_ipv6: *is_ipv6 }
    }
}
