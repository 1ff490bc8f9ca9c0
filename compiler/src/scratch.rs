//! Gives each location in scratch a *slot*, which is a chunk of the scratch memory.
//!
//! After this pass, two locations share a slot only if the first is read at lower levels than the
//! second is written. Each location records which location had its slot before, so that the reuse
//! can be ordered.
//!
//! A slot is reused as early as possible, which keeps a ring's scratch to a few slots that stay in
//! the cache. Lanes do not share slots, because sharing would make them wait for each other. Slots
//! of packets and lines are never reused within a tile, because their flags only tell tiles apart.
//!
//! If the phases have lanes of their own, a slot stays unused for a few levels after its last read.
//! The lane that writes it can then run ahead of the lane that reads it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hocket_plan::{Area, AxisSet, LaneId, Shift};
use itertools::{Itertools, izip};
use rustc_hash::FxHashMap;

use crate::tasks::{LocationId, TaskId, Tasks};

/// The number of levels for which a slot of the network's scratch stays unused after its last read.
/// By then the signal that frees the slot has long reached the sender.
const NETWORK_REUSE_DELAY: u32 = 8;

/// The same for every slot of a schedule whose phases have lanes of their own.
const PHASE_REUSE_DELAY: u32 = 2;

/// A *run* is a list of locations that get their slots together. The locations of a message need
/// consecutive slots on one rank, and those of a multicast need the same slot on different ranks.
/// This map holds the longer runs, by their first location. Every other location is a run by
/// itself.
type Runs = FxHashMap<LocationId, Vec<LocationId>>;

/// A run with the levels during which it needs its slots. Two runs can share slots only if they
/// have the same area, lane and length.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LiveRange {
    area: Area,
    /// The writer's lane. If the symmetry rotates lanes, equal numbers mean the same lane only on
    /// ranks that have the same shift along those axes.
    lane: (LaneId, Shift),
    /// The number of slots that the run takes on each of its ranks.
    length: u32,
    first_write: u32,
    first: LocationId,
    last_read: u32,
}

/// The slot that a location gets.
struct Assignment {
    location: LocationId,
    slot: u32,
    previous: Previous,
}

/// The location that used a slot before.
enum Previous {
    InThisTile(LocationId),
    InEarlierTile(LocationId),
}

/// Assigns all slots. Returns, for each of [`Area::STAGING`], the most slots that any rank needs.
/// For a schedule whose phases have lanes, it also returns the depth that those need to overlap.
pub fn allocate(
    tasks: &mut Tasks,
    is_pipelined: bool,
    lane_axes: AxisSet,
) -> ([u32; 4], Option<u32>) {
    let live_range = |tasks: &Tasks, run: &[LocationId]| live_range(tasks, run, lane_axes);
    let (messages, multicasts) = (message_runs(tasks), multicast_runs(tasks));
    let mut has_place = vec![false; tasks.location_bound()];
    let later_in_messages = messages.values().flat_map(|run| &run[1..]);
    for location in later_in_messages.chain(multicasts.values().flatten()) {
        has_place[location.index()] = true;
    }

    // The multicasts take the first slots, which are the same on all ranks of a domain.
    let delay = if is_pipelined { PHASE_REUSE_DELAY } else { u32::MAX };
    let by_domain = multicasts.keys().into_group_map_by(|&&first| tasks.place(first).rank);
    let of_domain = |firsts: Vec<&LocationId>| {
        let range = |first| LiveRange { length: 1, ..live_range(tasks, run(&multicasts, first)) };
        assign_slots(&multicasts, firsts.into_iter().map(range).collect(), [0; 4], |_| delay)
    };
    let mut by_domain = by_domain.into_values().map(of_domain).collect_vec();
    // If slots rotate, each multicast takes one for each of its images in the domain.
    let action = tasks.action();
    let images = action.order_of(action.slot_digits().iter().map(|digit| digit.axis).collect());
    for Assignment { location, slot, .. } in by_domain.iter_mut().flat_map(|(_, all)| all) {
        *slot = action.chunk(Area::Scratch, *slot * images, tasks.pinned[location].shift);
    }
    let taken = images * by_domain.iter().map(|(used, _)| used[0]).fold(0, u32::max);

    let delay = |area: Area| match area {
        _ if area.is_flagged() => u32::MAX,
        _ if is_pipelined => PHASE_REUSE_DELAY,
        Area::Network => NETWORK_REUSE_DELAY,
        _ => 0,
    };
    let by_rank = tasks.for_ranks(|rank| {
        let needs_slot = |&location: &LocationId| {
            !tasks.area(location).is_callers() && !has_place[location.index()]
        };
        let firsts = tasks.locations_of(rank).filter(needs_slot);
        let ranges = firsts.map(|first| live_range(tasks, run(&messages, &first)));
        assign_slots(&messages, ranges.collect(), [taken, 0, 0, 0], delay)
    });

    let (mut most, mut reuses, mut first_uses) = ([0; 4], 0_usize, 0_usize);
    for (used, assignments) in by_domain.into_iter().chain(by_rank) {
        most = std::array::from_fn(|area| most[area].max(used[area]));
        for Assignment { location, slot, previous } in assignments {
            tasks.place_mut(location).chunk = slot;
            match previous {
                Previous::InThisTile(old) => {
                    tasks[location].replaces = Some(old);
                    reuses += 1;
                }
                Previous::InEarlierTile(old) => {
                    tasks[location].replaces_in_earlier_tile = Some(old);
                    first_uses += 1;
                }
            }
        }
    }
    most[0] = most[0].next_multiple_of(images);
    // If the slots are used over and over within a tile, the phases overlap with one copy of them.
    let depth = if reuses > first_uses { 1 } else { 2 };
    (most, is_pipelined.then_some(depth))
}

