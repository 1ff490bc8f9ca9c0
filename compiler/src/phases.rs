//! Gives each phase of a pipelined schedule lanes of its own.
//!
//! A lane runs its steps one after another, so a link is idle while the lane copies data into the
//! scratch or out of it. Separate lanes work on different tiles at the same time.
//!
//! After this pass, tasks share a lane only if they shared one before and are in the same phase,
//! unless the target has too few lanes. The pass changes no level and no move, so the schedule
//! computes the same bits.

use std::collections::BTreeSet;

use hocket_plan::{Function, LaneId};
use itertools::Itertools;

use crate::tasks::{TaskId, Tasks};

/// The phases, in the order in which data passes through them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    /// The task takes the input to where another task needs it.
    Load,
    /// The task works on a reduction, up to its last operand.
    Reduce,
    /// The task passes on a finished reduction, or data that is not reduced at all.
    Share,
    /// The task writes outputs that no other task reads.
    Store,
}

const PHASES: [Phase; 4] = [Phase::Load, Phase::Reduce, Phase::Share, Phase::Store];

/// All lanes get equally many blocks. So a phase joins its neighbour if the busiest phase has more
/// than this many times its work.
const MAX_IMBALANCE: u64 = 8;

/// Returns whether any lane was split.
pub fn split_lanes(tasks: &mut Tasks, most_lanes: u32) -> bool {
    let order = tasks.by_level();
    let phases = phases(tasks, &order);
    let mut work = [0; PHASES.len()];
    order.iter().for_each(|&id| work[phases[id.index()] as usize] += accesses(tasks, id));
    let busiest = work.into_iter().fold(0, u64::max);
    let kept = PHASES.into_iter().filter(|&it| work[it as usize] * MAX_IMBALANCE >= busiest);
    let kept = kept.collect_vec();
    if kept.len() < 2 || busiest == 0 || most_lanes < 2 {
        return false;
    }

    let key = |tasks: &Tasks, id: TaskId| {
        let later = kept.iter().find(|&&phase| phase >= phases[id.index()]);
        (*later.unwrap_or(&kept[kept.len() - 1]), tasks[id].lane)
    };
    let keys = order.iter().map(|&id| key(tasks, id)).dedup().collect::<BTreeSet<_>>();
    let keys = keys.into_iter().collect_vec();
    for &id in &order {
        let own = key(tasks, id);
        tasks[id].lane = LaneId(keys.partition_point(|&other| other < own) as u32 % most_lanes);
    }
    true
}

/// Returns the phase of each task. `order` lists the tasks by level.
fn phases(tasks: &Tasks, order: &[TaskId]) -> Vec<Phase> {
    let reduces = order.iter().any(|&id| tasks.attributes(id).applies == Function::Finish);
    let mut is_finished = vec![!reduces; tasks.task_bound()];
    let mut phases = vec![Phase::Load; tasks.task_bound()];
    for &id in order {
        let shares = !reduces || tasks.producers(id).any(|it| is_finished[it.index()]);
        is_finished[id.index()] = shares || tasks.attributes(id).applies == Function::Finish;
        let is_local = !tasks[id].is_remote;
        phases[id.index()] = match () {
            _ if is_local && tasks.consumers(id).next().is_none() => Phase::Store,
            _ if is_local && tasks.producers(id).next().is_none() => Phase::Load,
            _ if shares => Phase::Share,
            _ => Phase::Reduce,
        };
    }
    phases
}

/// The number of chunks that a task reads and writes.
fn accesses(tasks: &Tasks, id: TaskId) -> u64 {
    (tasks.from(id).len() + tasks.to(id).len()) as u64
}
