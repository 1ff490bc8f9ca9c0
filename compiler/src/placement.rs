//! Decides where each value is stored and who moves it.
//!
//! A value gets one task on its rank, which reduces its operands or reads where it arrived, and
//! writes all the places that want it: outputs, peers and scratch. So "receive, reduce and send" is
//! one move, and a value that is only read where it already lies gets no task at all.

use std::collections::BTreeMap;

use hocket_plan::{Area, Direction, Kind, LaneId, Protocol, Rank, Target, Trace};
use itertools::Itertools;
use smallvec::{SmallVec, smallvec};

use crate::graph::{Graph, Source, ValueId};
use crate::tasks::{SpotId, Task, Tasks};

type Spots = SmallVec<[SpotId; 2]>;

pub fn place(graph: &Graph, trace: &Trace, target: &Target) -> Tasks {
    // Dense numbers, so that `lane 100` does not cost a hundred idle blocks.
    let used = graph.0.node_weights().map(|value| value.lane).dedup().unique().sorted();
    let lanes = used.zip((0..target.lanes.max(1)).cycle().map(LaneId)).collect();
    let mut placer = Placer {
        graph,
        trace,
        target,
        lanes,
        tasks: Tasks::default(),
        spot_of: vec![None; graph.0.node_count()],
    };
    graph.0.node_indices().for_each(|value| placer.place(value));
    placer.tasks
}

struct Placer<'a> {
    graph: &'a Graph,
    trace: &'a Trace,
    target: &'a Target,
    lanes: BTreeMap<LaneId, LaneId>,
    tasks: Tasks,
    /// Where a transfer can be read when it is placed, and then where any value's users read it.
    spot_of: Vec<Option<SpotId>>,
}

/// What becomes of a value.
#[derive(Default)]
struct Uses {
    reductions: usize,
    pulls: SmallVec<[ValueId; 2]>,
    /// Transfers that the value's own task writes.
    pushes: SmallVec<[ValueId; 2]>,
    /// Transfers that need a task of their own, because they belong to another lane.
    other_lanes: BTreeMap<LaneId, Vec<ValueId>>,
}

