//! Proves that the schedule cannot deadlock, by finding an order in which all steps of a tile can
//! run. If there is no such order, it reports a cycle of steps that wait for each other.
//!
//! Credits are ignored, because a credit comes from an earlier tile and so cannot close a cycle. A
//! step is assumed to do nothing until all its packets have arrived, which is the worst that a
//! kernel can do.
//!
//! All images of a step are run together. If a step depends on an image of itself, then following
//! that dependency again and again comes back to the step, so the ranks really do deadlock.

use std::iter::successors;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::events::{Event, Events};
use super::finding::{Findings, Proof};
use crate::{Area, Image, Place};

pub(super) struct Order {
    /// All events, each after the events that it depends on.
    pub events: Vec<Event>,
    /// For each event, the number of events in the longest chain that leads up to it.
    pub depth: Vec<u32>,
    /// The only step that writes each place of packets or lines on a representative.
    pub sender: Senders,
}

type Senders = FxHashMap<Place, Image<Event>>;

/// For each representative, the [depth](Order::depth) of each step, in the order of the lanes.
pub(super) type Rounds = Vec<Vec<u32>>;

pub(super) fn find(events: &Events, findings: &mut Findings) -> Order {
    check_signals(events, findings);
    let mut sender = FxHashMap::default();
    if [Area::Packets, Area::Lines].iter().any(|&area| events.schedule.chunks(area) > 0) {
        sender = senders(events, findings);
        check_packets(events, &sender, findings);
    }
    let mut order = Order { events: Vec::new(), depth: vec![u32::MAX; events.all().len()], sender };
    if findings.is_empty() {
        order.run(events);
        order.report_deadlock(events, findings);
    }
    order
}

fn senders(events: &Events, findings: &mut Findings) -> Senders {
    let mut sender = FxHashMap::default();
    for event in events.all() {
        for one in &events.step(event).moves {
            for &place in one.to.iter().filter(|place| place.area.is_flagged()) {
                let Image { of: place, shift } = events.action.split_place(place);
                let event = events.action.unshifted(event.into(), shift);
                if let Some(other) = sender.insert(place, event) {
                    let message = format!(
                        "{} and {} both write {place}, whose flags cannot tell them apart",
                        events.describe(other, None),
                        events.describe(event, Some(one)),
                    );
                    findings.add(Proof::Race, Some(events.origin(one)), message);
                }
            }
        }
    }
    sender
}

fn check_signals(events: &Events, findings: &mut Findings) {
    for lane in &events.lanes {
        for wait in lane.waits().iter().filter(|wait| wait.signal.is_none()) {
            let signaller = events.describe(wait.target, None);
            let message =
                format!("rank {} waits for {signaller}, which does not signal it", lane.rank);
            findings.add(Proof::Progress, None, message);
        }
    }
}

fn check_packets(events: &Events, sender: &Senders, findings: &mut Findings) {
    for lane in &events.lanes {
        for one in lane.lane.steps.iter().flat_map(|step| &step.moves) {
            let unsent = |place: &&Place| place.area.is_flagged() && !sender.contains_key(place);
            for place in one.from.iter().filter(unsent) {
                let origin = events.origin(one);
                let message = format!(
                    "rank {} waits at {origin} for {place}, which nothing writes",
                    lane.rank
                );
                findings.add(Proof::Progress, Some(origin), message);
            }
        }
    }
}

impl Order {
    /// Returns the rounds in which the copy engines can run the steps, or `None` if the schedule
    /// reduces or uses packets, lines or a network.
    pub fn rounds(&self, events: &Events) -> Option<Rounds> {
        let mut moves = events.all().flat_map(|event| &events.step(event).moves);
        let is_bare = self.sender.is_empty() && events.schedule.domains.is_whole();
        (is_bare && !events.schedule.is_typed() && moves.all(|one| one.from.len() == 1))
            .then_some(())?;
        let mut of_step = vec![Vec::new(); events.schedule.ranks.len()];
        events.all().for_each(|event| {
            let position = events.action.position(events.lane(event).rank);
            of_step[position].push(self.depth[event.index()])
        });
        Some(of_step)
    }

    /// Returns the events that `event` waits for, by a signal or by polling flags.
    fn needs(
        &self,
        events: &Events,
        event: Event,
    ) -> impl DoubleEndedIterator<Item = Image<Event>> {
        let waits = events.waits(event).iter().filter(|wait| !wait.credit).map(|wait| wait.target);
        let moves = if self.sender.is_empty() { &[] } else { &events.step(event).moves[..] };
        let packets = moves.iter().flat_map(|one| &one.from).filter(|at| at.area.is_flagged());
        waits.chain(packets.map(|place| self.sender[place]))
    }

    fn unmet_dependency(&self, events: &Events, event: Event) -> Option<Image<Event>> {
        // The last dependency is the likeliest to run last. Blocking on that one saves checking
        // this step again after each of the others.
        self.needs(events, event).rfind(|other| !self.has_run(other.of))
    }

    fn has_run(&self, event: Event) -> bool {
        self.depth[event.index()] != u32::MAX
    }

    /// Runs all steps that can run. It always continues with the lane that was unblocked last,
    /// which gives an order in which the later proofs use the cache well.
    fn run(&mut self, events: &Events) {
        let busy = events.lanes.iter().rev().filter(|lane| !lane.events.is_empty());
        let mut ready: Vec<Event> = busy.map(|lane| Event(lane.events.start)).collect();
        let mut blocked: FxHashMap<Event, SmallVec<[Event; 8]>> = FxHashMap::default();
        while let Some(event) = ready.pop() {
            if let Some(unmet_dependency) = self.unmet_dependency(events, event) {
                blocked.entry(unmet_dependency.of).or_default().push(event);
                continue;
            }
            let lane = &events.lane(event).events;
            let previous = (lane.start..event.0).next_back().map(Event);
            let before = self.needs(events, event).map(|other| other.of).chain(previous);
            let depth = before.map(|other| self.depth[other.index()] + 1).fold(0, u32::max);
            self.depth[event.index()] = depth;
            self.events.push(event);
            ready.extend(blocked.remove(&event).into_iter().flatten());
            if event.0 + 1 < lane.end {
                ready.push(Event(event.0 + 1));
            }
        }
    }

    fn report_deadlock(&self, events: &Events, findings: &mut Findings) {
        let head_of_lane = |event| {
            let mut lane = events.lane(event).events.clone().map(Event);
            lane.find(|&step| !self.has_run(step)).expect("the lane is stuck")
        };
        let awaited = |&Image { of, shift }: &Image<Event>| {
            let next = self.unmet_dependency(events, of).expect("it would have run");
            Some(events.action.shifted(Image { of: head_of_lane(next.of), ..next }, shift))
        };
        let Some(first) = events.all().find(|&event| !self.has_run(event)) else { return };
        let mut seen = FxHashSet::default();
        let mut chain = successors(Some(first.into()), awaited).map(|image| image.of);
        let stuck = chain.find(|&event| !seen.insert(event)).expect("the chain has no end");
        let start = Image::from(stuck);
        let rest = successors(awaited(&start), awaited).take_while_inclusive(|&it| it != start);
        let mut names = std::iter::once(start).chain(rest).map(|it| events.describe(it, None));
        let origin = events.step(stuck).moves.first().map(|one| events.origin(one));
        let mut message = format!("deadlock: {}", names.by_ref().take(6).join(" waits for "));
        if names.next().is_some() {
            message += ", and so on around";
        }
        findings.add(Proof::Progress, origin, message);
    }
}
