//! Prints each rank's tasks, in the order in which they were created.

use hocket_plan::{Area, Image, Place};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::printer::Printer;
use crate::tasks::{LocationId, LocationRef, Task, TaskId, Tasks};

impl Printer {
    /// `slots` is the result of allocating the scratch, if that pass has run. Until then, a
    /// location without a slot has a placeholder for one, as in `scratch[1][t0]`.
    pub fn tasks(&self, tasks: &Tasks, slots: Option<[u32; 4]>) -> String {
        let mut text = self.heading("tasks");
        let placeholders = if slots.is_none() { placeholders(tasks) } else { FxHashMap::default() };
        let name = |location: &LocationRef| {
            let place @ Place { area, rank, .. } = tasks.place(*location);
            let placeholder = placeholders.get(&location.of);
            placeholder.map_or(place.to_string(), |number| format!("{area}[{rank}][t{number}]"))
        };
        let message_of: FxHashMap<TaskId, usize> = (tasks.messages.iter().enumerate())
            .flat_map(|(message, puts)| puts.iter().map(move |&put| (put, message)))
            .collect();

        if let Some(slots) = slots {
            let used = Area::STAGING.into_iter().zip(slots).filter(|&(_, count)| count > 0);
            let used = used.map(|(area, count)| format!("{count} in {area}")).join(", ");
            text.line(0, format_args!("slots: {}", if used.is_empty() { "none" } else { &used }));
        }
        for rank in tasks.representatives() {
            text.line(0, format_args!("rank {rank}"));
            for id in tasks.tasks_of(rank) {
                let (Task { lane, level, .. }, one) = (tasks[id], tasks.moves().get(id));
                let mut notes = self.notes(rank, &one);
                notes.extend(message_of.get(&id).map(|message| format!("message {message}")));
                let replaced = tasks
                    .to(id)
                    .iter()
                    .filter_map(|&new| Some(Image { of: tasks[new.of].replaces?, ..new }));
                notes.extend(replaced.map(|old| format!("overwrites {}", name(&old))));
                let assignment = self.assignment(
                    tasks.to(id).iter().map(name),
                    tasks.from(id).iter().map(name),
                    one.applies.formula(&tasks.moves().formulas),
                );
                let ending = self.ending(&notes, one.origins());
                text.line(1, format_args!("lane {lane}, level {level}: {assignment}{ending}"));
            }
        }
        text.0
    }
}

/// Numbers, from 0 on each rank, the locations that are still waiting for a slot.
fn placeholders(tasks: &Tasks) -> FxHashMap<LocationId, u32> {
    let needs_slot = |location: &LocationId| {
        !tasks.area(*location).is_callers() && !tasks.pinned.contains_key(location)
    };
    tasks
        .representatives()
        .flat_map(|rank| tasks.locations_of(rank).filter(needs_slot).zip(0..))
        .collect()
}
