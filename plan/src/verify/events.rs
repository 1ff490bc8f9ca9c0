//! A schedule's steps and chunks under dense numbers, for the proofs' tables.

use std::ops::Range;

use strum::VariantArray;

use crate::{Area, Lane, LaneId, Move, Origin, Place, Rank, Schedule, SignalKind, Step, Wait};

/// A step among all steps of the schedule. Those of one lane are consecutive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Event(pub u32);

impl Event {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

pub(super) struct LaneInfo<'a> {
    pub rank: Rank,
    pub id: LaneId,
    pub lane: &'a Lane,
    pub events: Range<u32>,
}

pub(super) struct Events<'a> {
    pub schedule: &'a Schedule,
    /// All ranks' lanes, rank after rank.
    pub lanes: Vec<LaneInfo<'a>>,
    first_lane_of_rank: Vec<usize>,
    steps: Vec<(u32, &'a Step)>,
    /// Where each area starts among one rank's cells, and their number at the end.
    area_starts: Vec<usize>,
}

impl<'a> Events<'a> {
    pub fn new(schedule: &'a Schedule) -> Self {
        let (mut lanes, mut first_lane_of_rank, mut steps) = (Vec::new(), Vec::new(), Vec::new());
        for (rank, id, lane) in schedule.lanes() {
            if id == LaneId(0) {
                first_lane_of_rank.push(lanes.len());
            }
            let first = steps.len() as u32;
            steps.extend(lane.steps.iter().map(|step| (lanes.len() as u32, step)));
            lanes.push(LaneInfo { rank, id, lane, events: first..steps.len() as u32 });
        }
        first_lane_of_rank.push(lanes.len());
        let mut area_starts = vec![0];
        for &area in Area::VARIANTS {
            area_starts.push(area_starts[area as usize] + schedule.chunks(area) as usize);
        }
        Self { schedule, lanes, first_lane_of_rank, steps, area_starts }
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = Event> + use<> {
        (0..self.steps.len() as u32).map(Event)
    }

    pub fn step(&self, event: Event) -> &'a Step {
        self.steps[event.index()].1
    }

    /// The position of the event's lane in `lanes`.
    pub fn lane_index(&self, event: Event) -> usize {
        self.steps[event.index()].0 as usize
    }

    pub fn lane(&self, event: Event) -> &LaneInfo<'a> {
        &self.lanes[self.lane_index(event)]
    }

    pub fn lanes_of(&self, rank: Rank) -> Range<usize> {
        self.first_lane_of_rank[rank.index()]..self.first_lane_of_rank[rank.index() + 1]
    }

    pub fn target(&self, wait: &Wait) -> Event {
        let lane = &self.lanes[self.first_lane_of_rank[wait.rank.index()] + wait.lane.index()];
        Event(lane.events.start + wait.step.0)
    }

    /// The signal that `wait`, made by `waiter`, is answered with.
    pub fn answer(&self, waiter: Rank, wait: &Wait) -> Option<SignalKind> {
        let signals = &self.step(self.target(wait)).signals;
        let kind = signals[signals.binary_search_by_key(&waiter, |signal| signal.to).ok()?].kind;
        (wait.credit || kind != SignalKind::Credit).then_some(kind)
    }

    pub fn cells(&self) -> usize {
        self.schedule.ranks.len() * self.area_starts[Area::VARIANTS.len()]
    }

    pub fn cell(&self, place: Place) -> usize {
        place.rank.index() * self.area_starts[Area::VARIANTS.len()]
            + self.area_starts[place.area as usize]
            + place.chunk as usize
    }

    /// The input chunk that an in-place call would overwrite by writing `place`.
    pub fn input_under(&self, place: Place) -> Option<Place> {
        let Schedule { collective, pieces, in_place, .. } = self.schedule;
        let aliases = *in_place && place.area == Area::Output;
        let chunk = aliases.then(|| collective.input_under(place.rank, place.chunk, *pieces))??;
        Some(Place { area: Area::Input, chunk, ..place })
    }

    pub fn origin(&self, one: &Move) -> &'a Origin {
        &self.schedule.origins[one.origin.index()]
    }

    /// Such as "rank 2 (lane 0, step 3, ring.coll:9)".
    pub fn describe(&self, event: Event, one: Option<&Move>) -> String {
        let LaneInfo { rank, id, events, .. } = self.lane(event);
        let one = one.or(self.step(event).moves.first());
        let line = one.map(|one| format!(", {}", self.origin(one))).unwrap_or_default();
        format!("rank {rank} (lane {id}, step {}{line})", event.0 - events.start)
    }
}
