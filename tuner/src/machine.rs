//! The simulated machine: where ranks are in a topology, and which resources they compete for.

use std::sync::{Arc, Mutex, OnceLock};

use hocket_plan::{Rank, Symmetry};
use hocket_topology::{DeviceId, Hardware, Hop, NetworkKind, Site, Topology};
use rustc_hash::FxHashMap;

use crate::assumed::assumed_topology;
use crate::orbits::Orbits;
use crate::{Constants, Error, Processor, Proxy, Resource};

pub(crate) struct Route {
    pub hops: Vec<Hop>,
    pub latency: f64,
}

/// A cache of routes, keyed by the GPUs at their ends. `None` means that there is no route.
pub(crate) type Routes = FxHashMap<(Rank, Rank), Option<Route>>;

type Lazy<T> = Arc<OnceLock<T>>;

/// The size and the stride of each axis of a symmetry.
type RankAxes = Vec<(u32, u32)>;

/// A machine on which schedules are simulated: ranks, a topology and the simulator's constants.
#[derive(Clone)]
pub struct SimulatedMachine {
    pub(crate) hardware: Hardware,
    pub(crate) constants: Constants,
    pub(crate) is_ideal: bool,
    pub(crate) skew: f64,
    topology: Arc<Topology>,
    /// The topology's GPU for each rank.
    rank_gpus: Arc<[Rank]>,
    pub(crate) routes: Arc<Mutex<Routes>>,
    /// The orbits under each symmetry so far, by the sizes and the strides of its axes.
    orbits: Arc<Mutex<FxHashMap<RankAxes, Lazy<Arc<Orbits>>>>>,
    intact: Lazy<Option<Self>>,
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
        let (routes, orbits, intact) = Default::default();
        let (is_ideal, skew) = (false, 0.0);
        Self { hardware, constants, is_ideal, skew, topology, rank_gpus, routes, orbits, intact }
    }

    /// Makes the machine ideal: its links reach their nominal rates and have no latency, and its
    /// ranks and proxies take no time.
    #[must_use]
    pub fn ideal(self) -> Self {
        Self { constants: Constants::IDEAL, is_ideal: true, intact: Arc::default(), ..self }
    }

    /// Sets the share of the tokens of a routed collective that choose an expert of rank 0, besides
    /// their random choices.
    #[must_use]
    pub fn with_skew(self, skew: f64) -> Self {
        Self { skew, intact: Arc::default(), ..self }
    }

    /// Replaces the machine's constants.
    #[must_use]
    pub fn with_constants(self, constants: Constants) -> Self {
        Self { constants, intact: Arc::default(), ..self }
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

    /// A time in microseconds that no transfer between two ranks can beat.
    pub fn least_hop_us(&self) -> f64 {
        let Processor { batch, signal, flag, .. } = self.constants.processor;
        let links = self.topology.links().iter().filter(|_| self.ranks_per_processor() == 1);
        let latency = links.map(|link| link.latency).min().unwrap_or_default();
        batch + signal.min(flag) + latency.as_secs_f64() * 1e6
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

    /// Returns the orbits of the machine's resources under a schedule's symmetry.
    pub(crate) fn orbits(&self, symmetry: &Symmetry) -> Arc<Orbits> {
        let key = symmetry.axes().map(|axis| (axis.size, axis.ranks)).collect();
        let slot =
            self.orbits.lock().expect("nothing panics under it").entry(key).or_default().clone();
        slot.get_or_init(|| Arc::new(Orbits::new(&self.topology, &self.rank_gpus, symmetry)))
            .clone()
    }

    /// Returns the machine as it would be without its failed parts, if it has any.
    pub(crate) fn intact(&self) -> Option<&Self> {
        let repair = || {
            let (topology, gpus) = (Arc::new(self.topology.intact()?), self.rank_gpus.clone());
            let intact = Self::assemble(self.hardware.clone(), topology, gpus);
            Some(Self { constants: self.constants, is_ideal: self.is_ideal, ..intact })
        };
        self.intact.get_or_init(repair).as_ref()
    }
}
