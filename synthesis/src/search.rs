//! A greedy search of the time-expanded graph, in the manner of TACOS. It works for collectives
//! that deliver all data to every rank.
//!
//! Time is divided into *slots*. In each slot, every route whose links have spare capacity sends a
//! chunk that its sender has and its receiver lacks. It chooses the chunk that the receiver's other
//! routes are least able to deliver.

use fixedbitset::FixedBitSet;
use hocket_plan::Rank;
use itertools::Itertools;
use rand::RngExt;
use rand::seq::SliceRandom;

use crate::Budget;
use crate::budget::Random;
use crate::fabric::{Fabric, RouteId};
use crate::forest::{Forest, earliest_transfers};
use crate::phase::Phase;

/// Slots are lengthened if the bound or the slowest route would need more than this many.
const MAX_SLOTS: f64 = 1024.0;
/// A chunk that arrives at most this fraction of a slot late still counts as arriving on time.
const LATE_TOLERANCE: f64 = 0.25;
/// The tolerance that keeps rounding errors from pushing a transfer into the next slot.
const ROUNDING: f64 = 1e-6;
/// The most chunks that a route compares when it chooses one.
const MOST_COMPARED: usize = 64;
/// The search is repeated with other random choices until it has made this many transfers in total,
/// or `MOST_ATTEMPTS` attempts.
const MOST_TRANSFERS: usize = 1 << 20;
const MOST_ATTEMPTS: usize = 32;
/// Every slot examines every route, and the attempts also end after this many examinations.
const MOST_ROUTE_SLOTS: usize = 1 << 22;

/// The duration of a slot and the size of a chunk.
#[derive(Clone, Copy)]
struct Scale {
    slot_us: f64,
    chunk_bytes: f64,
}

struct Search<'a> {
    fabric: &'a Fabric<'a>,
    scale: Scale,
    /// For each rank, the chunks that it has. `wanted` holds the chunks that have not yet been sent
    /// to it.
    held: Vec<FixedBitSet>,
    wanted: Vec<FixedBitSet>,
    /// For each rank and chunk, the first slot in which the rank has the chunk, once that is known.
    arrivals: Vec<Vec<u32>>,
    /// For each rank and chunk, the total rate of the rank's routes from ranks that have the chunk
    /// or have been sent it.
    source_rates: Vec<Vec<f32>>,
    /// For each slot, the chunks that arrive at its start, with their receivers.
    due: Vec<Vec<(Rank, usize)>>,
    /// For each link, the time in slots at which it finishes the transfers assigned to it.
    busy_until: Vec<f64>,
    trees: Vec<Vec<RouteId>>,
}

/// Returns the forest that took the fewest slots, and that number of slots. It returns a forest
/// even if the deadline has passed. `bound_us` is the least time that the links allow.
pub fn find(
    phase: &Phase,
    chunks: u32,
    part_bytes: f64,
    bound_us: f64,
    budget: &Budget,
) -> (Forest, u32) {
    let (fabric, chunk_bytes) = (&phase.fabric, part_bytes / f64::from(chunks));
    let least = |times: &mut dyn Iterator<Item = f64>| times.fold(f64::INFINITY, f64::min);
    let chunk_us = least(&mut fabric.routes.iter().map(|route| chunk_bytes / route.rate));
    let latency_us = least(&mut fabric.routes.iter().map(|route| route.latency_us));
    let times = fabric.routes.iter().map(|route| chunk_bytes / route.rate + route.latency_us);
    let slot_us = chunk_us.max(latency_us).max(times.fold(bound_us, f64::max) / MAX_SLOTS);
    let scale = Scale { slot_us, chunk_bytes };
    let fewest = (bound_us / scale.slot_us - ROUNDING).ceil() as u32;

    let transfers = phase.demands.len() * chunks as usize * fabric.ranks();
    let mut random = budget.random();
    let mut best = Search::new(phase, chunks, scale).run(&mut random);
    let affordable = MOST_ROUTE_SLOTS / (fabric.routes.len() * best.1.max(1) as usize);
    for _ in 1..(MOST_TRANSFERS / transfers).min(affordable).min(MOST_ATTEMPTS) {
        if best.1 <= fewest || budget.is_spent() {
            break;
        }
        let next = Search::new(phase, chunks, scale).run(&mut random);
        best = std::cmp::min_by_key(best, next, |(_, slots)| *slots);
    }
    (
        Forest::of_chunks(chunks, best.0.iter().map(|routes| earliest_transfers(fabric, routes))),
        best.1,
    )
}

impl<'a> Search<'a> {
    fn new(phase: &'a Phase, chunks: u32, scale: Scale) -> Self {
        let (fabric, all) = (&phase.fabric, phase.demands.len() * chunks as usize);
        let none = FixedBitSet::with_capacity(all);
        let mut every = none.clone();
        every.insert_range(..);
        let mut search = Self {
            fabric,
            scale,
            held: vec![none; fabric.ranks()],
            wanted: vec![every; fabric.ranks()],
            arrivals: vec![vec![u32::MAX; all]; fabric.ranks()],
            source_rates: vec![vec![0.0; all]; fabric.ranks()],
            due: Vec::new(),
            busy_until: vec![0.0; fabric.links()],
            trees: vec![Vec::new(); all],
        };
        for chunk in 0..all {
            search.schedule_arrival(phase.demands[chunk / chunks as usize].source.rank, chunk, 0);
        }
        search
    }

