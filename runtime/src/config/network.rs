//! The list of transports, and the settings of the network transports.

use std::net::IpAddr;

use hocket_network::{Network, Settings, VerbsConfig};
use hocket_topology::Distance;
use hocket_virtual_protocol::Connection;
use strum::{Display, EnumString, VariantArray, VariantNames};

/// How data travels from one rank to another. The variants are in order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantArray, VariantNames)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Transport {
    /// GPUs address each other's memory, over NVLink or PCIe.
    Nvlink,
    /// Ranks share host memory.
    Shm,
    /// The NICs of a virtual machine, for ranks that run on one.
    Virtual,
    /// A net plugin for NCCL.
    Plugin,
    /// An RMA plugin for NCCL.
    Rma,
    /// InfiniBand or RoCE.
    Verbs,
    /// A libfabric provider, such as AWS's EFA.
    Libfabric,
    /// TCP.
    Tcp,
    /// TCP with artificially delayed and reordered writes, for use in tests.
    Shuffled,
}

impl Transport {
    pub(crate) fn network(self) -> Option<Network> {
        match self {
            Self::Nvlink | Self::Shm => None,
            Self::Virtual => Some(hocket_network::VIRTUAL),
            Self::Plugin => Some(hocket_network::PLUGIN),
            Self::Rma => Some(hocket_network::RMA),
            Self::Verbs => Some(hocket_network::VERBS),
            Self::Libfabric => Some(hocket_network::LIBFABRIC),
            Self::Tcp => Some(hocket_network::TCP),
            Self::Shuffled => Some(hocket_network::SHUFFLED),
        }
    }

    /// Returns the transports that are tried when none is forced, in order of preference.
    pub fn usual() -> impl Iterator<Item = Self> {
        <Self as VariantArray>::VARIANTS
            .iter()
            .copied()
            .filter(|it| it.network().is_none_or(|it| it.is_usual))
            .filter(|&it| it != Self::Virtual || Connection::has_machine())
    }

    /// Returns advice for the user on what to do when this transport fails.
    pub fn remedy(self) -> &'static str {
        match self.network() {
            Some(network) => network.remedy,
            None if self == Self::Shm => "check the limits on memory and on open files",
            None => {
                "see `nvidia-smi topo -p2p r`; turn off PCIe access control, or use --transport shm"
            }
        }
    }
}

/// The settings of the network transports.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct NetworkConfig {
    /// The networks that must not be tried. This list is ignored if a network is forced.
    pub avoided: Vec<Transport>,
    /// The names of the settings that put networks into `avoided`, such as `NCCL_IB_DISABLE`. Error
    /// messages quote these names.
    pub avoided_by: Vec<String>,
    /// The network interface for TCP and for set-up, in the syntax of `NCCL_SOCKET_IFNAME`.
    pub interface: Option<String>,
    /// Requires the interface's address to be IPv6 (`true`) or IPv4 (`false`). By default, either
    /// is accepted and IPv4 is preferred.
    pub is_ipv6: Option<bool>,
    /// Whether a GPU's data is staged in host memory, even if the NIC could access GPU memory
    /// directly. If one rank sets this, it applies to all ranks.
    pub is_staged: bool,
    /// The greatest distance at which a NIC may access a GPU's memory. If any rank's NIC is farther
    /// away, all ranks stage their data. By default, there is no limit.
    pub direct_distance: Distance,
    /// Whether kernels post to mlx5 NICs by themselves (GDAKI), if every rank asks for that and a
    /// trial passes. No real NIC has run this.
    pub gdaki: bool,
    /// The NICs for verbs and libfabric, in the syntax of `NCCL_IB_HCA`. By default, all NICs that
    /// are up may be used.
    pub nics: Option<String>,
    /// The number of contexts, from 1 to 16. Each context has a proxy thread and its own
    /// connections. By default, a rank uses up to 4 NICs, and has one context for each queue pair
    /// of each NIC. A GPU that uses TCP has 2.
    pub contexts: Option<u32>,
    /// The index of the RoCE GID. By default, the best GID of each port is used.
    pub gid_index: Option<u8>,
    /// The verbs traffic class.
    pub traffic_class: u8,
    /// The verbs service level.
    pub service_level: u8,
    /// The other settings of InfiniBand and RoCE.
    pub verbs: VerbsConfig,
    /// The libfabric provider. By default, any provider that has an RDMA NIC is used.
    pub provider: Option<String>,
    /// The net plugins to try, each as in `NCCL_NET_PLUGIN`. An empty name stands for
    /// `libnccl-net.so`. By default, there is none.
    pub plugins: Vec<String>,
    /// The RMA plugins to try, each as in `NCCL_RMA_PLUGIN`. An empty name stands for
    /// `libnccl-rma.so`. By default, there is none.
    pub rma_plugins: Vec<String>,
    /// The name that a plugin's network must have, as in `NCCL_NET`. By default, any is accepted.
    pub plugin_network: Option<String>,
}

impl NetworkConfig {
    pub(crate) fn settings(&self, address: IpAddr) -> Settings {
        Settings {
            address,
            devices: self.nics.clone().unwrap_or_default(),
            gid_index: self.gid_index,
            traffic_class: self.traffic_class,
            service_level: self.service_level,
            verbs: self.verbs.clone(),
            provider: self.provider.clone(),
            plugins: self.plugins.clone(),
            rma_plugins: self.rma_plugins.clone(),
            plugin_network: self.plugin_network.clone(),
            has_gpu_queues: false,
        }
    }
}
