//! Numbers a schedule's steps and chunks densely, so that the proofs can keep their state in
//! arrays. A numbered step is an *event*, and a numbered chunk is a *cell*. Only those of
//! the representatives are numbered.

use std::ops::Range;

use itertools::Itertools;
use rayon::prelude::*;

use crate::{
    Action, Area, Image, Lane, LaneId, Move, Origin, Place, Rank, Schedule, SignalKind, Step, Wait,
};

/// The number of a step among the steps of all representatives. The steps of one lane are
/// consecutive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Event(pub u32);

impl Event {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A wait, with the step that it waits for and that step's signal looked up.
#[derive(Clone, Copy)]
pub(super) struct ResolvedWait {
    pub target: Image<Event>,
    pub credit: bool,
    /// The kind of signal that the wait receives, or `None` if the target sends no suitable signal.
    pub signal: Option<SignalKind>,
}

pub(super) struct LaneInfo<'a> {
    pub rank: Rank,
    pub id: LaneId,
    pub lane: &'a Lane,
    pub events: Range<u32>,
    /// The waits of all steps in order, followed by the closing waits.
    waits: Vec<ResolvedWait>,
    wait_starts: Vec<u32>,
}

pub(super) struct Events<'a> {
    pub schedule: &'a Schedule,
    pub action: Action,
    /// The lanes of all representatives, in order of rank.
    pub lanes: Vec<LaneInfo<'a>>,
    first_lane_of_rank: Vec<usize>,
    lane_of_event: Vec<u32>,
    /// For each representative, the cell at which each area starts. A last item holds the end.
    area_starts: Vec<[u32; AREAS + 1]>,
}

const AREAS: usize = <Area as strum::VariantArray>::VARIANTS.len();

/// A number of chunks for each area.
pub(super) type Extents = [u32; AREAS];

impl<'a> LaneInfo<'a> {
    fn new(
        schedule: &Schedule,
        firsts: &[Vec<u32>],
        rank: Rank,
        id: LaneId,
        lane: &'a Lane,
    ) -> Self {
        let resolve = |wait: &Wait| {
            let (symmetry, other_lane) = (&schedule.symmetry, wait.lane.index());
            let (other, shift) = (symmetry.position(wait.rank), symmetry.split(wait.rank).shift);
            let signals = &schedule.ranks[other][other_lane].steps[wait.step.index()].signals;
            let waiter = symmetry.rank(rank, symmetry.inverse(shift));
            let own = signals.binary_search_by_key(&waiter, |signal| signal.to).ok();
            let kind = own.map(|at| signals[at].kind);
            ResolvedWait {
                target: Image { of: Event(firsts[other][other_lane] + wait.step.0), shift },
                credit: wait.credit,
                signal: kind.filter(|&kind| wait.credit || kind != SignalKind::Credit),
            }
        };
        let (mut waits, mut wait_starts) = (Vec::new(), vec![0]);
        for step in &lane.steps {
            waits.extend(step.waits.iter().map(resolve));
            wait_starts.push(waits.len() as u32);
        }
        waits.extend(lane.closing.iter().map(resolve));
        waits.shrink_to_fit();
        let first = firsts[schedule.symmetry.position(rank)][id.index()];
        let events = first..first + lane.steps.len() as u32;
        Self { rank, id, lane, events, waits, wait_starts }
    }

    /// Returns all waits of the lane, with the closing waits last.
    pub fn waits(&self) -> &[ResolvedWait] {
        &self.waits
    }

    pub fn closing(&self) -> &[ResolvedWait] {
        &self.waits[self.waits.len() - self.lane.closing.len()..]
    }
}

impl<'a> Events<'a> {
    pub fn new(schedule: &'a Schedule, extents: Vec<Extents>) -> Self {
        let (mut first_lane_of_rank, mut lane_of_event) = (Vec::new(), Vec::new());
        let mut firsts = vec![Vec::new(); schedule.ranks.len()];
        let lanes: Vec<_> = schedule.lanes().collect();
        for (index, &(rank, id, lane)) in lanes.iter().enumerate() {
            if id == LaneId(0) {
                first_lane_of_rank.push(index);
            }
            firsts[schedule.symmetry.position(rank)].push(lane_of_event.len() as u32);
            lane_of_event.resize(lane_of_event.len() + lane.steps.len(), index as u32);
        }
        first_lane_of_rank.push(lanes.len());
        let info = |(rank, id, lane)| LaneInfo::new(schedule, &firsts, rank, id, lane);
        let lanes = lanes.into_par_iter().map(info).collect();
        let mut end = 0;
        let starts = |extents: Extents| {
            let mut starts = [end; AREAS + 1];
            for (area, extent) in extents.into_iter().enumerate() {
                end += extent;
                starts[area + 1] = end;
            }
            starts
        };
        let (action, area_starts) = (schedule.action(), extents.into_iter().map(starts).collect());
        Self { schedule, action, lanes, first_lane_of_rank, lane_of_event, area_starts }
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = Event> + use<> {
        (0..self.lane_of_event.len() as u32).map(Event)
    }

    pub fn step(&self, event: Event) -> &'a Step {
        let info = self.lane(event);
        &info.lane.steps[(event.0 - info.events.start) as usize]
    }

