//! Decides whether an event of one lane is certain to happen before an event of another.
//!
//! Most such orders follow from one of the later lane's own waits, and are looked up in a table.
//! The others are found by a search backwards along waits, which never goes further back than the
//! earlier event. Unlike vector clocks, neither method spends anything on ranks that a lane does
//! not communicate with.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use super::events::{Event, Events, ResolvedWait};
use super::order::Order;
use crate::{Image, Rank, Shift, SignalKind};

/// An event as it runs in one tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct EventInTile {
    pub tile: u32,
    pub event: Event,
}

/// An event of any rank as it runs in one tile.
pub(super) type Moment = Image<EventInTile>;

/// What has to be guaranteed about an earlier event.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Need {
    /// The event's reads have finished.
    Finished,
    /// The event's writes are visible.
    Published,
    /// The event's puts to this rank have arrived. Only a signal directly to that rank proves this.
    Delivered(Rank),
}

/// What one lane knows about another: the other lane's latest event that is finished, the latest
/// that is published, and the latest that is delivered to this lane's rank.
type Known = [Option<EventInTile>; 3];

#[derive(Clone)]
pub(super) struct HappensBefore<'a> {
    events: &'a Events<'a>,
    order: &'a Order,
    /// For each lane of a representative, what it knows about each other lane.
    known: Vec<FxHashMap<Image<u32>, Known>>,
    /// The buffers of the search, which are reused from one search to the next.
    queue: VecDeque<Moment>,
    seen: FxHashSet<Moment>,
}

impl<'a> HappensBefore<'a> {
    pub fn new(events: &'a Events<'a>, order: &'a Order) -> Self {
        let (queue, seen) = Default::default();
        Self { events, order, known: vec![FxHashMap::default(); events.lanes.len()], queue, seen }
    }

    /// Records that `lane` has passed `waits` in `tile`. Each lane's waits must be recorded in
    /// order.
    pub fn pass(&mut self, lane: usize, tile: u32, waits: &[ResolvedWait]) {
        for wait in waits {
            if let Some(moment) = self.awaited(tile, wait, Shift::NONE) {
                let needs_met = if wait.signal == Some(SignalKind::Data) { 3 } else { 1 };
                for latest in &mut self.about(lane, moment)[..needs_met] {
                    *latest = Some(moment.of).max(*latest);
                }
            }
        }
    }

    /// Advances all that is known by `tiles` tiles. This is sound because every tile makes the same
    /// waits.
    pub fn skip_tiles(&mut self, tiles: u32) {
        let moments = self.known.iter_mut().flat_map(|lane| lane.values_mut()).flatten().flatten();
        moments.for_each(|moment| moment.tile += tiles);
    }

    /// Whether `need` holds for `earlier` before the moves of `now` start. The waits of `now` must
    /// have been recorded.
    pub fn precedes(&mut self, earlier: Moment, now: Moment, need: Need) -> bool {
        // The question is shifted so that it is about a representative's lane.
        let (action, back) = (&self.events.action, self.events.action.inverse(now.shift));
        let (earlier, now) = (action.shifted(earlier, back), Image::from(now.of));
        let need = match need {
            Need::Delivered(to) => Need::Delivered(action.rank(to, back)),
            other => other,
        };
        let lane = self.events.lane_index(now.of.event);
        if self.lane_of(now) == self.lane_of(earlier) {
            return earlier < now;
        }
        let column = self.column(lane, need);
        if column.is_some_and(|column| self.about(lane, earlier)[column] >= Some(earlier.of)) {
            return true;
        }
        let found = self.search(earlier, need, [now]);
        if let Some(column) = column.filter(|_| found) {
            self.about(lane, earlier)[column] = Some(earlier.of);
        }
        found
    }

