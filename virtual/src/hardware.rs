//! The GPUs of a machine, what connects them, and what is wrong with them.

use std::str::FromStr;

use hocket_plan::{Capability, Rank};
use hocket_topology::{DeviceKind, LinkKind, Topology};
use hocket_virtual_protocol::{Description, GpuDescription, GpuId, NvlinkEnd};

use crate::pcie::{Nic, Pcie};

/// The version of CUDA that the driver claims, where 12,080 stands for 12.8.
const DRIVER_VERSION: u32 = 12_080;
const OLD_DRIVER_VERSION: u32 = 12_020;

/// Something that is wrong with a machine, as it is at some real sites.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// No GPU can address the memory of another.
    NoPeerAccess,
    /// A process cannot import memory from a GPU that `CUDA_VISIBLE_DEVICES` hides from it, as in a
    /// container that has been given only its own GPUs.
    HiddenGpus,
    /// Binding memory to a multicast object fails, as it does when the switch has no slot left.
    FailedMulticastBind,
    /// What the first GPU writes to the memory of the second is lost, as with PCIe access control.
    DroppedWrites(GpuId, GpuId),
    /// What the switch multicasts is lost.
    DroppedMulticast,
    /// NVLink delivers a 128-byte store in pieces.
    SplitLines,
    /// No transfer passes through the NIC with this number. The NICs of all hosts are counted in
    /// order.
    DeadNic(u32),
    /// A NIC reaches only the NICs that have the same position in their hosts.
    SeparateRails,
    /// The driver is for CUDA 12.2.
    OldDriver,
    /// The NICs use PCIe's relaxed ordering for all writes, even for signals.
    RelaxedOrdering,
    /// Once a GPU's queue has had so many entries, its doorbell no longer reaches the NIC.
    LostDoorbells(u32),
    /// In each of a GPU's queues, the entry with this position fails.
    FailedEntry(u32),
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pair = text.strip_prefix("dropped-writes:").and_then(|pair| pair.split_once('-'));
        let pair = pair.and_then(|(from, to)| from.parse().ok().zip(to.parse().ok()));
        let nic = text.strip_prefix("dead-nic:").and_then(|number| number.parse().ok());
        if let Some(Ok(position)) = text.strip_prefix("failed-entry:").map(str::parse) {
            return Ok(Self::FailedEntry(position));
        }
        if let Some(Ok(entries)) = text.strip_prefix("lost-doorbells:").map(str::parse) {
            return Ok(Self::LostDoorbells(entries));
        }
        match (text, pair, nic) {
            (_, Some((from, to)), _) => Ok(Self::DroppedWrites(GpuId(from), GpuId(to))),
            (.., Some(number)) => Ok(Self::DeadNic(number)),
            ("no-peer-access", ..) => Ok(Self::NoPeerAccess),
            ("hidden-gpus", ..) => Ok(Self::HiddenGpus),
            ("failed-multicast-bind", ..) => Ok(Self::FailedMulticastBind),
            ("dropped-multicast", ..) => Ok(Self::DroppedMulticast),
            ("split-lines", ..) => Ok(Self::SplitLines),
            ("separate-rails", ..) => Ok(Self::SeparateRails),
            ("old-driver", ..) => Ok(Self::OldDriver),
            ("relaxed-ordering", ..) => Ok(Self::RelaxedOrdering),
            _ => Err(format!("the faults are {}", Self::NAMES)),
        }
    }
}

impl Fault {
    /// The names of all faults, for messages.
    pub const NAMES: &str = "no-peer-access, hidden-gpus, dropped-writes:FROM-TO, split-lines, \
                             failed-multicast-bind, dropped-multicast, dead-nic:NUMBER, \
                             separate-rails, relaxed-ordering, lost-doorbells:AFTER, \
                             failed-entry:POSITION and old-driver";
}

/// The GPUs of a virtual machine.
#[derive(Clone)]
pub struct Hardware {
    description: Description,
    /// For each GPU, the set of GPUs whose memory it has a path to.
    domains: Vec<u32>,
    pcie: Pcie,
    faults: Vec<Fault>,
}

impl Hardware {
    /// The most GPUs that a machine can have.
    pub const MAX_GPUS: u32 = 256;

    /// Whether the doorbells of a queue that has had so many entries are lost.
    pub(crate) fn loses_doorbells(&self, entries: u32) -> bool {
        self.faults.iter().any(|it| matches!(*it, Fault::LostDoorbells(after) if after <= entries))
    }

