//! Proves that there is no race, which means that conflicting accesses are ordered within a tile,
//! between tiles and between calls.
//!
//! All tiles run the same steps, and only tiles that are a multiple of the scratch's `depth` apart
//! share memory. It is therefore enough to check tile 0 by itself, and then to check tile `depth`
//! against the accesses that tile 0 made to the scratch.
//!
//! Only the representatives' memory is checked. An access to any other rank's memory is replaced by
//! its image on the representative, which an image of the same step makes. The images of a step are
//! never ordered among themselves, so it does not matter in which order they are recorded.

use std::ops::Range;

use itertools::{Itertools, chain};
use rayon::prelude::*;

use super::events::{Event, Events};
use super::finding::{Findings, Proof};
use super::happens_before::{HappensBefore, Need};
use super::history::{Access, History};
use super::order::Order;
use crate::{Area, Image, Kind, Move, Place, Rank};

/// A range of at most this many ranks is not divided further. It is checked quickly enough that the
/// other cores do not wait long for it at the end.
const SMALL_RANGE: usize = 512;

struct Checker<'a> {
    events: &'a Events<'a>,
    /// The positions of the representatives whose memory this checker is responsible for.
    owners: Range<u32>,
    /// For each lane, whether it may access the memory of `owners`.
    accessing_lanes: &'a [bool],
    happens_before: HappensBefore<'a>,
    findings: Findings,
    /// The pairs of steps whose race has been reported. A race on another of their chunks is not
    /// reported again.
    racing: Vec<[Image<Event>; 2]>,
}

/// Two accesses can only conflict within one rank's memory, so the ranks are divided into ranges
/// that are checked in parallel.
pub(super) fn check(events: &Events, order: &Order, peers: &[Vec<Rank>], findings: &mut Findings) {
    let positions = |own: &Vec<Rank>| {
        own.iter().map(|&peer| events.action.position(peer) as u32).dedup().collect()
    };
    let peers = &peers.iter().map(positions).collect_vec();
    let halves = halves(&(0..peers.len() as u32));
    let ranges: Vec<_> = halves.into_iter().flat_map(|half| divide(half, peers)).collect();
    let check = |owners| check_memory_of(owners, events, order, peers);
    let found: Vec<_> = ranges.into_par_iter().with_max_len(1).map(check).collect();
    found.into_iter().for_each(|found| findings.append(found));
}

fn halves(ranks: &Range<u32>) -> [Range<u32>; 2] {
    let middle = ranks.start.midpoint(ranks.end);
    [ranks.start..middle, middle..ranks.end]
}

/// Halves a range of ranks for as long as that saves time. A rank's steps are checked once for each
/// range whose memory the rank may access, so halving only pays if few ranks access both halves.
fn divide(owners: Range<u32>, peers: &[Vec<u32>]) -> Vec<Range<u32>> {
    let halves = halves(&owners);
    let accesses_both = |&rank: &usize| halves.iter().all(|half| may_access(rank, half, peers));
    let ranks = 0..peers.len();
    if owners.len() <= SMALL_RANGE || ranks.filter(accesses_both).count() > owners.len() / 8 {
        return vec![owners];
    }
    halves.into_iter().flat_map(|half| divide(half, peers)).collect()
}

fn may_access(position: usize, owners: &Range<u32>, peers: &[Vec<u32>]) -> bool {
    chain([&(position as u32)], &peers[position]).any(|other| owners.contains(other))
}

fn check_memory_of(
    owners: Range<u32>,
    events: &Events,
    order: &Order,
    peers: &[Vec<u32>],
) -> Findings {
    let positions = events.lanes.iter().map(|lane| events.action.position(lane.rank));
    let accessing_lanes = positions.map(|it| may_access(it, &owners, peers)).collect_vec();
    let mut history = History::new(events.cells_of(&owners));
    let mut checker = Checker {
        events,
        accessing_lanes: &accessing_lanes,
        owners,
        happens_before: HappensBefore::new(events, order),
        findings: Findings::default(),
        racing: Vec::new(),
    };
    checker.check_tile(&mut history, order, 0);
    checker.check_ends(&history);

    let scratch = events.schedule.scratch;
    if scratch.slots != [0; 4] {
        checker.happens_before.skip_tiles(scratch.depth - 1);
        checker.check_tile(&mut history, order, scratch.depth);
    }
    checker.findings
}

