//! Finds the *conflicts* of each step, which are the steps of other lanes that it has to come
//! after.
//!
//! A schedule that orders all the conflicts found here has no race. There are three kinds:
//!
//! - A read comes after the write of its data, unless flags in the data announce its arrival.
//! - A write comes after the reads of the value that the memory held before. If that value belongs
//!   to an earlier tile, the write waits for a credit.
//! - A rank ends its call only after its peers have finished accessing its memory.

use std::cmp::Reverse;

use hocket_plan::SignalKind::{self, Credit, Data, Done};
use hocket_plan::{Image, Place, Rank, Shift, StepId};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::steps::{LaneInfo, StepIndex, StepRef, Steps};
use crate::tasks::{LocationId, LocationRef, TaskRef, Tasks};

/// A dependency on `step`, which has to send a signal that is at least as strong as `kind`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    pub step: StepRef,
    pub kind: SignalKind,
}

/// The conflicts of one lane. Those of each step are in the order of [`sort_by_strength`].
#[derive(Default)]
pub struct Conflicts {
    pub within_tile: StepEdges,
    /// Each credit that is needed, with the step that needs it.
    pub between_tiles: Vec<(StepIndex, Edge)>,
    /// For each other rank and kind of signal, the last step of this lane from which that rank
    /// needs such a signal before it ends its call.
    pub remote_accesses: FxHashMap<(Rank, SignalKind), StepIndex>,
    /// The ranks whose input or output the lane accesses.
    pub touched: FxHashSet<Rank>,
    /// The ranks whose packets or lines the lane reads.
    pub polled: FxHashSet<Rank>,
}

/// A list of edges for each step of a lane.
#[derive(Default)]
pub struct StepEdges {
    edges: Vec<Edge>,
    ends: Vec<u32>,
}

impl StepEdges {
    /// Stores `edges` as the list of the next step, and leaves `edges` empty.
    pub fn push(&mut self, edges: &mut Vec<Edge>) {
        self.edges.append(edges);
        self.ends.push(self.edges.len() as u32);
    }

    pub fn of(&self, step: StepId) -> &[Edge] {
        let start = step.index().checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.edges[start as usize..self.ends[step.index()] as usize]
    }
}

/// Puts the latest and strongest edges first, because those imply the most other edges. Also
/// removes duplicates.
pub fn sort_by_strength(steps: &Steps, edges: &mut Vec<Edge>) {
    edges.sort_unstable_by_key(|edge| (Reverse((steps.level(edge.step.of), edge.kind)), edge.step));
    edges.dedup();
}

/// Returns the conflicts of each lane, in the order of [`Steps::lanes`].
pub fn find(tasks: &Tasks, steps: &Steps) -> Vec<Conflicts> {
    let mut step_of_task = vec![0; tasks.task_bound()];
    for step in 0..steps.steps.len() as StepIndex {
        steps.tasks(step).iter().for_each(|task| step_of_task[task.index()] = step);
    }
    steps.lanes.par_iter().map(|lane| of_lane(tasks, steps, &step_of_task, lane)).collect()
}

fn of_lane(tasks: &Tasks, steps: &Steps, step_of_task: &[StepIndex], lane: &LaneInfo) -> Conflicts {
    let (mut found, mut waits, mut credits) = (Conflicts::default(), Vec::new(), Vec::new());
    let add = |edges: &mut Vec<Edge>, Image { of, shift }: TaskRef, kind| {
        let edge = Edge { step: Image { of: step_of_task[of.index()], shift }, kind };
        let is_own = shift == Shift::NONE && lane.steps.contains(&edge.step.of);
        if !is_own && edges.last() != Some(&edge) {
            edges.push(edge);
        }
    };
    let readers = |replaced: Option<LocationId>, by: LocationRef| {
        replaced.into_iter().flat_map(move |of| tasks.readers(Image { of, ..by }))
    };
    for step in lane.steps.clone() {
        for &task in steps.tasks(step) {
            for &location in tasks.from(task) {
                let Place { area, rank, .. } = tasks.place(location);
                match tasks.writer(location) {
                    Some(writer) if area.is_flagged() => {
                        _ = found.polled.insert(tasks.rank(writer))
                    }
                    Some(writer) => add(&mut waits, writer, Data),
                    None => {}
                }
                if rank != lane.rank {
                    found.remote_accesses.insert((rank, Done), step);
                    found.touched.extend(area.is_callers().then_some(rank));
                }
            }
            for &location in tasks.to(task) {
                let own = &tasks[location.of];
                readers(own.replaces, location).for_each(|reader| add(&mut waits, reader, Done));
                readers(own.replaces_in_earlier_tile, location)
                    .for_each(|reader| add(&mut credits, reader, Credit));
                // A write to a peer's scratch needs no wait at the end of the call. The peer reads
                // the data, and has therefore already waited for the write.
                let Place { area, rank, .. } = tasks.place(location);
                if rank != lane.rank && area.is_callers() {
                    found.remote_accesses.insert((rank, Data), step);
                    found.touched.insert(rank);
                }
            }
        }
        [&mut waits, &mut credits].into_iter().for_each(|edges| sort_by_strength(steps, edges));
        found.within_tile.push(&mut waits);
        found.between_tiles.extend(credits.drain(..).map(|credit| (step, credit)));
    }
    found
}

/// Returns, for each representative, the steps of other ranks that access its memory last.
pub fn accesses_by_owner(steps: &Steps, conflicts: &[Conflicts]) -> Vec<Vec<Edge>> {
    let (symmetry, mut by_owner) = (&steps.symmetry, vec![Vec::new(); steps.ranks().count()]);
    for (&(owner, kind), &step) in conflicts.iter().flat_map(|lane| &lane.remote_accesses) {
        let step = symmetry.unshifted(step.into(), symmetry.split(owner).shift);
        by_owner[symmetry.position(owner)].push(Edge { step, kind });
    }
    by_owner.iter_mut().for_each(|edges| sort_by_strength(steps, edges));
    by_owner
}