    /// Whether `need` holds for `earlier` before `lane` ends a call of one tile. All waits of the
    /// lane must have been recorded.
    pub fn precedes_end(&mut self, earlier: Moment, lane: usize, need: Need) -> bool {
        let column = self.column(lane, need);
        if column.is_some_and(|column| self.about(lane, earlier)[column] >= Some(earlier.of)) {
            return true;
        }
        let info = &self.events.lanes[lane];
        let last = info.events.clone().last();
        let last = last.map(|event| EventInTile { tile: 0, event: Event(event) }.into());
        let (closing, waiter) = (info.closing().iter(), Image::from(lane as u32));
        let closing = closing.filter_map(|wait| self.follow(waiter, 0, wait, need, earlier));
        self.search(earlier, need, closing.chain(last).collect::<Vec<_>>())
    }

    /// Returns what `lane` knows about the lane that `moment` belongs to.
    fn about(&mut self, lane: usize, moment: Moment) -> &mut Known {
        let other = self.lane_of(moment);
        self.known[lane].entry(other).or_default()
    }

    fn lane_of(&self, moment: Moment) -> Image<u32> {
        Image { of: self.events.lane_index(moment.of.event) as u32, shift: moment.shift }
    }

    /// Returns the position in a [`Known`] of `lane` that answers `need`, if any position does.
    fn column(&self, lane: usize, need: Need) -> Option<usize> {
        match need {
            Need::Finished => Some(0),
            Need::Published => Some(1),
            Need::Delivered(to) => (to == self.events.lanes[lane].rank).then_some(2),
        }
    }

    /// Returns the event that the image of `wait` under `shift` waits for in `tile`.
    fn awaited(&self, tile: u32, wait: &ResolvedWait, shift: Shift) -> Option<Moment> {
        let lag = if wait.credit { self.events.schedule.scratch.depth } else { 0 };
        let Image { of: event, shift } = self.events.action.shifted(wait.target, shift);
        Some(Image { of: EventInTile { tile: tile.checked_sub(lag)?, event }, shift })
    }

    /// Returns the event that a wait of `lane` in `tile` waits for, if the wait's signal is strong
    /// enough for `need`.
    fn follow(
        &self,
        lane: Image<u32>,
        tile: u32,
        wait: &ResolvedWait,
        need: Need,
        goal: Moment,
    ) -> Option<Moment> {
        self.awaited(tile, wait, lane.shift).filter(|&awaited| match need {
            Need::Finished => true,
            _ if wait.signal != Some(SignalKind::Data) => false,
            Need::Published => true,
            Need::Delivered(to) => {
                let representative = self.events.lanes[lane.of as usize].rank;
                self.lane_of(goal) != self.lane_of(awaited)
                    || to == self.events.action.rank(representative, lane.shift)
            }
        })
    }

    /// Whether a chain of waits and program order leads from `earlier`, or from a later event of
    /// the same lane, to one of `starts`.
    fn search(
        &mut self,
        earlier: Moment,
        need: Need,
        starts: impl IntoIterator<Item = Moment>,
    ) -> bool {
        let (events, order) = (self.events, self.order);
        let time = |moment: Moment| (moment.of.tile, order.depth[moment.of.event.index()]);
        let goal = self.lane_of(earlier);
        // Clearing a set takes time in proportion to its capacity. The set is shrunk so that one
        // long search does not slow down all later searches.
        self.seen.clear();
        self.seen.shrink_to(256);
        self.queue.clear();
        self.queue.extend(starts);
        while let Some(moment) = self.queue.pop_front() {
            if time(moment) < time(earlier) || !self.seen.insert(moment) {
                continue;
            }
            let (EventInTile { tile, event }, lane) = (moment.of, self.lane_of(moment));
            if lane == goal {
                return true;
            }
            for wait in events.waits(event) {
                if let Some(before) = self.follow(lane, tile, wait, need, earlier) {
                    self.queue.push_back(before);
                }
            }
            let steps = &events.lanes[lane.of as usize].events;
            let previous = match event.0 > steps.start {
                true => Some((tile, event.0 - 1)),
                false => tile.checked_sub(1).map(|tile| (tile, steps.end - 1)),
            };
            let previous = previous.map(|(tile, event)| EventInTile { tile, event: Event(event) });
            self.queue.extend(previous.map(|of| Image { of, ..moment }));
        }
        false
    }
}
