//! Makes the tasks correct for in-place calls, in which writing an output chunk destroys the input
//! chunk at the same address.
//!
//! After this pass, every such write is at a higher level than all other tasks that read the input
//! chunk, and the output's location `replaces` the input's. Where the readers are not at lower
//! levels already, the value is written to scratch, and a new task copies it to the output later.
//! No task depends on that copy, so no other level changes.

use hocket_plan::{Area, Collective, Element, Formula, Function, Place, Rank};

use crate::tasks::{Attributes, LocationId, Task, Tasks};

/// An output chunk and the input chunk that writing it destroys.
struct Overlap {
    input: LocationId,
    output: LocationId,
    /// The level to which the write has to be delayed, if it comes too early.
    delay: Option<u32>,
}

pub fn protect_inputs(tasks: &mut Tasks, collective: &Collective, pieces: u32) {
    let overlaps = tasks.for_ranks(|rank| overlaps(tasks, collective, pieces, rank));
    for Overlap { input, output, delay } in overlaps.into_iter().flatten() {
        let element = collective.element(Area::Output, tasks.place(output).chunk / pieces);
        let output = delay.map_or(output, |level| stage(tasks, output, element, level));
        tasks[output].replaces = Some(input);
    }
}

fn overlaps(tasks: &Tasks, collective: &Collective, pieces: u32, rank: Rank) -> Vec<Overlap> {
    if !collective.uses_input(rank) {
        return Vec::new();
    }
    let mut inputs = vec![None; (collective.input_parts() * pieces) as usize];
    let mut outputs = Vec::new();
    for location in tasks.locations_of(rank) {
        match tasks.place(location) {
            Place { area: Area::Input, chunk, .. } => inputs[chunk as usize] = Some(location),
            Place { area: Area::Output, chunk, .. } => outputs.push((location, chunk)),
            _ => {}
        }
    }
    let overlap = |(output, chunk): (LocationId, u32)| {
        let input = inputs[collective.input_under(rank, chunk, pieces)? as usize]?;
        let writer = tasks[output].writer.expect("an output has a writer");
        let is_plain = collective.signature().is_none()
            && !matches!(tasks.attributes(writer.of).applies, Function::Formula(_));
        if is_plain
            && tasks.from(writer.of) == [tasks.action().unshifted(input.into(), writer.shift)]
        {
            return None;
        }
        let others = tasks.readers(input).filter(|&task| task != writer);
        let last_read = others.map(|task| tasks[task.of].level).max();
        let delay =
            last_read.filter(|&level| level >= tasks[writer.of].level).map(|level| level + 1);
        Some(Overlap { input, output, delay })
    };
    outputs.into_iter().filter_map(overlap).collect()
}

/// Moves the output `location` into scratch, and adds a task at `level` that copies it to the
/// output. Returns the output's new location.
fn stage(tasks: &mut Tasks, location: LocationId, element: Element, level: u32) -> LocationId {
    let Place { rank, chunk, .. } = tasks.place(location);
    let is_remote =
        tasks.readers(location).chain(tasks[location].writer).any(|it| tasks[it.of].is_remote);
    tasks.place_mut(location).area = if is_remote { Area::Network } else { Area::Scratch };
    tasks.pinned.remove(&location);
    let output = tasks.add_location(Area::Output, rank, chunk);
    let writer = tasks[location].writer.expect("an output has a writer");
    let copy = Task { rank, lane: tasks[writer.of].lane, level, is_remote: false };
    let piece = tasks.action().piece(tasks.attributes(writer.of).piece, writer.shift);
    let (origin, applies) =
        (tasks.origin_of(location), tasks.function_for(Formula::plain(element, 1)));
    tasks.add(
        copy,
        Attributes { piece, origin, applies, ..Default::default() },
        &[location.into()],
        &[output],
    );
    output.of
}
