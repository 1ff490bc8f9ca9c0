//! Decides, for placement, which rank makes each transfer and in which lane.
//!
//! These decisions depend only on the graph. Another thread can therefore make them for later
//! values while earlier values are being placed.

use std::collections::BTreeMap;
use std::ops::Range;

use hocket_plan::{Direction, LaneId, Protocol, Target};

use crate::graph::{Graph, Source, ValueId, ValueRef};

/// How a transfer is made.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Method {
    Pull,
    Push,
    OtherLane(LaneId),
    Put(LaneId),
    Message,
    Get,
}

#[derive(Clone, Copy)]
pub struct Transfer {
    pub id: ValueRef,
    method: Method,
}

/// Splits pushes or puts, which are sorted by their method, into one list for each lane.
pub fn by_lane(transfers: &[Transfer]) -> impl Iterator<Item = &[Transfer]> {
    transfers.chunk_by(|a, b| a.method == b.method)
}

/// The users of one value, grouped by the way in which they get it.
pub struct Uses<'a> {
    /// The number of times that the value is an operand of a reduction or of a formula.
    pub reductions: usize,
    /// Transfers that a receiver in the same domain reads.
    pub pulls: &'a [Transfer],
    /// Transfers that the value's own task writes.
    pub pushes: &'a [Transfer],
    /// Transfers that need a task of their own, because they belong to another lane.
    pub other_lanes: &'a [Transfer],
    /// Transfers to other domains that are not part of a message.
    pub puts: &'a [Transfer],
    /// Transfers to other domains that are part of a message.
    pub messages: &'a [Transfer],
    /// Transfers that a receiver in another domain reads.
    pub gets: &'a [Transfer],
}

/// The [`Uses`] of a range of values, stored compactly.
#[derive(Default)]
pub struct UseTable {
    /// Each value, with the numbers of its reductions and its transfers.
    values: Vec<(ValueId, u32, u32)>,
    /// The transfers of all values. Those of one value are consecutive, and sorted by their method.
    transfers: Vec<Transfer>,
}

impl UseTable {
    pub fn iter(&self) -> impl Iterator<Item = (ValueId, Uses<'_>)> {
        let mut rest = &self.transfers[..];
        self.values.iter().map(move |&(id, reductions, transfers)| {
            let mut own = rest.split_off(..transfers as usize).unwrap_or_default();
            let mut take = |wanted: fn(Method) -> bool| {
                let count = own.iter().take_while(|transfer| wanted(transfer.method)).count();
                own.split_off(..count).unwrap_or_default()
            };
            let uses = Uses {
                reductions: reductions as usize,
                pulls: take(|method| method == Method::Pull),
                pushes: take(|method| method == Method::Push),
                other_lanes: take(|method| matches!(method, Method::OtherLane(_))),
                puts: take(|method| matches!(method, Method::Put(_))),
                messages: take(|method| method == Method::Message),
                gets: take(|method| method == Method::Get),
            };
            (id, uses)
        })
    }
}

pub struct UseAnalysis<'a> {
    graph: &'a Graph,
    target: &'a Target,
    lanes: BTreeMap<LaneId, LaneId>,
}

impl<'a> UseAnalysis<'a> {
    pub fn new(graph: &'a Graph, target: &'a Target) -> Self {
        // Lanes are numbered densely, so that `lane 100` does not cost a hundred idle blocks. Lanes
        // beyond the target's limit are merged into the earlier ones.
        let numbers = (0..target.lanes.max(1)).cycle().map(LaneId);
        Self { graph, target, lanes: graph.lanes().into_iter().zip(numbers).collect() }
    }

    pub fn lane(&self, value: ValueRef) -> LaneId {
        self.lanes[&self.graph.lane(value)]
    }

    pub fn analyse(&self, ids: Range<usize>) -> UseTable {
        let (graph, mut table) = (self.graph, UseTable::default());
        for id in graph.ids_in(ids) {
            let (first, mut reductions) = (table.transfers.len(), 0);
            for user in graph.uses(id) {
                match graph[user.of].is_computed() {
                    true => reductions += 1,
                    false => table.transfers.push(Transfer { id: user, method: Method::Push }),
                }
            }
            let own = &mut table.transfers[first..];
            let fan_out = own.len();
            own.iter_mut()
                .for_each(|transfer| transfer.method = self.method(id, transfer.id, fan_out));
            // Each rank writes to the next higher rank first, so that not all ranks write to the
            // same peer at the same time.
            own.sort_by_key(|to| (to.method, graph.rank(to.id).0.wrapping_sub(graph[id].rank.0)));
            table.values.push((id, reductions, fan_out as u32));
        }
        table
    }

    fn method(&self, value: ValueId, transfer: ValueRef, fan_out: usize) -> Method {
        let (graph, lane) = (self.graph, self.lane(transfer));
        let is_remote = self.target.domains.separates(graph[value].rank, graph.rank(transfer));
        match self.direction(value, transfer.of, is_remote, fan_out) {
            Direction::Pull if is_remote => Method::Get,
            Direction::Pull => Method::Pull,
            Direction::Push if graph.message(transfer.of).is_some() => Method::Message,
            Direction::Push if is_remote => Method::Put(lane),
            Direction::Push if lane == self.lane(value.into()) => Method::Push,
            Direction::Push => Method::OtherLane(lane),
        }
    }

    /// Chooses whether a transfer is pushed or pulled. If neither a hint nor the target decides,
    /// the choice is the direction that reads and writes the fewest bytes.
    fn direction(
        &self,
        value: ValueId,
        transfer: ValueId,
        is_remote: bool,
        fan_out: usize,
    ) -> Direction {
        // Packets and lines can only be pushed. Data is also pushed if some ranks have no link,
        // because the ranks that pull from a slot and the ranks that push to it wait for each
        // other, and would need links between them.
        let is_flagged = self.target.protocol != Protocol::Bulk;
        if is_flagged && self.graph.multicast(transfer).is_none() || self.target.gaps().is_some() {
            return Direction::Push;
        }
        let (value, transfer) = (&self.graph[value], &self.graph[transfer]);
        let Source::Transfer { direction: hint, .. } = transfer.source else {
            unreachable!("not a transfer")
        };
        let registered = self.target.registered;
        let can_read_directly = registered.input && matches!(value.source, Source::Input(_));
        let can_write_directly = registered.output && !transfer.outputs.is_empty();
        let pulls = match (can_read_directly, can_write_directly) {
            // A push can write to many receivers from one read. With only one destination, a pull
            // is better because it saves a fence.
            (true, true) => fan_out == 1 && value.outputs.is_empty(),
            (true, false) => true,
            (false, true) => false,
            (false, false) => fan_out > 1,
        };
        // A get takes a round trip over the network, so a put is always the default there.
        let cheapest = if pulls && !is_remote { Direction::Pull } else { Direction::Push };
        hint.or(self.target.direction).unwrap_or(cheapest)
    }
}
