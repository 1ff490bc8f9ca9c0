//! Gives all puts of a message the same level, so that they are sent in one step.
//!
//! After this pass, a message has the lowest level at which all its sources are ready. Every other
//! task has the lowest level that its own sources then allow.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::tasks::{TaskId, Tasks};

pub fn align_messages(tasks: &mut Tasks) {
    if tasks.messages.iter().any(|puts| puts.len() > 1) {
        assign(tasks, |_| 0);
    }
}

/// Gives each task the lowest level that its sources, its message and `floor` allow.
pub fn assign(tasks: &mut Tasks, floor: impl Fn(TaskId) -> u32) {
    let messages = std::mem::take(&mut tasks.messages);
    let message_of: FxHashMap<TaskId, &[TaskId]> =
        messages.iter().flat_map(|puts| puts.iter().map(|&put| (put, &puts[..]))).collect();
    let mut has_level = vec![false; tasks.task_bound()];
    let mut pending = Vec::new();
    for next in tasks.ids().collect_vec() {
        pending.push(next);
        while let Some(&task) = pending.last() {
            if has_level[task.index()] {
                pending.pop();
                continue;
            }
            let together = message_of.get(&task).copied().unwrap_or(std::slice::from_ref(&task));
            let (waiting, mut level) = (pending.len(), floor(task));
            for location in together.iter().flat_map(|&member| tasks.from(member)) {
                match tasks[location.of].writer.map(|writer| writer.of) {
                    Some(writer) if !has_level[writer.index()] => pending.push(writer),
                    Some(writer) => level = level.max(tasks[writer].level + 1),
                    None => {}
                }
            }
            for &member in together.iter().filter(|_| pending.len() == waiting) {
                (tasks[member].level, has_level[member.index()]) = (level, true);
            }
        }
    }
    tasks.messages = messages;
}
