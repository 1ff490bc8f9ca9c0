//! The simulated machine: where ranks are in a topology, and which resources they compete for.

use std::sync::{Arc, Mutex};

use hocket_plan::Rank;
use hocket_topology::{DeviceId, Hardware, Hop, LinkId, NetworkKind, Site, Topology};
use rustc_hash::FxHashMap;

use crate::assumed::assumed_topology;
use crate::{Constants, Error, Processor, Proxy};

/// A part of the machine that serves one request at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// One direction of a link.
    Link(LinkId),
    /// The memory of the GPU or the host that this rank is on.
    Memory(Rank),
    /// The proxy thread of a rank.
    Proxy(Rank),
    /// The thread blocks of a rank.
    Blocks(Rank),
}

/// The index of a [`Resource`] in a list of all the machine's resources.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ResourceId(u32);

impl ResourceId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

pub(crate) struct Route {
    pub hops: Vec<Hop>,
    pub latency: f64,
}

/// A cache of routes, keyed by the GPUs at their ends. `None` means that there is no route.
pub(crate) type Routes = FxHashMap<(Rank, Rank), Option<Route>>;

/// A machine on which schedules are simulated: ranks, a topology and the simulator's constants.
#[derive(Clone)]
pub struct SimulatedMachine {
    pub(crate) hardware: Hardware,
    pub(crate) constants: Constants,
    pub(crate) is_ideal: bool,
    topology: Arc<Topology>,
    /// The topology's GPU for each rank.
    rank_gpus: Arc<[Rank]>,
    pub(crate) routes: Arc<Mutex<Routes>>,
}

impl SimulatedMachine {
    /// Creates a machine with one rank on each GPU of a topology.
    pub fn new(topology: Arc<Topology>) -> Self {
        let hardware = Hardware::at(Site::whole(topology.clone()), topology.capability());
        let rank_gpus = (0..topology.ranks()).map(Rank).collect();
        Self::assemble(hardware, topology, rank_gpus)
    }

    /// Creates the machine that a communicator runs on. The hardware's topology is used only if
    /// every rank has a GPU of its own. Otherwise, or if there is no topology, the links are
    /// assumed to be those of DGX H100 nodes.
    pub fn of(hardware: Hardware) -> Result<Self, Error> {
        let (topology, rank_gpus) = match &hardware.site {
            Some(site) if hardware.gpus == hardware.ranks => {
                (site.topology().clone(), site.gpus().to_vec())
            }
            _ => assumed_topology(&hardware).map(|(topology, gpus)| (Arc::new(topology), gpus))?,
        };
        Ok(Self::assemble(hardware, topology, rank_gpus.into()))
    }

    fn assemble(hardware: Hardware, topology: Arc<Topology>, rank_gpus: Arc<[Rank]>) -> Self {
        let usual = Constants::GPU;
        let constants = Constants {
            processor: match hardware.capability {
                _ if hardware.gpus == 0 => Processor::CPU,
                Some(capability) => Processor::gpu(capability),
                None => usual.processor,
            },
            proxy: if hardware.network == NetworkKind::Tcp { Proxy::TCP } else { usual.proxy },
            ..usual
        };
        Self { hardware, constants, is_ideal: false, topology, rank_gpus, routes: Arc::default() }
    }

    /// Makes the machine ideal: its links reach their nominal rates and have no latency, and its
    /// ranks and proxies take no time.
    #[must_use]
    pub fn ideal(self) -> Self {
        Self { constants: Constants::IDEAL, is_ideal: true, ..self }
    }

    /// Replaces the machine's constants.
    #[must_use]
    pub fn with_constants(self, constants: Constants) -> Self {
        Self { constants, ..self }
    }

