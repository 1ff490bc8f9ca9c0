//! The [`Topology`] type: a validated graph of a machine, with its nodes, domains and NICs.

use std::ops::Index;
use std::sync::{Arc, OnceLock};

use hocket_plan::{Capability, Partition, Rank, Wiring};
use itertools::Itertools;
use petgraph::graph::DiGraph;
use petgraph::unionfind::UnionFind;
use petgraph::visit::{Dfs, Reversed};
use rustc_hash::FxHashMap;

use crate::build::build;
use crate::description::{Description, Network};
use crate::error::{Result, refuse};
use crate::graph::Graph;
use crate::names::{Names, ranges};
use crate::{Device, DeviceId, DeviceKind, Link, LinkId, nics};

/// The most pairs of ranks that the compiler is told about one by one. That is needed if some ranks
/// have no link to each other.
const MAX_LISTED_PAIRS: usize = 1 << 24;

/// A machine, as a directed graph of devices and links. Its GPUs are the ranks, in order.
///
/// Data can get from any rank to any other, although other ranks may have to forward it.
#[derive(Clone, Debug)]
pub struct Topology {
    pub(crate) name: String,
    pub(crate) description: Description,
    pub(crate) graph: Graph,
    ranks: u32,
    nodes: Partition,
    domains: Partition,
    multicast: Vec<bool>,
    nics: Vec<Vec<DeviceId>>,
    /// The ranks that use each NIC.
    pub(crate) nic_users: FxHashMap<DeviceId, Vec<Rank>>,
    pub(crate) wiring: OnceLock<Option<Arc<Wiring>>>,
}

impl Topology {
    pub(crate) fn new(description: Description) -> Result<Self> {
        let graph = build(&description)?;
        let gpus = || graph.devices.iter().take_while(|device| device.kind == DeviceKind::Gpu);
        let (ranks, nodes) = (gpus().count() as u32, Partition::by(gpus().map(|gpu| gpu.node)));
        check_connected(&graph, ranks)?;
        let domains = domains(&graph, ranks);
        let (multicast, nics) = (multicast(&graph, ranks, &domains), nics::assign(&graph, ranks));
        let mut nic_users = FxHashMap::<_, Vec<Rank>>::default();
        for (own, rank) in nics.iter().zip((0..).map(Rank)) {
            own.iter().for_each(|&nic| nic_users.entry(nic).or_default().push(rank));
        }
        let (name, wiring) = ("the topology".into(), OnceLock::new());
        let topology = Self {
            name,
            description,
            graph,
            ranks,
            nodes,
            domains,
            multicast,
            nics,
            nic_users,
            wiring,
        };
        if (ranks as usize).pow(2) > MAX_LISTED_PAIRS {
            let Some(wiring) = topology.find_wiring(MAX_LISTED_PAIRS) else {
                refuse!(
                    "unless switches join all GPUs, at most {MAX_LISTED_PAIRS} pairs may be linked"
                )
            };
            topology.wiring.get_or_init(|| wiring);
        }
        Ok(topology)
    }

    /// Repeats the topology's node `count` times. The nodes are joined by the topology's network,
    /// or by one switch if the topology describes no network.
    pub fn with_nodes(&self, count: u32) -> Result<Self> {
        let mut description = self.description.clone();
        let Description { nodes, links, failed, network, .. } = &mut description;
        let ([group], [], []) = (&mut nodes[..], &links[..], &failed[..]) else {
            refuse!(
                "only one kind of node, with no `links` or `failed` outside it, can be repeated"
            )
        };
        if count > 1 && group.nics.is_empty() {
            refuse!("its node has no NIC, so nothing would join {count} of them");
        }
        group.names = Names::numbered("node", count as usize);
        network.get_or_insert_with(Network::default);
        Self::new(description)
    }

    /// Returns the topology as it would be if nothing had failed, provided that something has and
    /// that no GPU is among it.
    pub fn intact(&self) -> Option<Self> {
        (!self.description.failed.is_empty()).then_some(())?;
        let intact =
            Self::new(Description { failed: Vec::new(), ..self.description.clone() }).ok()?;
        let is_alike = intact.ranks == self.ranks && intact.domains == self.domains;
        is_alike.then(|| Self { name: self.name.clone(), ..intact })
    }

    /// The topology's name in messages, which is the argument that was passed to
    /// [`load`](crate::load).
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Writes the topology in Hocket's file format.
    pub fn to_ron(&self) -> String {
        self.description.to_ron()
    }

    /// Notes for the user about what the topology's source left out, and what was assumed instead.
    pub fn notes(&self) -> &[String] {
        &self.description.notes
    }

