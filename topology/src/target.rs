//! Converts a topology to a [`Target`], which is all that the compiler knows about a machine.

use std::sync::Arc;

use hocket_plan::{Partition, Rank, Target, Wire, Wiring};
use itertools::Itertools;

use crate::Topology;

impl Topology {
    /// The default target for compiling a schedule for this topology.
    pub fn target(&self) -> Target {
        let mut target = Target::new(self.ranks());
        (target.nodes, target.domains) = (self.nodes().clone(), self.domains().clone());
        target.wiring = self.wiring().map(Arc::new);
        target
    }

    pub(crate) fn links_gpus_directly(&self) -> bool {
        self.links().iter().any(|link| self.rank_of(link.from).and(self.rank_of(link.to)).is_some())
    }

    /// Lists which ranks are linked, and at what rates. Returns `None` if switches link every rank
    /// to every other, because the compiler then needs no such list.
    fn wiring(&self) -> Option<Wiring> {
        let ranks = || (0..self.ranks()).map(Rank);
        let mut neighbours = ranks().map(|rank| self.neighbours(rank)).collect_vec();
        let is_complete = neighbours.iter().all(|own| own.len() + 1 == neighbours.len());
        if is_complete && !self.links_gpus_directly() {
            return None;
        }
        let domains = self.domains();
        let sizes = ranks().counts_by(|rank| domains.set_of(rank));
        let reaches_all_others = |(rank, own): (Rank, &Vec<Rank>)| {
            let far = own.iter().filter(|&&other| domains.separates(rank, other)).count();
            far + sizes[&domains.set_of(rank)] == neighbours.len()
        };
        let network = match ranks().zip(&neighbours).all(reaches_all_others) {
            true => domains.clone(),
            false => Partition::default(),
        };
        let wires = |(from, own): (Rank, &mut Vec<Rank>)| {
            own.retain(|&to| !network.separates(from, to));
            own.iter().map(|&to| Wire { to, rate: self.rate(from, to) }).collect()
        };
        Some(Wiring::new(ranks().zip(&mut neighbours).map(wires).collect(), network))
    }

    /// The rate in MB/s that the slowest link of the route between two ranks allows.
    fn rate(&self, from: Rank, to: Rank) -> u64 {
        let route = self.route(from, to).unwrap_or_default();
        let rates =
            route.iter().map(|hop| (self[hop.link].bandwidth.0 as f64 / hop.share).round() as u64);
        rates.min().unwrap_or(0)
    }
}