impl Placer<'_> {
    fn place(&mut self, id: ValueId) {
        let value = &self.graph.0[id];
        let uses = self.uses(id);
        let from: Spots = match value.source {
            Source::Input(chunk) => smallvec![self.tasks.add_spot(Area::Input, value.rank, chunk)],
            Source::Transfer(_) => smallvec![self.spot(id)],
            Source::Reduce => self.graph.operands(id).iter().map(|&id| self.spot(id)).collect(),
        };
        let arrival = (from.len() == 1).then(|| from[0]);
        let local = arrival.filter(|&spot| self.tasks[spot].place.rank == value.rank);
        let has_landed = local.is_some_and(|spot| self.tasks[spot].place.area == Area::Output);

        let outputs = value.outputs.iter().skip(has_landed.into());
        let mut to: Spots =
            outputs.map(|&chunk| self.tasks.add_spot(Area::Output, value.rank, chunk)).collect();
        if !uses.pulls.is_empty() {
            let mut stored = local.iter().chain(&to).copied();
            let exposed = stored.find(|&spot| self.can_pull(spot));
            let exposed = exposed.unwrap_or_else(|| self.add_scratch(id, &mut to));
            uses.pulls.iter().for_each(|pull| self.spot_of[pull.index()] = Some(exposed));
        }

        // A pulled value is read from the peer once: by its only user, or else into local memory.
        let later_reads = uses.reductions + uses.other_lanes.len();
        let is_read_once = later_reads == 1 && to.is_empty() && uses.pushes.is_empty();
        let home = local.or(arrival.filter(|_| is_read_once)).or(to.first().copied());
        let home = home.or_else(|| (later_reads > 0).then(|| self.add_scratch(id, &mut to)));
        self.spot_of[id.index()] = home;

        to.extend(uses.pushes.iter().map(|&push| self.land(push)));
        if !to.is_empty() {
            self.add_task(value.rank, id, from, to);
        }
        for pushes in uses.other_lanes.values() {
            let to = pushes.iter().map(|&push| self.land(push)).collect();
            self.add_task(value.rank, pushes[0], smallvec![self.spot(id)], to);
        }
    }

    fn spot(&self, value: ValueId) -> SpotId {
        self.spot_of[value.index()].expect("operands are placed before their users")
    }

    fn lane(&self, value: ValueId) -> LaneId {
        self.lanes[&self.graph.0[value].lane]
    }

    fn uses(&self, id: ValueId) -> Uses {
        let graph = &self.graph.0;
        let (reductions, mut transfers): (Vec<_>, Vec<_>) =
            self.graph.uses(id).partition(|&user| graph[user].source == Source::Reduce);
        // Every rank starts with its successor, so that no rank is written by all at once.
        transfers.sort_by_key(|&to| graph[to].rank.0.wrapping_sub(graph[id].rank.0));

        let mut uses = Uses { reductions: reductions.len(), ..Uses::default() };
        for &transfer in &transfers {
            match self.direction(id, transfer, transfers.len()) {
                Direction::Pull => uses.pulls.push(transfer),
                Direction::Push if self.lane(transfer) == self.lane(id) => {
                    uses.pushes.push(transfer)
                }
                Direction::Push => {
                    uses.other_lanes.entry(self.lane(transfer)).or_default().push(transfer);
                }
            }
        }
        uses
    }

    /// Without a hint, the direction that reads and writes the fewest bytes.
    fn direction(&self, value: ValueId, transfer: ValueId, fan_out: usize) -> Direction {
        let (value, transfer) = (&self.graph.0[value], &self.graph.0[transfer]);
        let Source::Transfer(hint) = transfer.source else { unreachable!("not a transfer") };
        if self.target.protocol != Protocol::Bulk {
            return Direction::Push;
        }
        let registered = self.target.registered;
        let can_read_directly = registered.input && matches!(value.source, Source::Input(_));
        let can_write_directly = registered.output && !transfer.outputs.is_empty();
        let pulls = match (can_read_directly, can_write_directly) {
            // One read can feed many writes. Where there is only one, pulling saves a fence.
            (true, true) => fan_out == 1 && value.outputs.is_empty(),
            (true, false) => true,
            (false, true) => false,
            (false, false) => fan_out > 1,
        };
        let cheapest = if pulls { Direction::Pull } else { Direction::Push };
        hint.or(self.target.direction).unwrap_or(cheapest)
    }

    fn can_pull(&self, spot: SpotId) -> bool {
        self.target.registered.exposes(self.tasks[spot].place.area)
    }

    fn add_scratch(&mut self, value: ValueId, to: &mut Spots) -> SpotId {
        to.push(self.tasks.add_spot(Area::Scratch, self.graph.0[value].rank, 0));
        to[to.len() - 1]
    }

    /// Makes the spot on the receiver that a pushed transfer is written to.
    fn land(&mut self, transfer: ValueId) -> SpotId {
        let value = &self.graph.0[transfer];
        let is_direct = self.target.protocol == Protocol::Bulk && self.target.registered.output;
        let spot = match value.outputs.first() {
            Some(&chunk) if is_direct => self.tasks.add_spot(Area::Output, value.rank, chunk),
            _ => self.tasks.add_spot(self.target.protocol.area(), value.rank, 0),
        };
        self.spot_of[transfer.index()] = Some(spot);
        spot
    }

    /// Adds a task on `rank` with the lane and the origin of the value `id`.
    fn add_task(&mut self, rank: Rank, id: ValueId, from: Spots, to: Spots) {
        let (value, collective) = (&self.graph.0[id], &self.trace.collective);
        let completes = value.source == Source::Reduce
            && value.inputs == collective.ranks
            && collective.kind().is_some_and(Kind::reduces);
        let (lane, piece, origin) = (self.lane(id), value.piece, value.origin);
        self.tasks.add(Task { rank, lane, level: 0, from, to, piece, completes, origin });
    }
}