    /// The compute capability of the GPUs, which are H100s unless the topology says otherwise.
    pub fn capability(&self) -> Capability {
        self.description.capability.unwrap_or(Capability::HOPPER)
    }

    /// The number of GPUs.
    pub fn ranks(&self) -> u32 {
        self.ranks
    }

    /// Returns a device's rank, or `None` if the device is not a GPU.
    pub fn rank_of(&self, device: DeviceId) -> Option<Rank> {
        (device.0 < self.ranks).then_some(Rank(device.0))
    }

    /// All devices, by [`DeviceId`].
    pub fn devices(&self) -> &[Device] {
        &self.graph.devices
    }

    /// All working links, by [`LinkId`].
    pub fn links(&self) -> &[Link] {
        &self.graph.links
    }

    /// The links that a device sends on.
    pub fn leaving(&self, device: DeviceId) -> &[LinkId] {
        &self.graph.leaving[device.index()]
    }

    /// The links that a device receives on.
    pub fn entering(&self, device: DeviceId) -> &[LinkId] {
        &self.graph.entering[device.index()]
    }

    /// How the ranks are divided among hosts.
    pub fn nodes(&self) -> &Partition {
        &self.nodes
    }

    /// How the ranks are divided among domains. A domain is a set of ranks that are connected
    /// without a network. [Linked](Self::is_linked) ranks of one domain can address each other's
    /// memory.
    pub fn domains(&self) -> &Partition {
        &self.domains
    }

    /// Whether a multicast switch is linked to every GPU of this rank's domain.
    pub fn has_multicast(&self, rank: Rank) -> bool {
        self.multicast[self.domains.set_of(rank) as usize]
    }

    /// The NICs that a rank uses, which are its share of the NICs nearest to its GPU.
    pub fn nics(&self, rank: Rank) -> &[DeviceId] {
        &self.nics[rank.index()]
    }
}

impl Index<DeviceId> for Topology {
    type Output = Device;

    fn index(&self, device: DeviceId) -> &Device {
        &self.graph.devices[device.index()]
    }
}

impl Index<LinkId> for Topology {
    type Output = Link;

    fn index(&self, link: LinkId) -> &Link {
        &self.graph.links[link.index()]
    }
}

fn check_connected(graph: &Graph, ranks: u32) -> Result<()> {
    let mut paths = DiGraph::<(), (), usize>::default();
    let first = (0..graph.vertices()).map(|_| paths.add_node(())).collect_vec()[0];
    paths.extend_with_edges(graph.links.iter().map(|link| graph.ends(link)));
    let (mut from_first, mut to_first) = (Dfs::new(&paths, first), Dfs::new(&paths, first));
    while from_first.next(&paths).is_some() {}
    while to_first.next(Reversed(&paths)).is_some() {}
    for (search, fault) in [(from_first, "be reached from"), (to_first, "reach")] {
        let lost = (0..ranks).filter(|&rank| !search.discovered[rank as usize]).collect_vec();
        if let Some(&example) = lost.first() {
            let example = &graph.devices[example as usize].name;
            match lost[..] {
                [rank] => refuse!("rank {rank} ({example}) cannot {fault} rank 0"),
                _ => refuse!(
                    "ranks {} ({example} and others) cannot {fault} rank 0",
                    ranges(lost.into_iter())
                ),
            }
        }
    }
    Ok(())
}

fn domains(graph: &Graph, ranks: u32) -> Partition {
    let mut sets = UnionFind::new(graph.devices.len());
    for link in graph.links.iter().filter(|link| link.kind.carries_memory()) {
        if !graph.kind(link.from).is_nic() && !graph.kind(link.to).is_nic() {
            sets.union(link.from.0, link.to.0);
        }
    }
    Partition::by((0..ranks).map(|rank| sets.find_mut(rank)))
}

fn multicast(graph: &Graph, ranks: u32, domains: &Partition) -> Vec<bool> {
    let sizes = (0..ranks).counts_by(|rank| domains.set_of(Rank(rank)));
    let mut multicast = vec![false; domains.count() as usize];
    for (id, device) in (0..).map(DeviceId).zip(&graph.devices) {
        if device.kind == (DeviceKind::Switch { multicast: true }) {
            let links = graph.links_from(id).filter(|link| link.kind.carries_memory());
            let gpus = links.map(|link| link.to.0).filter(|&to| to < ranks).unique();
            for (domain, served) in gpus.counts_by(|rank| domains.set_of(Rank(rank))) {
                multicast[domain as usize] |= served > 1 && served == sizes[&domain];
            }
        }
    }
    multicast
}