    fn schedule_arrival(&mut self, rank: Rank, chunk: usize, slot: u32) {
        self.wanted[rank.index()].remove(chunk);
        self.arrivals[rank.index()][chunk] = slot;
        self.due.resize(self.due.len().max(slot as usize + 1), Vec::new());
        self.due[slot as usize].push((rank, chunk));
        for route in self.fabric.leaving(rank).iter().map(|&id| &self.fabric[id]) {
            self.source_rates[route.to.index()][chunk] += route.rate as f32;
        }
    }

    fn run(mut self, random: &mut Random) -> (Vec<Vec<RouteId>>, u32) {
        let fabric = self.fabric;
        let mut routes = fabric.route_ids().collect_vec();
        for slot in 0.. {
            for (rank, chunk) in
                self.due.get_mut(slot as usize).map(std::mem::take).unwrap_or_default()
            {
                self.held[rank.index()].insert(chunk);
            }
            routes.retain(|&id| !self.wanted[fabric[id].to.index()].is_clear());
            if routes.is_empty() {
                break;
            }
            // Faster routes choose first. Among equally fast routes, those with fewer chunks to
            // choose from go first.
            let choices = |id: RouteId| {
                let (from, to) = (fabric[id].from.index(), fabric[id].to.index());
                self.held[from].intersection_count(&self.wanted[to])
            };
            let open = routes.iter().filter(|&&id| self.has_room(id, slot));
            let mut open = open.map(|&id| (choices(id), id)).filter(|it| it.0 > 0).collect_vec();
            open.shuffle(random);
            open.sort_by_key(|&(choices, id)| (std::cmp::Reverse(fabric[id].rate as u64), choices));
            while !open.is_empty() {
                open.retain(|&(_, id)| self.has_room(id, slot) && self.send(id, slot, random));
            }
        }
        (self.trees, self.due.len() as u32 - 1)
    }

    fn has_room(&self, id: RouteId, slot: u32) -> bool {
        let mut busy = self.fabric[id].hops.iter().map(|hop| self.busy_until[hop.link.index()]);
        busy.all(|until| until < f64::from(slot + 1) - ROUNDING)
    }

    /// Sends a chunk over a route, and returns whether there was a suitable chunk.
    fn send(&mut self, id: RouteId, slot: u32, random: &mut Random) -> bool {
        let (fabric, Scale { slot_us, chunk_bytes }) = (self.fabric, self.scale);
        let route = &fabric[id];
        let until = |busy: &[f64], hop: &hocket_topology::Hop| {
            busy[hop.link.index()].max(slot.into()) + chunk_bytes * fabric.cost(hop) / slot_us
        };
        let sent = route.hops.iter().map(|hop| until(&self.busy_until, hop)).fold(0.0, f64::max);
        // A slot lasts at least the shortest latency, so latency is taken to overlap with sending.
        let landed = sent.max(f64::from(slot) + route.latency_us / slot_us);
        let arrival = ((landed - LATE_TOLERANCE).ceil() as u32).max(slot + 1);

        let (held, wanted) = (&self.held[route.from.index()], &self.wanted[route.to.index()]);
        let start = random.random_range(0..wanted.len());
        let candidates = both_from(held, wanted, start).take(MOST_COMPARED);
        let source_rates = &self.source_rates[route.to.index()];
        let rarity = |&chunk: &usize| (source_rates[chunk].to_bits(), self.trees[chunk].len());
        let Some(chunk) = candidates.min_by_key(rarity) else { return false };
        if arrival > slot + 1 && self.comes_sooner(route.to, chunk, slot, arrival) {
            return false;
        }
        for hop in &route.hops {
            self.busy_until[hop.link.index()] = until(&self.busy_until, hop);
        }
        self.trees[chunk].push(id);
        self.schedule_arrival(route.to, chunk, arrival);
        true
    }

    /// Whether another route could deliver a chunk before `arrival`, even if it first delivered
    /// everything else that the rank needs. If so, a slow link should stay idle.
    fn comes_sooner(&self, rank: Rank, chunk: usize, slot: u32, arrival: u32) -> bool {
        let Scale { slot_us, chunk_bytes } = self.scale;
        let backlog = self.wanted[rank.index()].count_ones(..) as f64 * chunk_bytes;
        self.fabric.entering(rank).iter().map(|&id| &self.fabric[id]).any(|route| {
            let start = self.arrivals[route.from.index()][chunk].max(slot);
            let slots = (backlog / route.rate).max(route.latency_us) / slot_us;
            f64::from(start) + slots.max(1.0) < f64::from(arrival - 1) + ROUNDING
        })
    }
}

/// Lists the members of both sets, starting near `start` and wrapping around.
fn both_from<'a>(
    one: &'a FixedBitSet,
    other: &'a FixedBitSet,
    start: usize,
) -> impl Iterator<Item = usize> {
    const BITS: usize = usize::BITS as usize;
    let (one, other, turn) = (one.as_slice(), other.as_slice(), (start % BITS) as u32);
    (start / BITS..one.len()).chain(0..start / BITS).flat_map(move |word| {
        let both = (one[word] & other[word]).rotate_right(turn);
        let rests = std::iter::successors(Some(both), |rest| Some(rest & rest.wrapping_sub(1)));
        let bits = rests.take_while(|&rest| rest != 0).map(usize::trailing_zeros);
        bits.map(move |bit| word * BITS + (bit + turn) as usize % BITS)
    })
}
