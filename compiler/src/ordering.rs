//! Turns conflicts into waits, and chooses the number of tiles after which scratch is reused.
//!
//! After this pass, every conflict either is a wait or is implied by other waits. The search for
//! implied waits is bounded, so a redundant wait can remain.

use hocket_plan::Image;
use hocket_plan::SignalKind::{Credit, Data};
use itertools::Itertools;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::conflicts::{Conflicts, Edge, StepEdges, accesses_by_owner};
use crate::search::{self, Search};
use crate::steps::{LaneInfo, StepIndex, StepRef, Steps};

/// When this many searches in a row have failed to imply a wait for some lane, all further waits
/// for that lane are kept without a search. Around a long ring, each of those searches would take
/// as long as the last one, and fail too.
const MAX_FAILED_SEARCHES: u32 = 64;

pub struct Ordering {
    pub lanes: Vec<LaneWaits>,
    /// The number of tiles after which scratch is reused.
    pub depth: u32,
}

#[derive(Default)]
pub struct LaneWaits {
    within_tile: StepEdges,
    /// The complete list of waits of each step that waits for a credit.
    with_credits: FxHashMap<StepIndex, Vec<Edge>>,
    /// The waits that the lane makes once, after its last tile.
    pub closing: Vec<Edge>,
    /// What this lane's waits prove about each other lane, by that lane's position.
    progress: FxHashMap<Image<u32>, Progress>,
}

/// What the waits of one lane prove about the progress of another lane.
#[derive(Clone, Copy, Default)]
struct Progress {
    /// The other lane's steps before this one have finished their reads.
    finished: StepIndex,
    /// The writes of the other lane's steps before this one are visible.
    published: StepIndex,
    /// The other lane's steps before this one have finished their reads of `depth` tiles ago.
    credited: StepIndex,
    /// The first step of the waiting lane that waits for the other lane.
    first_wait: Option<StepIndex>,
    failed_searches: u32,
}

impl Progress {
    fn covers(&self, edge: Edge) -> bool {
        edge.step.of < if edge.kind == Data { self.published } else { self.finished }
    }
}

impl LaneWaits {
    fn progress(&self, steps: &Steps, of: StepRef) -> Progress {
        self.progress.get(&steps.lane_ref(of)).copied().unwrap_or_default()
    }

    fn learn(&mut self, steps: &Steps, edge: Edge) -> &mut Progress {
        let progress = self.progress.entry(steps.lane_ref(edge.step)).or_default();
        let mark =
            if edge.kind == Credit { &mut progress.credited } else { &mut progress.finished };
        *mark = (edge.step.of + 1).max(*mark);
        if edge.kind == Data {
            progress.published = (edge.step.of + 1).max(progress.published);
        }
        progress
    }
}

/// `depth` is the depth of the scratch, if that has already been decided.
pub fn order(steps: &Steps, conflicts: &[Conflicts], depth: Option<u32>) -> Ordering {
    let lanes = steps.lanes.par_iter().map(|lane| within_tile(steps, conflicts, lane)).collect();
    let mut ordering = Ordering { lanes, depth: 1 };
    ordering.add_credits(steps, conflicts, depth);
    ordering.add_closing_waits(steps, conflicts);
    ordering
}

/// Chooses a lane's waits within one tile. The search follows the conflicts of other steps in place
/// of their waits, since both imply the same order. Lanes can therefore be handled in parallel.
fn within_tile(steps: &Steps, conflicts: &[Conflicts], lane: &LaneInfo) -> LaneWaits {
    let conflicts_of = |step| conflicts[steps.lane(step) as usize].within_tile.of(steps.id(step));
    let (mut own, mut search, mut waits) = (LaneWaits::default(), Search::new(steps), Vec::new());
    for step in lane.steps.clone() {
        for &edge in conflicts_of(step) {
            let so_far = |other| if other == step { &waits[..] } else { conflicts_of(other) };
            let progress = own.progress(steps, edge.step);
            if progress.covers(edge) {
                continue;
            }
            let may_be_implied = progress.failed_searches < MAX_FAILED_SEARCHES;
            if may_be_implied && search.implies(so_far, edge, [(0, step.into())]) {
                let lane = steps.lane_ref(edge.step);
                own.progress.entry(lane).and_modify(|progress| progress.failed_searches = 0);
            } else {
                waits.push(edge);
                let progress = own.learn(steps, edge);
                progress.first_wait.get_or_insert(step);
                progress.failed_searches += 1;
            }
        }
        own.within_tile.push(&mut waits);
    }
    own
}