impl Checker<'_> {
    fn check_tile(&mut self, history: &mut History, order: &Order, tile: u32) {
        let (events, accessing_lanes) = (self.events, self.accessing_lanes);
        for (event, waits, moves) in events.walk(&order.events, |lane| accessing_lanes[lane]) {
            if self.findings.is_full() {
                return;
            }
            self.happens_before.pass(events.lane_index(event), tile, waits);
            for (one, index) in moves.iter().zip(0..) {
                let read = Access { event: event.into(), one: index, tile, writes: false };
                self.one_move(history, read, one);
            }
        }
    }

    /// Returns the image of an access that is to a representative's memory, with its place there.
    /// Returns `None` if that access does not matter to this checker.
    fn on_owner(&self, access: Access, place: Place) -> Option<(Access, Place)> {
        let action = &self.events.action;
        // Different tiles use different elements of the caller's buffers, so they cannot conflict
        // there.
        (access.tile == 0 || !place.area.is_callers()).then_some(())?;
        self.owners.contains(&(action.position(place.rank) as u32)).then_some(())?;
        let Image { of: place, shift } = action.split_place(place);
        Some((Access { event: action.unshifted(access.event, shift), ..access }, place))
    }

    fn one_move(&mut self, history: &mut History, read: Access, one: &Move) {
        for &place in &one.from {
            let Some((read, place)) = self.on_owner(read, place) else { continue };
            let cell = self.events.cell(place);
            match history.write(cell).filter(|_| !place.area.is_flagged()) {
                // Reading the input must give the value from the start of the call, so this read is
                // wrong even if it is ordered after the write.
                Some(write) if place.area == Area::Input => {
                    let (reader, writer) = (self.describe(read), self.describe(write));
                    let message =
                        format!("{reader} {place}, which in an in-place call {writer} first");
                    self.report(read, message);
                }
                Some(write) => self.require_order(write, read, place),
                None => {}
            }
            history.record(cell, read);
        }
        for &place in &one.to {
            let write = Access { writes: true, ..read };
            let Some((write, place)) = self.on_owner(write, place) else { continue };
            self.overwrite(history, write, place);
            if let Some(input) = self.events.input_under(place) {
                // Copying an input chunk onto itself changes nothing that a reader could see. The
                // exception is a collective that reduces, whose operator may scale each input as it
                // is read.
                let collective = &self.events.schedule.collective;
                let may_scale =
                    collective.kind().is_some_and(Kind::reduces) && collective.ranks > 1;
                let source = self.events.action.place(one.from[0], write.event.shift);
                let is_copy =
                    one.from.len() == 1 && self.events.schedule.plain_element(one).is_some();
                if !is_copy || source != input || may_scale {
                    self.overwrite(history, write, input);
                }
            }
        }
    }

    fn overwrite(&mut self, history: &mut History, write: Access, place: Place) {
        let cell = self.events.cell(place);
        let mut was_read = false;
        for read in history.reads(cell) {
            was_read = true;
            if !read.is_same_move(write) {
                self.require_order(read, write, place);
            }
        }
        // If the previous write was read, it is enough to come after that read, which saw the
        // write.
        if let Some(previous) = history.write(cell).filter(|_| !was_read) {
            self.require_order(previous, write, place);
        }
        history.record(cell, write);
    }

    fn require_order(&mut self, earlier: Access, later: Access, place: Place) {
        if self.findings.is_full()
            || self.happens_before.precedes(
                earlier.moment(),
                later.moment(),
                self.need(earlier, place),
            )
            || self.racing.contains(&[earlier.event, later.event])
        {
            return;
        }
        self.racing.push([earlier.event, later.event]);
        let when = match (earlier.tile == later.tile, place.area) {
            (false, _) => " for a later tile",
            (true, Area::Input) => " in an in-place call",
            (true, _) => "",
        };
        let (first, second) = (self.describe(earlier), self.describe(later));
        let message = format!("{first} {place}, and nothing orders that before {second} it{when}");
        self.report(later, message);
    }

    /// Checks that every access to another rank's memory is over before that rank finishes the
    /// call. After the call, the caller may use the buffers, and the next calls reuse the scratch.
    fn check_ends(&mut self, history: &History) {
        let events = self.events;
        let mut happens_before = self.happens_before.clone();
        for (index, lane) in events.lanes.iter().enumerate() {
            happens_before.pass(index, 0, lane.closing());
        }
        for event in events.all() {
            if !self.accessing_lanes[events.lane_index(event)] {
                continue;
            }
            let rank = events.lane(event).rank;
            for (index, one) in events.step(event).moves.iter().enumerate() {
                let reads = one.from.iter().map(|&place| (place, false));
                for (place, writes) in reads.chain(one.to.iter().map(|&place| (place, true))) {
                    if place.rank == rank || self.findings.is_full() {
                        continue;
                    }
                    let access = Access { event: event.into(), one: index as u32, tile: 0, writes };
                    let Some((access, place)) = self.on_owner(access, place) else { continue };
                    let cell = events.cell(place);
                    // If the scratch is read or overwritten later, that later access has already
                    // been checked to come after this write.
                    let is_visible = writes
                        && !place.area.is_callers()
                        && (history.write(cell) != Some(access)
                            || history.reads(cell).next().is_some());
                    let is_over = is_visible
                        || events.lanes_of(place.rank).any(|lane| {
                            happens_before.precedes_end(
                                access.moment(),
                                lane,
                                self.need(access, place),
                            )
                        });
                    if !is_over {
                        let message = format!(
                            "{} {place}, but rank {} can finish the call before that",
                            self.describe(access),
                            place.rank,
                        );
                        self.report(access, message);
                    }
                }
            }
        }
    }

    fn need(&self, access: Access, place: Place) -> Need {
        let domains = &self.events.schedule.domains;
        match access.writes {
            false => Need::Finished,
            true if domains.separates(self.events.rank(access.event), place.rank) => {
                Need::Delivered(place.rank)
            }
            true => Need::Published,
        }
    }

    fn move_of(&self, access: Access) -> &Move {
        &self.events.step(access.event.of).moves[access.one as usize]
    }

    fn describe(&self, access: Access) -> String {
        let verb = if access.writes { "writes" } else { "reads" };
        format!("{} {verb}", self.events.describe(access.event, Some(self.move_of(access))))
    }

    fn report(&mut self, access: Access, message: String) {
        let origin = self.events.origin(self.move_of(access));
        self.findings.add(Proof::Race, Some(origin), message);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ranks_with_few_peers_are_divided() {
        let chain: Vec<_> = (0..2001).map(|rank| vec![rank + 1]).collect();
        assert_eq!(divide(0..2001, &chain), [0..500, 500..1000, 1000..1500, 1500..2001]);
        let dense = vec![(0..2001).collect(); 2001];
        assert_eq!(divide(0..2001, &dense).len(), 1);
    }
}
