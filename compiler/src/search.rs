//! Finds out whether existing waits already order one step after another, so that a direct wait
//! between the two is unnecessary.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use hocket_plan::Image;
use hocket_plan::SignalKind::{Credit, Data};
use rustc_hash::FxBuildHasher;

use crate::conflicts::Edge;
use crate::steps::{StepIndex, StepRef, Steps};

/// The most steps and waits that one search may look at. The limit keeps the compiler's time for
/// each conflict constant. A search that gives up only leaves a redundant wait in the schedule.
pub const BUDGET: usize = 200;

/// A tile's number, and a step as it runs in that tile.
pub type StepInTile = (u32, StepRef);

/// Remembers most of the steps that a search has reached. A step that is forgotten is only looked
/// at twice, so each slot holds one step, and nothing has to be cleared between searches.
#[derive(Default)]
struct Seen {
    /// Each step with the number of the search that reached it.
    slots: Vec<(u32, StepInTile)>,
    search: u32,
}

impl Seen {
    fn clear(&mut self) {
        self.slots.resize(BUDGET.next_power_of_two(), Default::default());
        self.search += 1;
    }

    fn insert(&mut self, step: StepInTile) -> bool {
        let slot = FxBuildHasher.hash_one(step) as usize % BUDGET.next_power_of_two();
        std::mem::replace(&mut self.slots[slot], (self.search, step)) != (self.search, step)
    }
}

/// A breadth-first search backwards along waits. Its buffers are reused from one search to the
/// next.
pub struct Search<'a> {
    steps: &'a Steps,
    /// The number of tiles by which a credit reaches back.
    pub depth: u32,
    queue: VecDeque<StepInTile>,
    seen: Seen,
}

impl<'a> Search<'a> {
    pub fn new(steps: &'a Steps) -> Self {
        Self { steps, depth: 1, queue: VecDeque::new(), seen: Seen::default() }
    }

    /// Whether a chain of `waits` and program order leads from `goal`, in tile 0, to one of
    /// `starts`.
    pub fn implies<'w>(
        &mut self,
        waits: impl Fn(StepIndex) -> &'w [Edge],
        goal: Edge,
        starts: impl IntoIterator<Item = StepInTile>,
    ) -> bool {
        let Self { steps, depth, queue, seen } = self;
        // A put is only known to have arrived after a signal directly to its receiver, so no chain
        // through other ranks can replace that wait.
        if goal.kind == Data && steps.steps[goal.step.of as usize].is_remote {
            return false;
        }
        let (lane, level) = (steps.lane_of(goal.step.of), steps.level(goal.step.of));
        let is_goal = |(tile, Image { of: step, shift }): StepInTile| {
            let is_in_lane = shift == goal.step.shift && lane.steps.contains(&step);
            is_in_lane && (tile, step) >= (0, goal.step.of)
        };
        // A step only waits for steps at lower levels, so the search can stop at the goal's level.
        let can_lead_to_goal = |(tile, step): StepInTile| tile > 0 || steps.level(step.of) > level;

        queue.clear();
        seen.clear();
        // Queues a step that the search has reached, and returns whether that step is the goal.
        let mut reach = |queue: &mut VecDeque<StepInTile>, reached: StepInTile| {
            if can_lead_to_goal(reached) && seen.insert(reached) {
                queue.push_back(reached);
            }
            is_goal(reached)
        };
        if starts.into_iter().take(BUDGET).any(|start| reach(queue, start)) {
            return true;
        }
        let mut budget = BUDGET;
        while let Some((tile, Image { of: step, shift })) = queue.pop_front().filter(|_| budget > 0)
        {
            let waits = waits(step).iter().take(budget);
            budget = budget.saturating_sub(1 + waits.len());
            for wait in waits.filter(|wait| goal.kind != Data || wait.kind == Data) {
                let lag = if wait.kind == Credit { *depth } else { 0 };
                if tile >= lag
                    && reach(queue, (tile - lag, steps.symmetry.shifted(wait.step, shift)))
                {
                    return true;
                }
            }
            let lane = &steps.lane_of(step).steps;
            let previous = match step > lane.start {
                true => Some((tile, step - 1)),
                false => tile.checked_sub(1).map(|tile| (tile, lane.end - 1)),
            };
            if previous.is_some_and(|(tile, of)| reach(queue, (tile, Image { of, shift }))) {
                return true;
            }
        }
        false
    }
}