    /// The waits of a step.
    pub fn waits(&self, event: Event) -> &[ResolvedWait] {
        let LaneInfo { events, waits, wait_starts, .. } = self.lane(event);
        let step = (event.0 - events.start) as usize;
        &waits[wait_starts[step] as usize..wait_starts[step + 1] as usize]
    }

    /// Returns the events in `order` whose lane is `wanted`, each with its waits and moves.
    pub fn walk(
        &self,
        order: &[Event],
        wanted: impl Fn(usize) -> bool,
    ) -> impl Iterator<Item = (Event, &[ResolvedWait], &'a [Move])> {
        // Consecutive events are often in different lanes. Looking up many steps at once lets their
        // cache misses overlap.
        order.chunks(256).flat_map(move |some| {
            let some = some.iter().filter(|&&event| wanted(self.lane_index(event)));
            some.map(|&event| (event, self.waits(event), &self.step(event).moves[..])).collect_vec()
        })
    }

    /// The position of the event's lane in `lanes`.
    pub fn lane_index(&self, event: Event) -> usize {
        self.lane_of_event[event.index()] as usize
    }

    pub fn lane(&self, event: Event) -> &LaneInfo<'a> {
        &self.lanes[self.lane_index(event)]
    }

    /// The rank on which an event runs.
    pub fn rank(&self, event: Image<Event>) -> Rank {
        self.action.rank(self.lane(event.of).rank, event.shift)
    }

    /// Returns the positions in `lanes` of the lanes of the representative of `rank`.
    pub fn lanes_of(&self, rank: Rank) -> Range<usize> {
        let position = self.action.position(rank);
        self.first_lane_of_rank[position]..self.first_lane_of_rank[position + 1]
    }

    pub fn cells(&self) -> usize {
        self.cells_of(&(0..self.area_starts.len() as u32)).end
    }

    /// Returns the numbers of all cells of the representatives at `positions`.
    pub fn cells_of(&self, positions: &Range<u32>) -> Range<usize> {
        let end_of = |count: u32| match count.checked_sub(1) {
            Some(last) => self.area_starts[last as usize][AREAS] as usize,
            None => 0,
        };
        end_of(positions.start)..end_of(positions.end)
    }

    /// Returns the cell of a place on a representative.
    pub fn cell(&self, place: Place) -> usize {
        let start = self.area_starts[self.action.position(place.rank)][place.area as usize];
        (start + place.chunk) as usize
    }

    /// Returns the place of a cell that is part of an input.
    pub fn input_place(&self, cell: usize) -> Place {
        let position = self.area_starts.partition_point(|starts| starts[AREAS] as usize <= cell);
        let chunk = cell as u32 - self.area_starts[position][Area::Input as usize];
        Place { area: Area::Input, rank: self.action.representative(position), chunk }
    }

    /// Returns the cell of which any place is an image.
    pub fn locate(&self, place: Place) -> Image<usize> {
        let Image { of, shift } = self.action.split_place(place);
        Image { of: self.cell(of), shift }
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

    /// Names a step for a message, as in "rank 2 (lane 0, step 3, ring.coll:9)".
    pub fn describe(&self, event: impl Into<Image<Event>>, one: Option<&Move>) -> String {
        let image = event.into();
        let (rank, LaneInfo { id, events, .. }) = (self.rank(image), self.lane(image.of));
        let one = one.or(self.step(image.of).moves.first());
        let lines = one.map(|one| Origin::describe(&self.schedule.origins, one.origins()));
        let line = lines.map(|lines| format!(", {lines}")).unwrap_or_default();
        format!("rank {rank} (lane {id}, step {}{line})", image.of.0 - events.start)
    }
}
