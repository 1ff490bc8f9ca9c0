//! Chooses the memory of multicasts, and marks the moves that an NVLink switch can make.
//!
//! A side of a move is marked only if it is the same chunk on every rank of the domain, because the
//! switch needs one address for all ranks. Placement calls [`assign`] to arrange that. The pass
//! itself is [`mark_sides`], which runs after the passes that can add or move destinations.
//!
//! The *hub* of a multicast is the rank that reads or writes all the others. Chunks are given as
//! they are in the image of the multicast whose hub is a representative.

use hocket_plan::{Action, Area, Direction, Image, Sides, Target};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::graph::{Batch, BatchId, Graph, Source, ValueId};
use crate::tasks::{LocationRef, Multicast, Tasks};

/// Chooses the chunk that each multicast uses on all its ranks. That is a chunk of a registered
/// buffer if all ranks hold the value in the same chunk, and otherwise a scratch slot, whose number
/// the scratch pass chooses.
pub fn assign(graph: &Graph, target: &Target) -> FxHashMap<BatchId, Multicast> {
    let in_window = |id: ValueId| {
        let operand = graph.first_operand(id);
        match (graph[id].source, graph[operand.of].source) {
            (Source::Transfer { direction: Some(Direction::Push), .. }, _) => {
                let from_hub = graph.action.unshifted(id.into(), operand.shift);
                Some((Area::Output, graph.outputs(from_hub).next()?))
            }
            (_, Source::Input(chunk)) => {
                Some((Area::Input, graph.action.chunk(Area::Input, chunk, operand.shift)))
            }
            _ => None,
        }
    };
    if graph.batches.iter().all(|&batch| batch == Batch::Message) {
        return FxHashMap::default();
    }
    // The transfers of one multicast are consecutive, because one operation added them all.
    let transfers = graph.ids().filter_map(|id| Some((graph.multicast(id)?, id))).collect_vec();
    let place = |transfers: &[(BatchId, ValueId)]| {
        let (batch, _) = transfers[0];
        let Batch::Multicast { members } = graph.batches[batch.index()] else { return None };
        let shared =
            transfers.iter().map(|&(_, id)| in_window(id)).all_equal_value().ok().flatten();
        let exposed = shared.filter(|&(area, _)| target.registered.exposes(area));
        let (area, chunk) = exposed.unwrap_or((Area::Scratch, 0));
        Some((batch, Multicast { batch, members, area, chunk }))
    };
    transfers.chunk_by(|a, b| a.0 == b.0).filter_map(place).collect()
}

/// Returns the symmetry of the tasks. Several images of a multicast can be in one domain, and then
/// each needs slots of its own. So the slots rotate with the axes inside the domains.
pub fn action(
    graph: &Graph,
    target: &Target,
    multicasts: &FxHashMap<BatchId, Multicast>,
) -> Action {
    let has_slots = multicasts.values().any(|multicast| multicast.area == Area::Scratch);
    let within = has_slots.then(|| graph.action.axes_within(&target.domains, target.ranks));
    graph.action.with_slots(within.flatten().unwrap_or_default())
}

/// Marks each side of a task that consists of all the locations of one multicast, and of no others.
pub fn mark_sides(tasks: &mut Tasks) {
    if tasks.pinned.is_empty() {
        return;
    }
    for id in tasks.ids().collect_vec() {
        let (from, to) = (is_whole(tasks, tasks.from(id)), is_whole(tasks, tasks.to(id)));
        tasks.attributes_mut(id).multicast = Sides { from, to };
    }
}

fn is_whole(tasks: &Tasks, side: &[LocationRef]) -> bool {
    let with_hub = |location: &LocationRef| {
        let Image { of: multicast, shift } = tasks.pinned.get(&location.of)?;
        Some((multicast, tasks.action().add(*shift, location.shift)))
    };
    let multicast = side.iter().map(with_hub).all_equal_value().ok().flatten();
    let mut ranks = side.iter().map(|&location| tasks.place(location).rank);
    multicast.is_some_and(|(own, _)| own.members as usize == side.len() && ranks.all_unique())
}
