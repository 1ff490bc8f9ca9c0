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
        target.wiring = self.wiring.get_or_init(|| self.find_wiring(usize::MAX).flatten()).clone();
        target
    }

    pub(crate) fn links_gpus_directly(&self) -> bool {
        self.links().iter().any(|link| self.rank_of(link.from).and(self.rank_of(link.to)).is_some())
    }

    /// Lists which ranks are linked, and at what rates. There is no list if switches link every
    /// rank to every other, because the compiler then needs none. Returns `None` if the list would
    /// have more than `most` links.
    pub(crate) fn find_wiring(&self, most: usize) -> Option<Option<Arc<Wiring>>> {
        let (ranks, domains) = ((0..self.ranks()).map(Rank), self.domains());
        let has_network = domains.is_whole() || self.switches_join_domains();
        let mut firsts = ranks.clone().unique_by(|&rank| domains.set_of(rank));
        let is_direct = self.links_gpus_directly();
        if has_network && !is_direct && firsts.all(|rank| self.switches_join_domain(rank)) {
            return Some(None);
        }
        let (mut neighbours, mut count) = (Vec::new(), 0);
        for rank in ranks.clone() {
            let own =
                if has_network { self.neighbours_in_domain(rank) } else { self.neighbours(rank) };
            count += own.len();
            neighbours.push((count <= most).then_some(own)?);
        }
        let reaches_all_others = |(rank, own): (Rank, &Vec<Rank>)| {
            let far = own.iter().filter(|&&other| domains.separates(rank, other)).count();
            far + domains.beside(rank, self.ranks()).count() == neighbours.len()
        };
        let network = match has_network || ranks.clone().zip(&neighbours).all(reaches_all_others) {
            true => domains.clone(),
            false => Partition::default(),
        };
        let wires = |(from, own): (Rank, Vec<Rank>)| {
            let wired = own.into_iter().filter(|&to| !network.separates(from, to));
            wired.map(|to| Wire { to, rate: self.rate(from, to) }).collect()
        };
        let wiring = Wiring::new(ranks.zip(neighbours).map(wires).collect(), network);
        Some((is_direct || !wiring.is_complete()).then(|| Arc::new(wiring)))
    }

    /// The rate in MB/s that the slowest link of the route between two ranks allows.
    fn rate(&self, from: Rank, to: Rank) -> u64 {
        let route = self.route(from, to).unwrap_or_default();
        let rates =
            route.iter().map(|hop| (self[hop.link].bandwidth.0 as f64 / hop.share).round() as u64);
        rates.min().unwrap_or(0)
    }
}
