//! Maps the ranks of a communicator to the GPUs of a topology.

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use hocket_plan::{Rank, Wiring};
use rustc_hash::{FxBuildHasher, FxHashSet};

use crate::import::describe_domains;
use crate::{Error, Host, Topology};

/// A topology, and the GPU in it that each rank of a communicator is on.
#[derive(Clone)]
pub struct Site {
    topology: Arc<Topology>,
    checksum: u64,
    gpus: Arc<[Rank]>,
    wiring: Option<Arc<Wiring>>,
    is_detected: bool,
}

impl Site {
    /// Places one rank on each of a topology's GPUs, in order.
    pub fn whole(topology: Arc<Topology>) -> Self {
        let wiring = topology.target().wiring;
        Self::new(topology, wiring)
    }

    /// Builds the topology of the cards that a communicator has found, given the hosts of each
    /// domain. Rank `r` is on `gpus[r]`, where the GPUs are counted in the order of the hosts.
    pub fn detected(domains: &[Vec<Host>], gpus: Arc<[Rank]>) -> Result<Self, Error> {
        let mut topology = Topology::new(describe_domains(domains)?)?;
        topology.name = "the detected machine".into();
        // Every rank reaches every other here. Finding that out would take time for each pair.
        let wiring = topology.links_gpus_directly().then(|| topology.target().wiring).flatten();
        Ok(Self { is_detected: true, ..Self::new(topology.into(), wiring).subset(gpus) })
    }

    fn new(topology: Arc<Topology>, wiring: Option<Arc<Wiring>>) -> Self {
        Self {
            checksum: FxBuildHasher.hash_one(topology.to_ron()),
            gpus: (0..topology.ranks()).map(Rank).collect(),
            wiring,
            topology,
            is_detected: false,
        }
    }

    /// Whether the communicator has detected the topology, instead of being given it.
    pub fn is_detected(&self) -> bool {
        self.is_detected
    }

    /// Places ranks on only some GPUs of a [whole](Self::whole) site. Rank `r` is on `gpus[r]`.
    pub fn subset(&self, gpus: Arc<[Rank]>) -> Self {
        if gpus == self.gpus {
            return self.clone();
        }
        let wiring = self.wiring.as_ref().map(|wiring| Arc::new(wiring.subset(&gpus)));
        Self { gpus, wiring, ..self.clone() }
    }

    /// The whole topology.
    pub fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    /// The topology's GPU for each rank.
    pub fn gpus(&self) -> &[Rank] {
        &self.gpus
    }

    /// A hash of the topology's contents, which does not depend on the name of its file.
    pub fn checksum(&self) -> u64 {
        self.checksum
    }

    /// Whether any two of the ranks reach each other's memory over PCIe, and not over NVLink.
    pub fn uses_pcie(&self) -> bool {
        let members: FxHashSet<Rank> = self.gpus.iter().copied().collect();
        members.iter().any(|&gpu| self.topology.needs_pcie(gpu, |other| members.contains(&other)))
    }

    pub(crate) fn wiring(&self) -> Option<&Arc<Wiring>> {
        self.wiring.as_ref()
    }
}

impl PartialEq for Site {
    fn eq(&self, other: &Self) -> bool {
        (self.checksum, &self.gpus) == (other.checksum, &other.gpus)
    }
}

impl Eq for Site {}

impl Hash for Site {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.checksum, &self.gpus).hash(state);
    }
}

impl fmt::Debug for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {}", self.gpus, self.topology.name())
    }
}
