//! What a communicator knows about the machine that its ranks run on.

use hocket_plan::abi::Workspace;
use hocket_plan::{
    Area, Capability, Direction, MAX_LANES, NicReach, Partition, Rank, Shape, Target,
};
use itertools::Itertools;

use crate::Site;

/// The kind of network between domains. TCP is so much slower than RDMA that the simulator has
/// separate constants for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum NetworkKind {
    /// The NIC reads and writes memory by itself, as with InfiniBand, RoCE and EFA.
    Rdma,
    /// The host copies all data through sockets.
    Tcp,
}

/// The hardware that the ranks of a communicator run on. Every rank has the same description.
///
/// The runtime fills it in at set-up. The simulator and `hocket bundle` construct one for ranks
/// that are not running.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Hardware {
    /// The number of ranks.
    pub ranks: u32,
    /// The number of processes that hold the ranks.
    pub processes: u32,
    /// How the ranks are divided among nodes.
    pub nodes: Partition,
    /// How the ranks are divided among domains. The ranks of a domain can address each other's
    /// memory, and a network joins the domains.
    pub domains: Partition,
    /// Where the ranks are in the topology that the communicator was given or has detected.
    pub site: Option<Site>,
    /// The transports in use, in words for people to read.
    pub transports: Vec<String>,
    /// The kind of network between the domains. It means nothing if there is only one domain.
    pub network: NetworkKind,
    /// The processor's name.
    pub name: String,
    /// The number of GPUs in use, which is zero on the CPU. Ranks share GPUs if there are too few.
    pub gpus: u32,
    /// The least compute capability among the GPUs, if it is known.
    pub capability: Option<Capability>,
    /// The most blocks that a rank can run at once while the other ranks on its GPU do the same.
    pub blocks: u32,
    /// Whether a warp's 128-byte store is known to reach every peer in one piece, as the lines
    /// protocol requires.
    pub keeps_lines_whole: bool,
    /// Whether reading a peer's memory is much slower than writing it, as it is over PCIe.
    pub has_slow_reads: bool,
    /// Whether every rank's GPU can copy with the Tensor Memory Accelerator (TMA).
    pub has_tma: bool,
    /// Whether each domain has a switch that reduces and multicasts (NVLS).
    pub has_multicast: bool,
    /// The memory that the network reads and writes directly.
    pub nic_reach: NicReach,
}

impl Hardware {
    /// The most blocks of a rank that has a GPU to itself. The other multiprocessors are left to
    /// the program's own kernels.
    pub const MAX_BLOCKS: u32 = 64;

    /// Describes the most basic hardware of a shape. Each rank has a process of its own, and either
    /// runs on the CPU or has a GPU with no optional features.
    pub fn new(Shape { ranks, nodes, domains }: Shape, has_gpus: bool) -> Self {
        Self {
            ranks,
            processes: ranks,
            nodes,
            domains,
            site: None,
            transports: Vec::new(),
            network: NetworkKind::Rdma,
            name: String::new(),
            gpus: if has_gpus { ranks } else { 0 },
            capability: None,
            blocks: if has_gpus { Self::MAX_BLOCKS } else { MAX_LANES },
            keeps_lines_whole: false,
            has_slow_reads: false,
            has_tma: false,
            has_multicast: false,
            nic_reach: NicReach::Scratch,
        }
    }

    /// Describes what a communicator would find at set-up if its ranks were at this site, on GPUs
    /// of this capability, and everything worked.
    pub fn at(site: Site, capability: Capability) -> Self {
        let (topology, gpus) = (site.topology(), site.gpus());
        let (nodes, domains) = (topology.nodes().subset(gpus), topology.domains().subset(gpus));
        let (ranks, uses_pcie) = (gpus.len() as u32, site.uses_pcie());
        let has_windows = !domains.is_whole() && capability.orders_nic_writes();
        Self {
            capability: Some(capability),
            keeps_lines_whole: !uses_pcie,
            has_slow_reads: uses_pcie,
            has_tma: capability.has_tma(),
            has_multicast: capability.has_multimem()
                && Self::gains_from_multicast(ranks, &domains)
                && gpus.iter().all(|&gpu| topology.has_multicast(gpu)),
            nic_reach: if has_windows { NicReach::Windows } else { NicReach::Scratch },
            site: Some(site.clone()),
            ..Self::new(Shape { ranks, nodes, domains }, true)
        }
    }

    /// The most blocks for a rank that may use this many of its GPU's multiprocessors.
    pub fn blocks_for(multiprocessors: u32) -> u32 {
        Self::MAX_BLOCKS.min(1 << multiprocessors.max(1).ilog2())
    }

    /// Whether the ranks of `domains` should take one of a switch's few multicast slots. Between
    /// two GPUs, the switch moves more data than they would send each other directly.
    pub fn gains_from_multicast(ranks: u32, domains: &Partition) -> bool {
        (0..ranks).counts_by(|rank| domains.set_of(Rank(rank))).values().all(|&size| size > 2)
    }

    /// The layout of each rank's workspace.
    pub fn workspace(&self) -> Workspace {
        let mut staging = match self.gpus {
            0 => Workspace::CPU_STAGING,
            _ => Workspace::GPU_STAGING,
        };
        // Phases that overlap need several tiles in flight. Ranks that share a GPU gain nothing
        // from more scratch than fits in its cache, and PCIe is too slow to need more.
        if self.gpus == self.ranks {
            let has_nvlink = self.domains.count() < self.ranks && !self.has_slow_reads;
            for (area, factor) in
                [(Area::Scratch, if has_nvlink { 4 } else { 1 }), (Area::Network, 2)]
            {
                staging[area.staging_index().expect("both are staging areas")] *= factor;
            }
        }
        Workspace { ranks: self.ranks, blocks: self.blocks, signals: 1, staging }
    }

    /// How the ranks are divided among nodes and domains.
    pub fn shape(&self) -> Shape {
        Shape { ranks: self.ranks, nodes: self.nodes.clone(), domains: self.domains.clone() }
    }

    /// The default target for compiling a schedule for these ranks.
    pub fn target(&self) -> Target {
        let mut target = Target::new(self.ranks);
        (target.nodes, target.domains) = (self.nodes.clone(), self.domains.clone());
        target.wiring = self.site.as_ref().and_then(|site| site.wiring().cloned());
        target.nic_reach = self.nic_reach;
        target.direction = self.has_slow_reads.then_some(Direction::Push);
        target
    }
}