    /// The machine that a topology describes. `capability` overrides the topology's own.
    pub fn new(
        topology: &Topology,
        capability: Option<Capability>,
        faults: &[Fault],
    ) -> Result<Self, String> {
        let (name, count) = (topology.name(), topology.ranks());
        if count > Self::MAX_GPUS {
            return Err(format!(
                "a virtual machine has at most {} GPUs, and {name} has {count}",
                Self::MAX_GPUS
            ));
        }
        if topology.links().iter().any(|link| link.kind == LinkKind::Xgmi) {
            return Err(format!("{name} has AMD's GPUs, and a virtual machine has NVIDIA's"));
        }
        let capability = capability.unwrap_or(topology.capability());
        if capability < Capability::VOLTA {
            return Err("a virtual GPU has a compute capability of at least 70".into());
        }
        for fault in faults {
            if let &Fault::DeadNic(number) = fault
                && Pcie::new(topology).nic(&Nic { number, rail: 0 }.name()).is_none()
            {
                return Err(format!("{name} has no NIC {number}"));
            }
            if let &Fault::DroppedWrites(from, to) = fault
                && (from == to || from.max(to).0 >= count)
            {
                return Err(format!("dropped-writes needs two different GPUs below {count}"));
            }
        }
        let ranks = || (0..count).map(Rank);
        let is_old = faults.contains(&Fault::OldDriver);
        let description = Description {
            driver_version: if is_old { OLD_DRIVER_VERSION } else { DRIVER_VERSION },
            gpus: ranks().map(|rank| describe_gpu(topology, rank, capability)).collect(),
        };
        let domains = ranks().map(|rank| topology.domains().set_of(rank)).collect();
        Ok(Self { description, domains, pcie: Pcie::new(topology), faults: faults.to_vec() })
    }

    pub(crate) fn description(&self) -> &Description {
        &self.description
    }

    pub(crate) fn pcie(&self) -> &Pcie {
        &self.pcie
    }

    pub(crate) fn gpu(&self, gpu: GpuId) -> &GpuDescription {
        &self.description.gpus[gpu.index()]
    }

    pub(crate) fn has(&self, fault: Fault) -> bool {
        self.faults.contains(&fault)
    }

    pub(crate) fn has_peer_path(&self, from: GpuId, to: GpuId) -> bool {
        let is_near = self.domains[from.index()] == self.domains[to.index()]
            || self.gpu(from).host == self.gpu(to).host;
        from == to || is_near && !self.has(Fault::NoPeerAccess)
    }

    /// Whether a warp's 128-byte store from one GPU to another's memory arrives in one piece.
    /// NVLink keeps such a store whole, and PCIe may split it.
    pub(crate) fn keeps_lines_whole(&self, from: GpuId, to: GpuId) -> bool {
        from == to || self.has_nvlink(from, to) && !self.has(Fault::SplitLines)
    }

    pub(crate) fn has_nvlink(&self, from: GpuId, to: GpuId) -> bool {
        let reaches = |end: &NvlinkEnd| match *end {
            NvlinkEnd::Switch => self.gpu(to).nvlinks.contains(&NvlinkEnd::Switch),
            NvlinkEnd::Gpu(peer) => peer == to,
        };
        from == to || self.gpu(from).nvlinks.iter().any(reaches)
    }
}

fn describe_gpu(topology: &Topology, rank: Rank, capability: Capability) -> GpuDescription {
    let links = topology.leaving(rank.into()).iter().map(|link| &topology.links()[link.index()]);
    let mut nvlinks = Vec::new();
    for link in links.filter(|link| link.kind == LinkKind::Nvlink) {
        let end = match topology.devices()[link.to.index()].kind {
            DeviceKind::Gpu => NvlinkEnd::Gpu(GpuId(link.to.0)),
            _ => NvlinkEnd::Switch,
        };
        nvlinks.extend(vec![end; link.count.into()]);
    }
    let (model, multiprocessors, memory_gib, shared_kib) = match capability.number() {
        ..75 => ("V100", 80, 32, 96),
        75..80 => ("T4", 40, 16, 64),
        80..86 => ("A100", 108, 80, 163),
        86..89 => ("A10", 72, 24, 99),
        89 => ("L40S", 142, 48, 99),
        90..100 => ("H100", 132, 80, 227),
        100..120 => ("B200", 148, 180, 227),
        120.. => ("RTX PRO 6000", 188, 96, 99),
    };
    let (nodes, domains) = (topology.nodes(), topology.domains());
    let mut peers = domains.beside(rank, topology.ranks());
    let spans_hosts = peers.any(|peer| nodes.set_of(peer) != nodes.set_of(rank));
    GpuDescription {
        id: GpuId(rank.0),
        host: nodes.set_of(rank),
        name: format!("virtual {model}"),
        capability: capability.number(),
        multiprocessors,
        memory_bytes: memory_gib << 30,
        shared_bytes: shared_kib << 10,
        has_multicast: topology.has_multicast(rank) && capability.has_multimem(),
        clique: spans_hosts.then(|| domains.set_of(rank)),
        nvlinks,
    }
}
