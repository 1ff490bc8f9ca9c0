//! Chooses the ranks that forward a transfer between two ranks that have no link.
//!
//! A transfer takes a route with the fewest hops. Among such routes, it prefers the links that have
//! carried the fewest chunks so far, relative to their rates.

use std::collections::VecDeque;

use hocket_plan::{Image, Rank, Symmetry, Wiring};
use rustc_hash::FxHashMap;

pub struct Router<'a> {
    wiring: &'a Wiring,
    symmetry: &'a Symmetry,
    /// For each rank, the ranks that have a link to it.
    senders: Vec<Vec<Rank>>,
    /// For each representative, the number of hops to it from each rank. A list is empty until it
    /// is first needed.
    distances: Vec<Vec<u32>>,
    /// How many chunks each link from a representative carries.
    loads: FxHashMap<(Rank, Rank), u64>,
}

impl<'a> Router<'a> {
    pub fn new(wiring: &'a Wiring, symmetry: &'a Symmetry) -> Self {
        let mut senders = vec![Vec::new(); wiring.ranks() as usize];
        for from in (0..wiring.ranks()).map(Rank) {
            wiring.wires(from).iter().for_each(|wire| senders[wire.to.index()].push(from));
        }
        let distances = vec![Vec::new(); senders.len()];
        Self { wiring, symmetry, senders, distances, loads: FxHashMap::default() }
    }

    pub fn links(&self, from: Rank, to: Rank) -> bool {
        self.wiring.links(from, to)
    }

    pub fn add_load(&mut self, from: Rank, to: Rank) {
        *self.loads.entry(self.on_representative(from, to)).or_default() += 1;
    }

    /// Returns the image of a pair of ranks in which the first is a representative.
    fn on_representative(&self, first: Rank, second: Rank) -> (Rank, Rank) {
        let Image { of, shift } = self.symmetry.split(first);
        (of, self.symmetry.rank(second, self.symmetry.inverse(shift)))
    }

    /// Returns the next rank on a shortest route, and prefers a rank for which `has_value` is true.
    /// If there is no route, this returns `to`, and the verifier later reports the missing link.
    pub fn next(&mut self, from: Rank, to: Rank, has_value: impl Fn(Rank) -> bool) -> Rank {
        let goal = self.symmetry.split(to).of;
        if self.distances[goal.index()].is_empty() {
            self.distances[goal.index()] = self.distances_to(goal);
        }
        let distance = |at| self.distances[goal.index()][self.on_representative(to, at).1.index()];
        let nearer = self.wiring.wires(from).iter().filter(|it| distance(it.to) < distance(from));
        let best = nearer.min_by_key(|wire| {
            let load = self.loads.get(&self.on_representative(from, wire.to));
            let load = load.map_or(1, |load| load + 1);
            (!has_value(wire.to), (u128::from(load) << 64) / u128::from(wire.rate.max(1)))
        });
        best.map_or(to, |wire| wire.to)
    }

    fn distances_to(&self, to: Rank) -> Vec<u32> {
        let mut distance = vec![u32::MAX; self.senders.len()];
        distance[to.index()] = 0;
        let mut queue = VecDeque::from([to]);
        while let Some(at) = queue.pop_front() {
            for &from in &self.senders[at.index()] {
                if distance[from.index()] == u32::MAX {
                    distance[from.index()] = distance[at.index()] + 1;
                    queue.push_back(from);
                }
            }
        }
        distance
    }
}
