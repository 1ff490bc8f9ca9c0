//! Describes the *cards* of a host, which are its GPUs and its network ports, and says how far
//! apart two of them are.

use std::num::NonZeroU16;

use hocket_plan::Capability;
use serde::{Deserialize, Serialize};

use crate::{Bandwidth, LinkKind};

/// A GPU or a network port, and its position in the PCIe tree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Card {
    /// The NUMA node that the card is attached to.
    pub cpu: i64,
    /// The PCIe switches between the CPU and the card, starting at the CPU.
    pub switches: Vec<Pci>,
    /// The card's own PCI address and link.
    pub pci: Pci,
    /// Whether the card is a GPU or a network port.
    pub role: Role,
}

/// A device or a switch in a PCIe tree.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pci {
    /// The PCI address, which must be unique in the node.
    pub bus: String,
    /// The rate of the link towards the CPU, if that is known.
    pub bandwidth: Option<Bandwidth>,
}

/// The kind of a [`Card`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Role {
    /// A GPU.
    Gpu(Gpu),
    /// A network port, with its speed if that is known.
    Nic(Option<Bandwidth>),
}

/// A GPU's NVLink or xGMI connections.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gpu {
    /// NVLink or xGMI.
    pub kind: LinkKind,
    /// The rate of one link.
    pub bandwidth: Bandwidth,
    /// The compute capability, if the GPU is NVIDIA's and its model is known.
    pub capability: Option<Capability>,
    /// The far ends of the GPU's links, each with the number of links that go there.
    pub peers: Vec<(Peer, u16)>,
    /// The number of the switch that [`Peer::Switch`] refers to. Most nodes have only switch 0.
    pub switch: usize,
    /// The rate of one NVLink-C2C link to the GPU's CPU, and the number of such links.
    pub c2c: Option<(Bandwidth, NonZeroU16)>,
}

/// The far end of a GPU's link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Peer {
    /// The GPU with this address.
    Gpu(String),
    /// A set of NVSwitches, which act as one.
    Switch,
    /// The CPU that the GPU is attached to.
    Cpu,
}

impl Gpu {
    /// An NVIDIA GPU of this compute capability, with no links yet.
    pub fn nvidia(capability: Capability) -> Self {
        let bandwidth = Bandwidth::gigabytes(match capability.number() {
            60..70 => 20,
            86 => 14,
            100.. => 50,
            _ => 25,
        });
        let capability = (capability.number() > 0).then_some(capability);
        Self { capability, ..Self::unlinked(LinkKind::Nvlink, bandwidth) }
    }

    pub(crate) fn is_linked_to(&self, peer: &Peer) -> bool {
        self.peers.iter().any(|(own, count)| own == peer && *count > 0)
    }

    pub(crate) fn amd(bandwidth: Bandwidth) -> Self {
        Self::unlinked(LinkKind::Xgmi, bandwidth)
    }

    fn unlinked(kind: LinkKind, bandwidth: Bandwidth) -> Self {
        Self { kind, bandwidth, capability: None, peers: Vec::new(), switch: 0, c2c: None }
    }
}

/// How far apart two cards of a host are, from the nearest to the farthest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Distance {
    /// NVLink joins them, directly or through a switch. NCCL calls this `NVL`.
    Nvlink,
    /// They are on one PCIe switch (`PIX`).
    Switch,
    /// The path between them has several PCIe switches, but no CPU (`PXB`).
    Switches,
    /// The path between them passes through one CPU (`PHB`).
    Cpu,
    /// They are attached to different CPUs (`SYS`).
    #[default]
    System,
}

impl Card {
    /// The GPU's links, or `None` if the card is a network port.
    pub fn gpu(&self) -> Option<&Gpu> {
        match &self.role {
            Role::Gpu(gpu) => Some(gpu),
            Role::Nic(_) => None,
        }
    }

    /// The distance to another card of the same host or of the same NVLink domain.
    pub fn distance_to(&self, other: &Self) -> Distance {
        let has = |card: &Self, peer| card.gpu().is_some_and(|gpu| gpu.is_linked_to(&peer));
        let share = |switch: fn(&[Pci]) -> Option<&Pci>| {
            switch(&self.switches).zip(switch(&other.switches)).is_some_and(|(a, b)| a.bus == b.bus)
        };
        match () {
            _ if has(self, Peer::Switch) && has(other, Peer::Switch) => Distance::Nvlink,
            _ if has(self, Peer::Gpu(other.pci.bus.clone())) => Distance::Nvlink,
            _ if share(<[Pci]>::last) => Distance::Switch,
            _ if share(<[Pci]>::first) => Distance::Switches,
            _ if self.cpu == other.cpu => Distance::Cpu,
            _ => Distance::System,
        }
    }
}
