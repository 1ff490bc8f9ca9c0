//! The view of a topology that synthesis works with. A *fabric* lists the pairs of ranks that have
//! a route, and the links that each route uses.

use std::collections::VecDeque;
use std::ops::Index;

use hocket_plan::Rank;
use hocket_topology::{DeviceId, Hop, LinkId, Topology};
use itertools::Itertools;

use crate::Error;

/// The most ranks that an algorithm is synthesized for.
const MAX_RANKS: u32 = 1 << 14;
/// The most ordered pairs of ranks that may have a route.
pub const MAX_ROUTES: usize = 1 << 18;

/// The number of units into which a chunk is divided, so that a link's share of a chunk is a whole
/// number. It is divisible by every number of paths from 1 to 16.
pub const UNITS_PER_CHUNK: u64 = 720_720;

/// The approximate time that a signal and its wait add to a route's latency.
const SIGNAL_US: f64 = 1.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RouteId(pub u32);

impl RouteId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone)]
pub struct Route {
    pub from: Rank,
    pub to: Rank,
    pub hops: Vec<Hop>,
    pub latency_us: f64,
    /// The bytes that the route carries in a microsecond, if nothing else uses its links.
    pub rate: f64,
}

#[derive(Clone)]
pub struct Fabric<'a> {
    pub topology: &'a Topology,
    /// Whether every route points from its receiver to its sender. An algorithm that distributes
    /// data in the reversed fabric, when run backwards, reduces data in the real one.
    pub is_reversed: bool,
    pub routes: Vec<Route>,
    leaving: Vec<Vec<RouteId>>,
    entering: Vec<Vec<RouteId>>,
}

impl<'a> Fabric<'a> {
    pub fn new(topology: &'a Topology) -> Result<Self, Error> {
        let ranks = topology.ranks();
        if ranks > MAX_RANKS {
            return Err(Error(format!("synthesis takes at most {MAX_RANKS} ranks, not {ranks}")));
        }
        let pairs = |from| topology.neighbours(from).into_iter().map(move |to| (from, to));
        let pairs = (0..ranks).map(Rank).flat_map(pairs).take(MAX_ROUTES + 1).collect_vec();
        if pairs.len() > MAX_ROUTES {
            return Err(Error(format!(
                "synthesis takes at most {MAX_ROUTES} linked pairs of ranks"
            )));
        }
        let route = |(from, to)| {
            let hops = topology.route(from, to)?;
            let rates = hops
                .iter()
                .map(|hop| topology[hop.link].bandwidth.gigabytes_per_second() * 1e3 / hop.share);
            let rate = rates.fold(f64::INFINITY, f64::min);
            Some(Route { from, to, latency_us: topology.latency_us(&hops) + SIGNAL_US, hops, rate })
        };
        let routes = pairs.into_iter().filter_map(route).collect_vec();
        let mut leaving = vec![Vec::new(); ranks as usize];
        let mut entering = leaving.clone();
        for (id, route) in (0..).map(RouteId).zip(&routes) {
            leaving[route.from.index()].push(id);
            entering[route.to.index()].push(id);
        }
        let fabric = Self { topology, is_reversed: false, routes, leaving, entering };
        fabric.check_connected().map(|()| fabric)
    }

    /// Checks that routes connect all ranks. The topology's links do, but routes do not use every
    /// link.
    fn check_connected(&self) -> Result<(), Error> {
        for (is_towards, fault) in [(false, "from"), (true, "to")] {
            let steps = self.steps([Rank(0)], is_towards);
            let lost = steps.iter().positions(|&steps| steps == u32::MAX).join(", ");
            if !lost.is_empty() {
                return Err(Error(format!("ranks {lost} have no routes that lead {fault} rank 0")));
            }
        }
        Ok(())
    }

    pub fn reversed(mut self) -> Self {
        self.routes.iter_mut().for_each(|route| std::mem::swap(&mut route.from, &mut route.to));
        let (leaving, entering) = (self.entering, self.leaving);
        Self { is_reversed: !self.is_reversed, leaving, entering, ..self }
    }

    pub fn ranks(&self) -> usize {
        self.leaving.len()
    }

    pub fn links(&self) -> usize {
        self.topology.links().len()
    }

    pub fn route_ids(&self) -> impl Iterator<Item = RouteId> + Clone + use<> {
        (0..self.routes.len() as u32).map(RouteId)
    }

    pub fn leaving(&self, rank: Rank) -> &[RouteId] {
        &self.leaving[rank.index()]
    }

    pub fn entering(&self, rank: Rank) -> &[RouteId] {
        &self.entering[rank.index()]
    }

    /// The bytes that a link carries in a microsecond.
    pub fn rate(&self, link: LinkId) -> f64 {
        self.topology[link].bandwidth.gigabytes_per_second() * 1e3
    }

    /// The microseconds for which each byte of a route keeps one of its links busy.
    pub fn cost(&self, hop: &Hop) -> f64 {
        hop.share / self.rate(hop.link)
    }

    /// The devices at the start and the end of a link, in the fabric's direction.
    pub fn ends(&self, link: LinkId) -> [DeviceId; 2] {
        let link = &self.topology[link];
        if self.is_reversed { [link.to, link.from] } else { [link.from, link.to] }
    }

    /// For each rank, the fewest routes that lead to it from any of `starts`. With `is_towards`,
    /// the routes lead from the rank to `starts` instead.
    pub fn steps(&self, starts: impl IntoIterator<Item = Rank>, is_towards: bool) -> Vec<u32> {
        let mut steps = vec![u32::MAX; self.ranks()];
        let mut queue = VecDeque::from_iter(starts);
        queue.iter().for_each(|start| steps[start.index()] = 0);
        while let Some(at) = queue.pop_front() {
            for &route in if is_towards { self.entering(at) } else { self.leaving(at) } {
                let next = if is_towards { self[route].from } else { self[route].to };
                if steps[next.index()] == u32::MAX {
                    steps[next.index()] = steps[at.index()] + 1;
                    queue.push_back(next);
                }
            }
        }
        steps
    }
}

impl Index<RouteId> for Fabric<'_> {
    type Output = Route;

    fn index(&self, route: RouteId) -> &Route {
        &self.routes[route.index()]
    }
}
