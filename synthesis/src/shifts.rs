//! Synthesis for machines that look the same from every rank, such as rings, tori and hypercubes.
//!
//! Only rank 0's data is routed, along shortest paths. Every other rank uses the same paths,
//! shifted to start at itself. So all routes with the same *offset* from sender to receiver carry
//! the same load, and it is enough to balance the offsets. The work is linear in the number of
//! ranks.

use hocket_plan::Rank;
use itertools::{Itertools, iproduct};

use crate::fabric::{Fabric, RouteId};
use crate::forest::{Forest, Transfer, Tree};
use crate::translations::Translations;

/// Finds `chunks` spanning trees from rank 0, for an allgather.
pub fn trees(translations: &Translations, fabric: &Fabric, chunks: u32) -> Forest {
    let mut balance = Balance::new(translations, fabric);
    let tree = |piece| Tree { demand: 0, pieces: piece..piece + 1, transfers: Vec::new() };
    let mut trees = (0..chunks).map(tree).collect_vec();
    // In each step, the ranks with a choice even out the load of those that have none.
    let order = |&rank: &Rank| (balance.steps[rank.index()], balance.choices(rank).count());
    let ranks = (1..fabric.ranks()).map(Rank::at).sorted_by_cached_key(order);
    for (rank, piece) in iproduct!(ranks, 0..chunks as usize) {
        trees[piece].transfers.push(balance.deliver_to(rank));
    }
    Forest { chunks, trees, translations: Some(translations.clone()) }
}

/// Finds `chunks` paths from rank 0 to each rank, for an alltoall. A tree's demand is the number
/// of the rank at which it ends.
pub fn paths(translations: &Translations, fabric: &Fabric, chunks: u32) -> Forest {
    let mut balance = Balance::new(translations, fabric);
    let order = |&end: &usize| balance.choices(Rank::at(end)).count();
    let ends = (0..fabric.ranks()).sorted_by_cached_key(order);
    let path = |(demand, piece): (usize, u32)| {
        let (mut transfers, mut at) = (Vec::new(), Rank::at(demand));
        while at != Rank(0) {
            let transfer = balance.deliver_to(at);
            at = fabric[transfer.route].from;
            transfers.push(transfer);
        }
        transfers.reverse();
        Tree { demand, pieces: piece..piece + 1, transfers }
    };
    let trees = iproduct!(ends, 0..chunks).map(path).collect();
    Forest { chunks, trees, translations: Some(translations.clone()) }
}

/// The loads of the offsets while shortest paths are chosen.
struct Balance<'a> {
    translations: &'a Translations,
    fabric: &'a Fabric<'a>,
    /// For each rank, the fewest steps from rank 0.
    steps: Vec<u32>,
    /// For each offset, the microseconds that a byte takes on its slowest route.
    costs: Vec<f64>,
    /// For each offset, the chunks that it carries.
    carried: Vec<u32>,
}

impl<'a> Balance<'a> {
    fn new(translations: &'a Translations, fabric: &'a Fabric<'a>) -> Self {
        let mut costs = vec![0.0_f64; fabric.ranks()];
        for route in &fabric.routes {
            let cost = &mut costs[translations.offset(route)];
            *cost = cost.max(1.0 / route.rate);
        }
        let (steps, carried) = (fabric.steps([Rank(0)], false), vec![0; fabric.ranks()]);
        Self { translations, fabric, steps, costs, carried }
    }

    /// The last routes of the shortest paths to `rank`.
    fn choices(&self, rank: Rank) -> impl Iterator<Item = RouteId> {
        let is_nearer = move |&id: &RouteId| {
            self.steps[self.fabric[id].from.index()] < self.steps[rank.index()]
        };
        self.fabric.entering(rank).iter().copied().filter(is_nearer)
    }

    /// Sends one more chunk to `rank`, over the offset that will then have been busy for least
    /// time.
    fn deliver_to(&mut self, rank: Rank) -> Transfer {
        let offset = |id: RouteId| self.translations.offset(&self.fabric[id]);
        let busy = |&id: &RouteId| f64::from(self.carried[offset(id)] + 1) * self.costs[offset(id)];
        let route = self.choices(rank).min_by(|a, b| busy(a).total_cmp(&busy(b)));
        let route = route.expect("routes lead to every rank");
        self.carried[offset(route)] += 1;
        Transfer { route, step: self.steps[rank.index()] - 1 }
    }
}