impl Ordering {
    pub fn waits(&self, steps: &Steps, step: StepIndex) -> &[Edge] {
        let lane = &self.lanes[steps.lane(step) as usize];
        let all = lane.with_credits.get(&step).map(Vec::as_slice);
        all.unwrap_or_else(|| lane.within_tile.of(steps.id(step)))
    }

    /// Whether the waits that have been chosen so far already imply `credit` for `step`.
    fn has_credit(
        &self,
        steps: &Steps,
        search: &mut Search,
        step: StepIndex,
        credit: Edge,
    ) -> bool {
        let progress = self.lanes[steps.lane(step) as usize].progress(steps, credit.step);
        // A signal that a lane sends in any later tile proves that the lane has finished this tile.
        progress.first_wait.is_some_and(|first| self.depth > 1 || first <= step)
            || credit.step.of < progress.finished.max(progress.credited)
            || search.implies(|step| self.waits(steps, step), credit, [(self.depth, step.into())])
    }

    fn add_credits(&mut self, steps: &Steps, conflicts: &[Conflicts], depth: Option<u32>) {
        let mut credits = conflicts.iter().flat_map(|lane| &lane.between_tiles).collect_vec();
        credits.par_sort_by_key(|&&(step, _)| steps.level(step));
        let mut search = Search::new(steps);
        // A single copy of the scratch uses the cache best, so it is chosen if it needs no extra
        // wait.
        let is_implied = |&&(step, credit): &&_| self.has_credit(steps, &mut search, step, credit);
        if depth.is_none() && credits.iter().all(is_implied) {
            return;
        }
        self.depth = depth.unwrap_or(2);
        search.depth = self.depth;
        for &(step, credit) in credits {
            if !self.has_credit(steps, &mut search, step, credit) {
                let lane = &mut self.lanes[steps.lane(step) as usize];
                let others = || lane.within_tile.of(steps.id(step)).to_vec();
                lane.with_credits.entry(step).or_insert_with(others).push(credit);
                lane.learn(steps, credit);
            }
        }
    }

    /// Adds the waits that keep a rank from ending its call while a peer still accesses its memory.
    /// The rank's first lane makes these waits.
    fn add_closing_waits(&mut self, steps: &Steps, conflicts: &[Conflicts]) {
        let mut search = Search::new(steps);
        search.depth = self.depth;
        for (own, remote_accesses) in steps.ranks().zip(accesses_by_owner(steps, conflicts)) {
            for edge in remote_accesses {
                let lanes = &self.lanes[own.clone()];
                // The closing waits are in order of falling level, so the waits for later steps
                // come first.
                let later = (lanes[0].closing.iter().take(search::BUDGET))
                    .take_while(|closing| steps.level(closing.step.of) > steps.level(edge.step.of))
                    .filter(|closing| closing.kind >= edge.kind);
                let ends = steps.lanes[own.clone()].iter().filter_map(|it| it.steps.clone().last());
                let starts = ends.map(StepRef::from).chain(later.map(|closing| closing.step));
                let starts = starts.map(|step| (0, step));
                if !lanes.iter().any(|lane| lane.progress(steps, edge.step).covers(edge))
                    && !search.implies(|step| self.waits(steps, step), edge, starts)
                {
                    self.lanes[own.start].closing.push(edge);
                    self.lanes[own.start].learn(steps, edge);
                }
            }
        }
    }

    /// Returns all waits of a lane, including the closing ones.
    pub fn of_lane(&self, steps: &Steps, lane: usize) -> impl Iterator<Item = &Edge> {
        let in_tile = steps.lanes[lane].steps.clone().flat_map(|step| self.waits(steps, step));
        in_tile.chain(&self.lanes[lane].closing)
    }
}
