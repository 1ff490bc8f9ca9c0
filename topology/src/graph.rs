//! The graph of a topology: its devices, and the directed links between them.

use std::time::Duration;

use hocket_plan::Rank;
use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

use crate::Bandwidth;

/// The most GPUs, NICs, switches and CPUs in a topology.
pub const MAX_DEVICES: usize = 1 << 21;

/// The most links in a topology, counting each direction.
pub const MAX_LINKS: usize = 1 << 22;

/// A device's index in [`Topology::devices`](crate::Topology::devices). The GPUs come first, in
/// rank order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId(pub u32);

/// A link's index in [`Topology::links`](crate::Topology::links).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub u32);

impl DeviceId {
    /// The device's position in its list.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl LinkId {
    /// The link's position in its list.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl From<Rank> for DeviceId {
    fn from(rank: Rank) -> Self {
        Self(rank.0)
    }
}

/// A GPU, NIC, switch or CPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// The device's unique name, such as `node3/gpu0`.
    pub name: String,
    /// The kind of device.
    pub kind: DeviceKind,
    /// The number of the device's node. A switch that is outside the nodes, or that several nodes
    /// share, has none.
    pub node: Option<u32>,
}

/// The kind of a device, which determines what traffic the device forwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum DeviceKind {
    /// A GPU, which is one rank. It forwards data only if a schedule tells it to.
    Gpu,
    /// A network port of this speed. It passes traffic between its node and the network.
    Nic(Bandwidth),
    /// An NVLink, PCIe or network switch.
    Switch {
        /// Whether the switch can multicast and reduce (NVLS).
        multicast: bool,
    },
    /// A socket or NUMA node, as the root of a PCIe tree.
    Cpu,
}

impl DeviceKind {
    /// Whether the device is a NIC.
    pub fn is_nic(self) -> bool {
        matches!(self, Self::Nic(_))
    }

    pub(crate) fn relays(self) -> bool {
        matches!(self, Self::Switch { .. } | Self::Cpu)
    }
}

/// One direction of a connection between two devices, or of several parallel connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    /// The sender.
    pub from: DeviceId,
    /// The receiver.
    pub to: DeviceId,
    /// The link's technology.
    pub kind: LinkKind,
    /// The number of parallel physical links.
    pub count: u16,
    /// The total nominal rate of the physical links.
    pub bandwidth: Bandwidth,
    /// The time that the first byte takes to cross the link.
    pub latency: Duration,
}

/// A link's technology. All but [`Network`](Self::Network) carry loads and stores.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display,
)]
#[serde(rename_all = "lowercase")]
#[derive(strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum LinkKind {
    /// NVIDIA's link between GPUs.
    Nvlink,
    /// AMD's link between GPUs.
    Xgmi,
    /// PCI Express.
    Pcie,
    /// A coherent link between processors: two CPUs, or a CPU and a GPU over NVLink-C2C.
    Smp,
    /// InfiniBand, Ethernet or EFA.
    Network,
}

impl LinkKind {
    /// Whether the link is NVLink or xGMI.
    pub fn is_gpu_fabric(self) -> bool {
        matches!(self, Self::Nvlink | Self::Xgmi)
    }

    pub(crate) fn carries_memory(self) -> bool {
        self != Self::Network
    }

    pub(crate) fn default_latency(self) -> Duration {
        Duration::from_nanos(if self.carries_memory() { 500 } else { 1000 })
    }
}

/// Devices and links, indexed for searching.
#[derive(Clone, Debug)]
pub(crate) struct Graph {
    pub devices: Vec<Device>,
    pub links: Vec<Link>,
    pub leaving: Vec<Vec<LinkId>>,
    pub entering: Vec<Vec<LinkId>>,
    /// For each device, its links into switches and CPUs. The search for a route follows only these
    /// links, so it does not visit the thousands of NICs and GPUs that a switch may lead to.
    pub onward: Vec<Vec<LinkId>>,
}

impl Graph {
    pub fn new(devices: Vec<Device>, links: Vec<Link>) -> Self {
        let empty = vec![Vec::new(); devices.len()];
        let (mut leaving, mut entering, mut onward) = (empty.clone(), empty.clone(), empty);
        for (id, link) in (0..).map(LinkId).zip(&links) {
            leaving[link.from.index()].push(id);
            entering[link.to.index()].push(id);
            if devices[link.to.index()].kind.relays() {
                onward[link.from.index()].push(id);
            }
        }
        Self { devices, links, leaving, entering, onward }
    }

    pub fn kind(&self, device: DeviceId) -> DeviceKind {
        self.devices[device.index()].kind
    }

    pub fn links_from(&self, device: DeviceId) -> impl Iterator<Item = &Link> + Clone {
        self.leaving[device.index()].iter().map(|link| &self.links[link.index()])
    }

    /// The number of vertices that [`Graph::ends`] uses.
    pub fn vertices(&self) -> usize {
        2 * self.devices.len()
    }

    /// Returns a link's ends as vertices of a graph in which data can take every path.
    ///
    /// A device's vertex is normally its index. A NIC has a second vertex for traffic from the
    /// network, so that no path enters a NIC and leaves it again on the same side.
    pub fn ends(&self, link: &Link) -> (usize, usize) {
        let vertex = |device: DeviceId, is_inbound: bool| {
            let is_second = is_inbound && self.kind(device).is_nic();
            device.index() + if is_second { self.devices.len() } else { 0 }
        };
        let is_local = link.kind.carries_memory();
        (vertex(link.from, is_local), vertex(link.to, !is_local))
    }
}
