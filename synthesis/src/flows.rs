//! Solves multi-commodity flow in whole chunks. This method works for any demands and any routes.
//!
//! Every chunk starts on a tree of shortest paths. Each chunk in turn is then rerouted to the tree
//! that adds least to the sum of the links' loads, each raised to a power. As the power grows, only
//! the busiest links matter. Chunks are never split, so nothing needs rounding, and the best result
//! so far is always a complete solution.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hocket_plan::Rank;
use itertools::Itertools;
use rand::seq::SliceRandom;

use crate::Budget;
use crate::fabric::{Fabric, RouteId};
use crate::forest::{Forest, Tree, earliest_transfers};
use crate::phase::{Demand, Phase};

const POWERS: [i32; 8] = [2, 4, 8, 12, 16, 24, 32, 64];
const SWEEPS_PER_POWER: usize = 3;
/// The most hops that all path searches for one forest may examine.
const MOST_WORK: usize = 200_000_000;
/// The cost of a route even if its links are idle, which makes shorter paths preferable. It is tiny
/// compared with the cost of a link at the highest load.
const BASE_ROUTE_COST: f64 = 1e-4;

struct Router<'a> {
    fabric: &'a Fabric<'a>,
    /// For each link, the microseconds for which it is busy per byte of a chunk.
    loads: Vec<f64>,
    work: usize,
}

/// Finds a forest with this number of chunks. It returns one even if the deadline has passed. The
/// search stops early if it reaches `bound`, which is in microseconds for each byte of a part.
pub fn find(phase: &Phase, chunks: u32, bound: f64, budget: &Budget) -> Forest {
    let (fabric, demands) = (&phase.fabric, &phase.demands);
    let mut router = Router { fabric, loads: vec![0.0; fabric.links()], work: 0 };
    let mut chunk_trees = Vec::with_capacity(demands.len() * chunks as usize);
    for (source, own) in &demands.iter().chunk_by(|demand| demand.source.rank) {
        let quickest = router.shortest(&[source], |_| false, |id| fabric[id].latency_us).0;
        for demand in own {
            let mut tree = Vec::new();
            demand.sinks.iter().for_each(|sink| extend(fabric, &mut tree, &quickest, sink.rank));
            chunk_trees.extend(std::iter::repeat_n(tree, chunks as usize));
        }
    }
    chunk_trees.iter().for_each(|tree| router.carry(tree, 1.0));

    let (mut order, mut random) = ((0..chunk_trees.len()).collect_vec(), budget.random());
    let mut best = (router.highest(), chunk_trees.clone());
    for power in POWERS.into_iter().flat_map(|power| [power; SWEEPS_PER_POWER]) {
        if best.0 <= bound * f64::from(chunks) * (1.0 + 1e-9) {
            break;
        }
        let highest = router.highest();
        order.shuffle(&mut random);
        for &chunk in &order {
            if router.work > MOST_WORK || budget.is_spent() {
                break;
            }
            router.carry(&chunk_trees[chunk], -1.0);
            chunk_trees[chunk] = router.cheapest(&demands[chunk / chunks as usize], highest, power);
            router.carry(&chunk_trees[chunk], 1.0);
        }
        if router.highest() < best.0 * (1.0 - 1e-9) {
            best = (router.highest(), chunk_trees.clone());
        }
    }
    Forest { translations: None, chunks, trees: merge(fabric, &best.1, chunks) }
}

/// Converts the chunks' routes to trees. Chunks of one demand that take the same routes share a
/// tree.
fn merge(fabric: &Fabric, chunk_trees: &[Vec<RouteId>], chunks: u32) -> Vec<Tree> {
    let mut trees = Vec::new();
    for (demand, own) in chunk_trees.chunks(chunks as usize).enumerate() {
        let mut first = 0;
        for (copies, tree) in own.iter().sorted().dedup_with_count() {
            let pieces = first..first + copies as u32;
            trees.push(Tree { demand, pieces, transfers: earliest_transfers(fabric, tree) });
            first += copies as u32;
        }
    }
    trees
}

