//! What a communicator knows about the machine that its ranks run on.

use hocket_plan::{Capability, MAX_LANES, NicReach, Partition, Shape, Target};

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
    /// Where the ranks are in a topology, if the communicator was given one.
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
            has_tma: false,
            has_multicast: false,
            nic_reach: NicReach::Scratch,
        }
    }

    /// The most blocks for a rank that may use this many of its GPU's multiprocessors.
    pub fn blocks_for(multiprocessors: u32) -> u32 {
        Self::MAX_BLOCKS.min(1 << multiprocessors.max(1).ilog2())
    }

    /// Whether the lines protocol may be used without being forced. Lines have not yet been checked
    /// on a real NVLink, so GPUs that share a switch use them only on request.
    pub fn may_choose_lines(&self) -> bool {
        self.keeps_lines_whole && !self.has_multicast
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
        target
    }
}