    /// Returns a machine with only the given ranks, renumbered from 0. The rest of the topology
    /// stays idle. The given ranks must all be linked to each other.
    #[must_use]
    pub fn subset(&self, ranks: &[Rank]) -> Self {
        let mut hardware = self.hardware.clone();
        hardware.nodes = hardware.nodes.subset(ranks);
        hardware.domains = hardware.domains.subset(ranks);
        (hardware.ranks, hardware.site) = (ranks.len() as u32, None);
        hardware.gpus = hardware.gpus.min(hardware.ranks.div_ceil(self.ranks_per_processor()));
        let rank_gpus = ranks.iter().map(|&rank| self.gpu_of(rank)).collect();
        Self { hardware, rank_gpus, ..self.clone() }
    }

    /// The description of the machine's ranks and their features.
    pub fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    /// The constants that the machine is simulated with.
    pub fn constants(&self) -> Constants {
        self.constants
    }

    /// The machine's devices and links.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Whether rank `r` is on GPU `r`, for every GPU of the topology.
    pub(crate) fn is_whole(&self) -> bool {
        self.rank_gpus.iter().copied().eq((0..self.topology.ranks()).map(Rank))
    }

    /// Describes a resource for people to read.
    pub fn name(&self, resource: Resource) -> String {
        let device = |id: DeviceId| &self.topology[id].name;
        match resource {
            Resource::Link(link) => {
                let link = &self.topology[link];
                format!("{} -> {} ({})", device(link.from), device(link.to), link.kind)
            }
            Resource::Memory(rank) => format!("the memory of rank {rank}"),
            Resource::Proxy(rank) => format!("the proxy of rank {rank}"),
            Resource::Blocks(rank) => format!("the blocks of rank {rank}"),
        }
    }

    pub(crate) fn ranks(&self) -> u32 {
        self.hardware.ranks
    }

    pub(crate) fn is_cpu(&self) -> bool {
        self.hardware.gpus == 0
    }

    pub(crate) fn has_network(&self) -> bool {
        !self.hardware.domains.is_whole()
    }

    /// The number of ranks that share one GPU, or one host if the ranks run on the CPU.
    pub(crate) fn ranks_per_processor(&self) -> u32 {
        let Hardware { ranks, domains, gpus, .. } = &self.hardware;
        ranks.div_ceil(if self.is_cpu() { domains.count() } else { *gpus })
    }

    pub(crate) fn gpu_of(&self, rank: Rank) -> Rank {
        self.rank_gpus[rank.index()]
    }

    /// Finds the route between two ranks. The route has no links if the ranks share a GPU.
    pub(crate) fn route<'a>(
        &self,
        known: &'a mut Routes,
        from: Rank,
        to: Rank,
    ) -> Result<&'a Route, Error> {
        let search = |&(from, to): &(Rank, Rank)| {
            let hops = self.topology.route(from, to)?;
            Some(Route { latency: self.topology.latency_us(&hops), hops })
        };
        let route = known.entry((self.gpu_of(from), self.gpu_of(to))).or_insert_with_key(search);
        route.as_ref().ok_or_else(|| Error(format!("rank {from} has no link to rank {to}")))
    }

    /// The number of resources: the links, and a memory, a proxy and the blocks of each rank.
    pub(crate) fn resources(&self) -> usize {
        3 * self.rank_gpus.len().max(self.topology.ranks() as usize) + self.topology.links().len()
    }

    pub(crate) fn id(&self, resource: Resource) -> ResourceId {
        let links = self.topology.links().len() as u32;
        ResourceId(match resource {
            Resource::Link(link) => link.0,
            Resource::Memory(rank) => links + 3 * self.gpu_of(rank).0,
            Resource::Proxy(rank) => links + 3 * rank.0 + 1,
            Resource::Blocks(rank) => links + 3 * rank.0 + 2,
        })
    }

    /// Returns the resource whose [`ResourceId`] has this index.
    pub(crate) fn resource(&self, index: usize) -> Resource {
        let Some(own) = index.checked_sub(self.topology.links().len()) else {
            return Resource::Link(LinkId(index as u32));
        };
        let (number, on) =
            (Rank::at(own / 3), |gpu| self.rank_gpus.iter().position(|&it| it == gpu));
        match own % 3 {
            0 => Resource::Memory(on(number).map_or(number, Rank::at)),
            1 => Resource::Proxy(number),
            _ => Resource::Blocks(number),
        }
    }
}