/// Adds the path to `sink` to a tree, from the point where that path leaves the tree. `last_routes`
/// gives the last route on the path to each rank.
fn extend(fabric: &Fabric, tree: &mut Vec<RouteId>, last_routes: &[Option<RouteId>], sink: Rank) {
    let last = |rank: Rank| last_routes[rank.index()];
    let back = std::iter::successors(last(sink), |&id| last(fabric[id].from));
    let new = back.take_while(|id| !tree.contains(id)).collect_vec();
    tree.extend(new.into_iter().rev());
}

impl Router<'_> {
    fn carry(&mut self, tree: &[RouteId], chunks: f64) {
        for hop in tree.iter().flat_map(|&id| &self.fabric[id].hops) {
            self.loads[hop.link.index()] += chunks * self.fabric.cost(hop);
        }
    }

    fn highest(&self) -> f64 {
        self.loads.iter().copied().fold(0.0, f64::max)
    }

    /// Builds a cheap tree for a demand, by repeatedly adding the sink that is cheapest to reach.
    fn cheapest(&mut self, demand: &Demand, highest: f64, power: i32) -> Vec<RouteId> {
        let (fabric, loads) = (self.fabric, std::mem::take(&mut self.loads));
        let weight = |load: f64| (load / highest).min(1e3).powi(power);
        let added = |hop: &hocket_topology::Hop| {
            let load = loads[hop.link.index()].max(0.0);
            weight(load + fabric.cost(hop)) - weight(load)
        };
        let base_cost = BASE_ROUTE_COST / loads.len() as f64;
        let price = |id: RouteId| base_cost + fabric[id].hops.iter().map(added).sum::<f64>();

        let mut is_waiting = vec![false; fabric.ranks()];
        demand.sinks.iter().for_each(|sink| is_waiting[sink.rank.index()] = true);
        let (mut tree, mut reached) = (Vec::new(), vec![demand.source.rank]);
        loop {
            reached.iter().for_each(|rank| is_waiting[rank.index()] = false);
            if !is_waiting.contains(&true) {
                break;
            }
            let (last_routes, sink) =
                self.shortest(&reached, |rank| is_waiting[rank.index()], price);
            extend(fabric, &mut tree, &last_routes, sink);
            reached.extend(tree[reached.len() - 1..].iter().map(|&id| fabric[id].to));
        }
        self.loads = loads;
        tree
    }

    /// Runs Dijkstra's algorithm until it reaches a goal. Returns the last route on the path to
    /// each rank, and the rank at which the search stopped.
    fn shortest(
        &mut self,
        starts: &[Rank],
        is_goal: impl Fn(Rank) -> bool,
        price: impl Fn(RouteId) -> f64,
    ) -> (Vec<Option<RouteId>>, Rank) {
        let fabric = self.fabric;
        let (mut last_routes, mut at) = (vec![None; fabric.ranks()], starts[0]);
        let mut totals = vec![f64::INFINITY; fabric.ranks()];
        starts.iter().for_each(|start| totals[start.index()] = 0.0);
        let mut queue: BinaryHeap<_> = starts.iter().map(|&start| Reverse((0, start))).collect();
        while let Some(Reverse((bits, rank))) = queue.pop() {
            let (total, is_stale) = (f64::from_bits(bits), bits != totals[rank.index()].to_bits());
            at = rank;
            if is_goal(rank) {
                break;
            }
            for &id in fabric.leaving(rank).iter().filter(|_| !is_stale) {
                let to = fabric[id].to;
                if totals[to.index()] <= total {
                    continue;
                }
                self.work += fabric[id].hops.len();
                let further = total + price(id);
                if further < totals[to.index()] {
                    (totals[to.index()], last_routes[to.index()]) = (further, Some(id));
                    queue.push(Reverse((further.to_bits(), to)));
                }
            }
        }
        (last_routes, at)
    }
}
