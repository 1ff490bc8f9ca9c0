//! Finds rings for ring algorithms. A *ring* is an order of ranks in which each rank can send to
//! the next, and the last can send to the first.
//!
//! An algorithm can run several rings at the same time, so the rings share as few links as
//! possible.

use std::cmp::Reverse;
use std::collections::VecDeque;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::{Rank, Target, Wiring};

/// The most rings that are returned. More rings would take more lanes than they could keep busy.
const MAX_RINGS: usize = 8;

/// The number of times that [`search`] may backtrack before it gives up.
const MAX_BACKTRACKS: usize = 20_000;

const MAX_ROTATIONS_PER_RANK: usize = 200;
/// A rotation may move every rank. This limits the moves of one search on a large machine.
const MAX_ROTATED_RANKS: usize = 1 << 28;

/// A ring, given as positions in a list of ranks.
type Ring = Vec<usize>;

impl Target {
    /// Returns one or more rings through `group`, with the best first. Each ring is a list of
    /// positions in `group`. If the links form no ring, the result is the group's own order.
    pub fn rings(&self, group: &[Rank]) -> Vec<Vec<usize>> {
        let nodes = self.nodes_of(group);
        let sizes = || nodes.iter().map(Vec::len);
        if nodes.len() == 1 || sizes().all(|size| size == 1) {
            return self.rings_along_wires(group).unwrap_or_else(|| strides(group.len()));
        }
        let inside = |node: &Ring| -> Vec<Ring> {
            let ranks = node.iter().map(|&member| group[member]).collect_vec();
            let in_group = |ring: Ring| ring.into_iter().map(|at| node[at]).collect();
            let found = self.rings_along_wires(&ranks);
            found.map_or(vec![node.clone()], |rings| rings.into_iter().map(in_group).collect())
        };
        let inside = nodes.iter().map(inside).collect_vec();
        // Ring k enters a node at the node's k-th rank. It goes through every second node
        // backwards, so that it leaves one node and enters the next on the same rail.
        let through = |k: usize| {
            let path = |(index, (node, rings)): (usize, (&Ring, &Vec<Ring>))| {
                let mut path = rings[k % rings.len()].clone();
                let entry = path.iter().position(|&member| member == node[k]);
                path.rotate_left(entry.expect("a ring holds its whole node"));
                if index % 2 == 1 {
                    path.reverse();
                }
                path
            };
            nodes.iter().zip(&inside).enumerate().flat_map(path).collect()
        };
        (0..sizes().fold(MAX_RINGS, usize::min)).map(through).collect()
    }

    /// Finds rings that follow the links. Returns `None` if all orders are equally good.
    fn rings_along_wires(&self, group: &[Rank]) -> Option<Vec<Ring>> {
        let mut arcs = Arcs::new(self.wiring.as_deref()?, group);
        let mut rates = arcs.0.iter().flatten().map(|arc| arc.rate);
        let is_complete = arcs.0.iter().all(|own| own.len() + 1 == group.len());
        if rates.clone().next().is_none() || is_complete && rates.all_equal() {
            return None;
        }
        let (mut rings, mut best) = (Vec::new(), (0, 0));
        while let Some(ring) = arcs.widest_ring(&rings).filter(|_| rings.len() < MAX_RINGS) {
            arcs.take(&ring);
            rings.push(ring);
            let total = arcs.narrowest_share() * rings.len() as u64;
            // Another ring has to gain more than 1%, so that the rounding of shares cannot decide.
            if total > best.0 + best.0 / 100 {
                best = (total, rings.len());
            }
        }
        rings.truncate(best.1);
        Some(if rings.is_empty() { vec![(0..group.len()).collect()] } else { rings })
    }
}

/// Returns rings that advance by 1, -1, 2, -2 and so on. No two of them use a link in the same
/// direction.
fn strides(length: usize) -> Vec<Ring> {
    let ring = |stride: usize| (0..length).map(|at| at * stride % length).collect_vec();
    let strides = (1..=length.div_ceil(2)).flat_map(|stride| [stride, length - stride]);
    strides.map(ring).filter(|ring| ring.iter().all_unique()).unique().take(MAX_RINGS).collect()
}

/// A link to the member `to` of a group, with the number of rings that use the link so far.
#[derive(Clone, Copy)]
struct Arc {
    to: usize,
    rate: u64,
    rings: u64,
}

impl Arc {
    /// Returns the rate that each ring would get from this link if one more ring used it.
    fn next_share(&self) -> u64 {
        self.rate / (self.rings + 1)
    }
}

/// For each member of a group, the links that leave it.
struct Arcs(Vec<Vec<Arc>>);

fn hops(ring: &[usize]) -> impl Iterator<Item = (usize, usize)> {
    ring.iter().copied().circular_tuple_windows()
}

impl Arcs {
    fn new(wiring: &Wiring, group: &[Rank]) -> Self {
        let position: FxHashMap<Rank, usize> = group.iter().copied().zip(0..).collect();
        let arcs = |&from: &Rank| {
            let wires = wiring.wires(from).iter();
            wires.filter_map(|it| Some(Arc { to: *position.get(&it.to)?, rate: it.rate, rings: 0 }))
        };
        // In this order the rings depend only on the group's shape, and not on its ranks' numbers.
        Self(group.iter().map(|from| arcs(from).sorted_by_key(|arc| arc.to).collect()).collect())
    }

