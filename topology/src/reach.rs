//! Finds which ranks are linked, in time that grows with the answer and not with all pairs of
//! ranks.

use hocket_plan::Rank;
use itertools::{Itertools, chain};
use rustc_hash::FxHashSet;

use crate::graph::Graph;
use crate::routes::{NETWORK, Usable};
use crate::{DeviceId, LinkId, LinkKind, Topology};

impl Topology {
    /// The other ranks that `rank` is [linked](Self::is_linked) to, in order.
    pub fn neighbours(&self, rank: Rank) -> Vec<Rank> {
        let reached = flood(&self.graph, &self.graph.leaving, self.ports(rank), NETWORK);
        let far = reached.into_iter().flat_map(|device| self.ranks_at(device));
        let far = far.filter(|&other| self.domains().separates(rank, other));
        chain(self.neighbours_in_domain(rank), far).sorted_unstable().dedup().collect()
    }

    pub(crate) fn neighbours_in_domain(&self, rank: Rank) -> Vec<Rank> {
        self.reached_from(rank, LinkKind::carries_memory).sorted_unstable().collect()
    }

    /// Returns the other ranks of its domain that `rank` reaches over `usable` links.
    fn reached_from(&self, rank: Rank, usable: Usable) -> impl Iterator<Item = Rank> {
        let reached = flood(&self.graph, &self.graph.leaving, vec![rank.into()], usable);
        let ranks = reached.into_iter().filter_map(|device| self.rank_of(device));
        ranks.filter(move |&other| other != rank && !self.domains().separates(rank, other))
    }

    /// Returns the ranks of which `device` is a port.
    fn ranks_at(&self, device: DeviceId) -> impl Iterator<Item = Rank> {
        chain(self.rank_of(device), self.nic_users.get(&device).into_iter().flatten().copied())
    }

    /// Whether a route from `rank` to a rank for which `counts` holds carries loads and stores over
    /// PCIe or between CPUs.
    pub(crate) fn needs_pcie(&self, rank: Rank, counts: impl Fn(Rank) -> bool) -> bool {
        let fast: FxHashSet<Rank> = self.reached_from(rank, LinkKind::is_gpu_fabric).collect();
        self.reached_from(rank, LinkKind::carries_memory)
            .any(|it| !fast.contains(&it) && counts(it))
    }

    /// Whether the network's switches link every rank to every other.
    pub(crate) fn switches_join_domains(&self) -> bool {
        self.switches_join((0..self.ranks()).map(|rank| self.ports(Rank(rank))), NETWORK)
    }

    /// Whether switches link all ranks of the domain of `rank` to each other.
    pub(crate) fn switches_join_domain(&self, rank: Rank) -> bool {
        let members = self.domains().beside(rank, self.ranks()).map(|rank| vec![rank.into()]);
        members.clone().count() == 1 || self.switches_join(members, LinkKind::carries_memory)
    }

    /// Takes the ports of some ranks. Ranks whose ports are on the same switches are looked at
    /// once.
    fn switches_join(
        &self,
        ports: impl Iterator<Item = Vec<DeviceId>> + Clone,
        usable: Usable,
    ) -> bool {
        let graph = &self.graph;
        let switches = |links: &[Vec<LinkId>]| {
            let of_rank = |ports: Vec<DeviceId>| {
                let links = ports.iter().flat_map(|port| &links[port.index()]).map(|&id| &self[id]);
                let ends = links.filter(|link| usable(link.kind)).flat_map(|it| [it.from, it.to]);
                ends.filter(|&end| graph.kind(end).relays()).sorted_unstable().collect_vec()
            };
            ports.clone().map(of_rank).unique().collect_vec()
        };
        let last = switches(&graph.entering);
        switches(&graph.leaving).into_iter().all(|first| {
            let mut reached = flood(graph, &graph.onward, first.clone(), usable);
            reached.extend(first);
            last.iter().all(|switches| switches.iter().any(|switch| reached.contains(switch)))
        })
    }
}

/// Returns the devices that can be reached from `sources` over `links`, through switches and CPUs.
fn flood(
    graph: &Graph,
    links: &[Vec<LinkId>],
    mut sources: Vec<DeviceId>,
    usable: Usable,
) -> FxHashSet<DeviceId> {
    let mut reached = FxHashSet::default();
    while let Some(device) = sources.pop() {
        for link in links[device.index()].iter().map(|link| &graph.links[link.index()]) {
            if usable(link.kind) && reached.insert(link.to) && graph.kind(link.to).relays() {
                sources.push(link.to);
            }
        }
    }
    reached
}
