//! Groups the tasks that have the same rank, lane and level into a step.
//!
//! A lane's steps are in order of level. No task of a step depends on another task of that step, so
//! the tasks can run in any order.
//!
//! The puts and gets of a level form a step of their own, before the level's other tasks. Their
//! signals can then be sent without waiting for the local moves.

use std::ops::Range;

use hocket_plan::{Image, LaneId, Place, Rank, StepId, Symmetry};
use itertools::Itertools;

use crate::tasks::{TaskId, Tasks};

/// The position of a step among the steps of all representatives. The steps of one lane are
/// consecutive.
pub type StepIndex = u32;

/// A step of any rank.
pub type StepRef = Image<StepIndex>;

pub struct StepInfo {
    /// The position of the step's lane in [`Steps::lanes`].
    pub lane: u32,
    pub level: u32,
    /// Whether the step's tasks are puts and gets.
    pub is_remote: bool,
    /// The positions of the step's tasks in its lane's list of tasks.
    tasks: Range<u32>,
}

pub struct LaneInfo {
    pub rank: Rank,
    pub id: LaneId,
    pub steps: Range<StepIndex>,
    tasks: Vec<TaskId>,
}

pub struct Steps {
    pub symmetry: Symmetry,
    pub steps: Vec<StepInfo>,
    /// The lanes of all representatives, in order of rank. Every rank has at least one lane.
    pub lanes: Vec<LaneInfo>,
}

/// Returns the lanes of `rank`, each with its steps. The caller fills in [`StepInfo::lane`] and
/// [`LaneInfo::steps`], which depend on the other ranks.
fn lanes_of(tasks: &Tasks, rank: Rank) -> Vec<(LaneInfo, Vec<StepInfo>)> {
    let key = |id: TaskId| {
        let task = &tasks[id];
        // Each rank accesses the next higher rank first, so that not all ranks access the same peer
        // at the same time.
        let distance = |place: Place| place.rank.0.wrapping_sub(rank.0);
        let farthest = tasks.places(id).map(distance).fold(0, u32::max);
        (task.lane, (task.level, !task.is_remote), farthest, id)
    };
    let mut own = tasks.tasks_of(rank).map(key).collect_vec();
    own.sort_unstable();

    let mut rest = &own[..];
    let lane = |id| {
        let own = rest.split_off(..rest.partition_point(|task| task.0 == id)).unwrap_or_default();
        let steps = own.chunk_by(|a, b| a.1 == b.1).scan(0, |end, step| {
            let (level, is_local) = step[0].1;
            let tasks = std::mem::replace(end, *end + step.len() as u32)..*end;
            Some(StepInfo { lane: 0, level, is_remote: !is_local, tasks })
        });
        let tasks = own.iter().map(|task| task.3).collect();
        (LaneInfo { rank, id, steps: 0..0, tasks }, steps.collect())
    };
    (0..=own.last().map_or(0, |task| task.0.0)).map(LaneId).map(lane).collect()
}

impl Steps {
    pub fn group(tasks: &Tasks) -> Self {
        let by_rank = tasks.for_ranks(|rank| lanes_of(tasks, rank));
        let count = by_rank.iter().flatten().map(|(_, steps)| steps.len()).sum();
        let (mut steps, mut lanes) = (Vec::with_capacity(count), Vec::new());
        for (info, own) in by_rank.into_iter().flatten() {
            let (first, lane) = (steps.len() as StepIndex, lanes.len() as u32);
            steps.extend(own.into_iter().map(|step| StepInfo { lane, ..step }));
            lanes.push(LaneInfo { steps: first..steps.len() as StepIndex, ..info });
        }
        Self { symmetry: Symmetry::clone(tasks.action()), steps, lanes }
    }

    pub fn tasks(&self, step: StepIndex) -> &[TaskId] {
        let range = &self.steps[step as usize].tasks;
        &self.lane_of(step).tasks[range.start as usize..range.end as usize]
    }

    /// The position of a step's lane in [`Steps::lanes`].
    pub fn lane(&self, step: StepIndex) -> u32 {
        self.steps[step as usize].lane
    }

    /// Identifies the lane of a step of any rank.
    pub fn lane_ref(&self, step: StepRef) -> Image<u32> {
        Image { of: self.lane(step.of), shift: step.shift }
    }

    pub fn rank(&self, step: StepRef) -> Rank {
        self.symmetry.rank(self.lane_of(step.of).rank, step.shift)
    }

    pub fn level(&self, step: StepIndex) -> u32 {
        self.steps[step as usize].level
    }

    pub fn lane_of(&self, step: StepIndex) -> &LaneInfo {
        &self.lanes[self.steps[step as usize].lane as usize]
    }

    /// A step's position in its lane.
    pub fn id(&self, step: StepIndex) -> StepId {
        StepId(step - self.lane_of(step).steps.start)
    }

    /// Returns, for each representative, the positions of its lanes in [`Steps::lanes`].
    pub fn ranks(&self) -> impl Iterator<Item = Range<usize>> {
        let counts = self.lanes.chunk_by(|a, b| a.rank == b.rank).map(<[_]>::len);
        counts.scan(0, |end, count| Some(std::mem::replace(end, *end + count)..*end))
    }
}
