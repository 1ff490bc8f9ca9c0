//! Bounds on the rate and the latency that any algorithm can achieve on a topology.
//!
//! The bounds assume that links run at their nominal rates in both directions at once. Switches
//! neither copy nor reduce data, except in [`Topology::multicast_bound`].

mod bound;
mod cuts;
mod flow;
mod paths;
mod prices;

use std::time::Duration;

use hocket_plan::{Kind, Rank};
use itertools::Itertools;
use num_rational::Ratio;

use crate::{Bandwidth, DeviceKind, Link, LinkId, Topology};
pub use bound::{Bound, Cut, Limit, Path};
pub use flow::Flow;
use paths::Paths;

impl Topology {
    /// Returns the highest possible rate of a collective, or `None` if the collective moves no
    /// data. `root` must be one of the topology's ranks.
    ///
    /// For most collectives, the bound comes from the tightest cut. Allreduce and alltoall are also
    /// limited by the total amount of data that they must send.
    pub fn bandwidth_bound(&self, kind: Kind, root: Rank) -> Option<Bound> {
        self.bound(kind, root, false)
    }

    /// Returns the highest possible rate of a collective if each domain's switches can multicast
    /// and reduce. All cuts still apply, so only allreduce gets a higher bound than
    /// [`Topology::bandwidth_bound`] gives.
    pub fn multicast_bound(&self, kind: Kind, root: Rank) -> Option<Bound> {
        self.bound(kind, root, true)
    }

    fn bound(&self, kind: Kind, root: Rank, multicasts: bool) -> Option<Bound> {
        let all = (0..self.ranks()).map(Rank).collect_vec();
        let lowest = |bounds: Vec<Option<Bound>>| {
            bounds.into_iter().flatten().min_by_key(|bound| bound.bytes_per_us)
        };
        match kind {
            Kind::AllGather => cuts::tightest(self, &all, &all, false),
            Kind::ReduceScatter => cuts::tightest(self, &all, &all, true),
            Kind::Broadcast => cuts::tightest(self, &[root], &all, false),
            Kind::Reduce => cuts::tightest(self, &[root], &all, true),
            Kind::Gather => cuts::tightest(self, &all, &[root], false),
            Kind::Scatter => cuts::tightest(self, &all, &[root], true),
            Kind::AllReduce => {
                // An allreduce among n GPUs or domains sends each element at least 2(n - 1) times.
                let sends = |parties: u32| Ratio::from(2 * u128::from(parties - 1));
                lowest(vec![
                    cuts::tightest(self, &[root], &all, false),
                    cuts::tightest(self, &[root], &all, true),
                    volume(Limit::Gpus, self.gpu_egress(), sends(self.ranks()))
                        .filter(|_| !multicasts),
                    volume(Limit::Domains, self.network_egress(), sends(self.domains().count())),
                ])
            }
            Kind::AllToAll => {
                let paths = self.paths_by_steps(false);
                let steps =
                    |from: Rank| paths.tree(from).distances[..all.len()].iter().sum::<u64>();
                let starts = self.starts(kind, root).0;
                let total = starts.iter().copied().map(steps).sum::<u64>();
                let sends = Ratio::new(total.into(), starts.len() as u128);
                let cut = cuts::sparsest(self, cuts::divisions(self));
                let simple = lowest(vec![cut, volume(Limit::Gpus, self.gpu_egress(), sends)])?;
                let Some(prices) = prices::find(self, simple.gigabytes_per_second() * 1e3) else {
                    return Some(simple);
                };
                let cut = cuts::sparsest(self, cuts::across_expensive_links(self, &prices));
                lowest(vec![Some(simple), cut, prices::bound(self, &prices)])
            }
            _ => None,
        }
    }

    /// Returns the path whose latency a collective cannot avoid. `root` must be one of the
    /// topology's ranks.
    pub fn latency_bound(&self, kind: Kind, root: Rank) -> Path {
        let (starts, is_reversed) = self.starts(kind, root);
        let paths =
            Paths::new(&self.graph, is_reversed, |link| self[link].latency.as_nanos() as u64);
        let farthest =
            |&start: &Rank| std::cmp::Reverse(paths.tree(start).farthest(self.ranks()).0);
        let start = starts.into_iter().min_by_key(farthest).unwrap_or(root);
        let tree = paths.tree(start);
        let (nanoseconds, end) = tree.farthest(self.ranks());
        let (mut links, latency) = (tree.back_from(end), Duration::from_nanos(nanoseconds));
        if is_reversed {
            return Path { from: end, to: start, links, latency };
        }
        links.reverse();
        Path { from: start, to: end, links, latency }
    }

    /// The smallest number of consecutive GPU-to-GPU transfers that a collective needs.
    pub fn step_bound(&self, kind: Kind, root: Rank) -> u32 {
        let (starts, is_reversed) = self.starts(kind, root);
        let paths = self.paths_by_steps(is_reversed);
        let steps = starts.into_iter().map(|start| paths.tree(start).farthest(self.ranks()).0);
        steps.max().unwrap_or(0) as u32
    }

    /// Returns the ranks whose data must reach all other ranks, leaving out those that a symmetry
    /// makes alike. If the returned flag is set, the direction is reversed: data from all other
    /// ranks must reach these ranks.
    fn starts(&self, kind: Kind, root: Rank) -> (Vec<Rank>, bool) {
        match kind {
            Kind::Broadcast | Kind::Scatter => (vec![root], false),
            Kind::Reduce | Kind::Gather => (vec![root], true),
            _ => (self.symmetry().representatives(self.ranks()).collect(), false),
        }
    }

    fn paths_by_steps(&self, is_reversed: bool) -> Paths {
        Paths::new(&self.graph, is_reversed, |link| self.rank_of(self[link].from).is_some().into())
    }

    /// The total bandwidth out of all GPUs. A link into a NIC counts for no more than the NIC can
    /// pass on.
    fn gpu_egress(&self) -> Bandwidth {
        let usable = |link: &Link| match self[link.to].kind {
            DeviceKind::Nic(_) => {
                let onward = self.graph.links_from(link.to).filter(|on| !on.kind.carries_memory());
                link.bandwidth.0.min(onward.map(|onward| onward.bandwidth.0).sum())
            }
            _ => link.bandwidth.0,
        };
        let links = self.links().iter().filter(|link| self.rank_of(link.from).is_some());
        Bandwidth(links.map(usable).sum())
    }

    /// The total bandwidth from the domains into the network. Links that start at the network's own
    /// switches are not counted.
    fn network_egress(&self) -> Bandwidth {
        let is_local = |link: &LinkId| self[*link].kind.carries_memory();
        let enters = |link: &&Link| {
            let is_gpu = self.rank_of(link.from).is_some();
            !link.kind.carries_memory() && (is_gpu || self.entering(link.from).iter().any(is_local))
        };
        Bandwidth(self.links().iter().filter(enters).map(|link| link.bandwidth.0).sum())
    }
}

/// Returns the bound for sending `sizes` times the collective's size at the bandwidth `total`.
fn volume(limit: fn(Bandwidth) -> Limit, total: Bandwidth, sizes: Ratio<u128>) -> Option<Bound> {
    (*sizes.numer() > 0)
        .then(|| Bound { bytes_per_us: sizes.recip() * u128::from(total.0), limit: limit(total) })
}