    fn take(&mut self, ring: &[usize]) {
        for (from, to) in hops(ring) {
            self.0[from].iter_mut().filter(|arc| arc.to == to).for_each(|arc| arc.rings += 1);
        }
    }

    fn narrowest_share(&self) -> u64 {
        self.0.iter().flatten().filter_map(|arc| arc.rate.checked_div(arc.rings)).min().unwrap_or(0)
    }

    /// Finds a ring whose slowest link has as much rate left as possible. It prefers to repeat or
    /// reverse an `earlier` ring, because that leaves the most rate for later rings.
    fn widest_ring(&self, earlier: &[Ring]) -> Option<Ring> {
        let shares =
            self.0.iter().flatten().map(Arc::next_share).unique().sorted().rev().collect_vec();
        // Each threshold that is tried costs a search, so at most eight are tried, however many
        // different rates there are.
        let levels = shares.chunks(shares.len().div_ceil(8)).filter_map(<[_]>::last);
        levels.into_iter().find_map(|&least| {
            let wide = |own: &Vec<Arc>| {
                own.iter().filter(|arc| arc.next_share() >= least).map(|arc| arc.to).collect_vec()
            };
            let next = self.0.iter().map(wide).collect_vec();
            let backwards = |ring: &Ring| ring.iter().rev().copied().collect_vec();
            let mut known = earlier.iter().rev().flat_map(|ring| [backwards(ring), ring.clone()]);
            let fits = |ring: &Ring| hops(ring).all(|(from, to)| next[from].contains(&to));
            known.find(fits).or_else(|| search(&next)).or_else(|| search_by_rotations(&next))
        })
    }
}

/// Searches depth first for a ring, where `next` lists the members that each member can send to.
///
/// The search prefers the member with the fewest unused successors, so that no member becomes
/// unreachable. Among those it prefers the one farthest from the start, so that the path ends near
/// the start.
fn search(next: &[Vec<usize>]) -> Option<Ring> {
    let distance = distances(next);
    let (mut ring, mut is_used) = (vec![0], vec![false; next.len()]);
    is_used[0] = true;
    let choices = |from: usize, is_used: &[bool]| {
        let free = |at: usize| next[at].iter().copied().filter(|&to| !is_used[to]);
        let priority = |&to: &usize| (Reverse(free(to).count()), distance[to], Reverse(to));
        free(from).sorted_by_cached_key(priority).collect_vec()
    };
    let (mut untried, mut backtracks) = (vec![choices(0, &is_used)], 0);
    while backtracks < MAX_BACKTRACKS {
        match untried.last_mut()?.pop() {
            Some(to) => {
                ring.push(to);
                is_used[to] = true;
                if ring.len() == next.len() && next[to].contains(&0) {
                    return Some(ring);
                }
                untried.push(choices(to, &is_used));
            }
            None => {
                untried.pop();
                is_used[ring.pop()?] = false;
                backtracks += 1;
            }
        }
    }
    None
}

/// Searches for a ring by Pósa's rotations. When the path cannot grow, its end is linked to an
/// earlier member, and the path after that member is reversed. This needs links in both directions,
/// but it succeeds on large grids, where [`search`] gives up.
fn search_by_rotations(next: &[Vec<usize>]) -> Option<Ring> {
    let both_ways = |(at, own): (usize, &Vec<usize>)| {
        own.iter().copied().filter(|&to| next[to].contains(&at)).collect_vec()
    };
    let next = next.iter().enumerate().map(both_ways).collect_vec();
    if next.iter().any(|own| own.len() < 2) {
        return None;
    }
    let (mut path, mut is_used) = (vec![0], vec![false; next.len()]);
    is_used[0] = true;
    let rotations = (MAX_ROTATIONS_PER_RANK * next.len()).min(MAX_ROTATED_RANKS / next.len());
    for attempt in 0..rotations.max(next.len()) {
        let ways = &next[*path.last()?];
        if let Some(&to) = ways.iter().find(|&&to| !is_used[to]) {
            path.push(to);
            is_used[to] = true;
        } else if path.len() == next.len() && ways.contains(&0) {
            return Some(path);
        } else {
            // The pivot is pseudo-random, so that the search does not go in circles and still gives
            // the same ring on every machine.
            let hash = (attempt as u64).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
            let pivot = ways[hash as usize % ways.len()];
            let pivot = path.iter().rposition(|&member| member == pivot)?;
            path[pivot + 1..].reverse();
        }
    }
    None
}

/// Returns the number of hops from the first member to each member.
fn distances(next: &[Vec<usize>]) -> Vec<Option<u32>> {
    let mut distance = vec![None; next.len()];
    let mut queue = VecDeque::from([(0, 0)]);
    while let Some((at, hops)) = queue.pop_front() {
        if distance[at].is_none() {
            distance[at] = Some(hops);
            queue.extend(next[at].iter().map(|&to| (to, hops + 1)));
        }
    }
    distance
}