/// Returns the scratch locations of each multicast as a run, in order of rank. A multicast of which
/// some ranks need no data is left out, because the switch does not make it.
fn multicast_runs(tasks: &Tasks) -> Runs {
    let in_scratch = tasks.pinned.iter().filter(|(_, it)| it.of.area == Area::Scratch);
    let by_batch = in_scratch.map(|(&location, it)| ((it.of.batch, it.of.members), location));
    let whole = |((_, members), mut run): ((_, u32), Vec<LocationId>)| {
        run.sort_unstable_by_key(|it| (tasks.place(*it).rank, tasks.pinned[it].shift));
        (run.len() == members as usize).then(|| (run[0], run))
    };
    by_batch.into_group_map().into_iter().filter_map(whole).collect()
}

/// Returns the sources and the destinations of each packed message as two runs.
fn message_runs(tasks: &Tasks) -> Runs {
    let ends = |puts: &Vec<TaskId>| {
        [Tasks::from, Tasks::to]
            .map(|side| puts.iter().map(|&put| side(tasks, put)[0].of).collect_vec())
    };
    let packed = tasks.messages.iter().filter(|puts| tasks.packs_messages && puts.len() > 1);
    packed.flat_map(ends).map(|run| (run[0], run)).collect()
}

fn run<'a>(runs: &'a Runs, first: &'a LocationId) -> &'a [LocationId] {
    runs.get(first).map_or(std::slice::from_ref(first), Vec::as_slice)
}

fn live_range(tasks: &Tasks, run: &[LocationId], lane_axes: AxisSet) -> LiveRange {
    let writer = |location: LocationId| tasks.writer(location).expect("scratch has a writer");
    let writes = run.iter().map(|&location| tasks[writer(location).of].level);
    let reads = run.iter().flat_map(|&location| tasks.readers(location));
    let (reads, first_writer) = (reads.map(|reader| tasks[reader.of].level), writer(run[0]));
    LiveRange {
        area: tasks.area(run[0]),
        lane: (tasks[first_writer.of].lane, tasks.action().along(first_writer.shift, lane_axes)),
        length: run.len() as u32,
        first_write: writes.min().expect("a run has a location"),
        first: run[0],
        last_read: reads.max().expect("scratch is made to be read"),
    }
}

/// Assigns slots to `ranges`, after the slots that are already `used` in each area. `delay` gives
/// the levels for which a slot of an area rests. Also returns the slots that are used in the end.
fn assign_slots(
    runs: &Runs,
    mut ranges: Vec<LiveRange>,
    mut used: [u32; 4],
    delay: impl Fn(Area) -> u32,
) -> ([u32; 4], Vec<Assignment>) {
    ranges.sort_unstable();
    let mut assignments = Vec::with_capacity(ranges.len());
    for alike in ranges.chunk_by(|a, b| (a.area, a.lane, a.length) == (b.area, b.lane, b.length)) {
        let used = &mut used[alike[0].area.staging_index().expect("these are scratch locations")];
        *used += share_slots(runs, alike, (*used, delay(alike[0].area)), &mut assignments);
    }
    (used, assignments)
}

/// Assigns slots from `first_slot` on to `ranges`, which are sorted by their first write. Returns
/// the number of slots that were used.
fn share_slots(
    runs: &Runs,
    ranges: &[LiveRange],
    (first_slot, delay): (u32, u32),
    assignments: &mut Vec<Assignment>,
) -> u32 {
    let length = ranges[0].length;
    let mut assign = |block: usize, new, old, previous: fn(LocationId) -> Previous| {
        let start = first_slot + block as u32 * length;
        let slots = (start..start + length).cycle();
        for (&location, &old, slot) in izip!(run(runs, new), run(runs, old), slots) {
            assignments.push(Assignment { location, slot, previous: previous(old) });
        }
    };
    // A *block* is `length` consecutive slots. For each block, this holds the first and the latest
    // run that used it. The heap orders the blocks by the level of their last read.
    let mut blocks: Vec<(&LocationId, &LocationId)> = Vec::new();
    let mut by_last_read = BinaryHeap::new();
    for LiveRange { first, first_write, last_read, .. } in ranges {
        let block = match by_last_read.peek() {
            Some(&Reverse((freed, block))) if delay.saturating_add(freed) < *first_write => {
                by_last_read.pop();
                let (_, latest): &mut (_, _) = &mut blocks[block];
                assign(block, first, std::mem::replace(latest, first), Previous::InThisTile);
                block
            }
            _ => {
                blocks.push((first, first));
                blocks.len() - 1
            }
        };
        by_last_read.push(Reverse((*last_read, block)));
    }
    for (block, &(first, last)) in blocks.iter().enumerate() {
        assign(block, first, last, Previous::InEarlierTile);
    }
    blocks.len() as u32 * length
}
