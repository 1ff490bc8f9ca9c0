//! Spreads the work of a pipelined schedule over more levels, so that the scratch that it needs at
//! any one time does not grow with the number of ranks. The scratch is divided among the slots, so
//! fewer slots make for longer network messages.
//!
//! After this pass, the puts and gets that had one level and many peers are divided into *waves* at
//! consecutive levels. Every task that only prepares data for the network has the highest level
//! that its consumers allow, so it makes its data just in time.

use std::collections::{BTreeMap, BTreeSet};

use hocket_plan::{Image, Rank};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::levels;
use crate::tasks::{TaskId, Tasks};

/// A level is divided into waves if some rank has peers at more than this many distances in it.
const MAX_DISTANCES: usize = 2;

/// Returns whether any task uses the network.
pub fn spread(tasks: &mut Tasks) -> bool {
    let remote = tasks.ids().filter(|&id| tasks[id].is_remote).collect_vec();
    if remote.is_empty() {
        return false;
    }
    let floors = wave_levels(tasks, &remote);
    if !floors.is_empty() {
        levels::assign(tasks, |id| floors.get(&id).copied().unwrap_or(0));
    }
    delay_preparations(tasks);
    true
}

/// How far a put or a get reaches, the shorter way around the ring of all ranks.
///
/// A rank thus sends to a peer in the wave in which it receives from that peer. An in-place
/// alltoall needs that, because what it receives overwrites what it sends.
fn distance(tasks: &Tasks, id: TaskId) -> u32 {
    let (action, ranks, own) = (tasks.action(), tasks.rank_count(), tasks[id].rank);
    // Both directions are measured from a representative, so all images of a pair of ranks agree.
    let ahead = |from: Rank, to: Rank| {
        let Image { of: from, shift } = action.split(from);
        (action.rank(to, action.inverse(shift)).0 + ranks - from.0) % ranks
    };
    tasks.places(id).map(|it| ahead(own, it.rank).min(ahead(it.rank, own))).fold(0, u32::max)
}

/// Returns the lowest level for each put or get that belongs to a wave. A wave has one distance.
fn wave_levels(tasks: &Tasks, remote: &[TaskId]) -> FxHashMap<TaskId, u32> {
    let mut by_level = BTreeMap::<u32, Vec<(TaskId, u32)>>::new();
    for &id in remote {
        by_level.entry(tasks[id].level).or_default().push((id, distance(tasks, id)));
    }
    let (mut floors, mut added_levels) = (FxHashMap::default(), 0);
    for (level, members) in by_level {
        let mut by_rank = members.chunk_by(|a, b| tasks[a.0].rank == tasks[b.0].rank);
        if by_rank.any(|own| own.iter().map(|it| it.1).unique().nth(MAX_DISTANCES).is_some()) {
            let waves = members.iter().map(|it| it.1).collect::<BTreeSet<_>>();
            let waves = waves.into_iter().collect_vec();
            for (id, distance) in members {
                let wave = waves.partition_point(|&other| other < distance) as u32;
                floors.insert(id, level + added_levels + wave);
            }
            added_levels += waves.len() as u32 - 1;
        }
    }
    floors
}

fn delay_preparations(tasks: &mut Tasks) {
    let order = tasks.by_level();
    let mut needs_network = vec![false; tasks.task_bound()];
    for &id in &order {
        needs_network[id.index()] =
            tasks[id].is_remote || tasks.producers(id).any(|it| needs_network[it.index()]);
    }
    for &id in order.iter().rev().filter(|id| !needs_network[id.index()]) {
        if let Some(first_read) = tasks.consumers(id).map(|it| tasks[it].level).min() {
            tasks[id].level = first_read - 1;
        }
    }
}
