//! Removes the values that no output depends on.
//!
//! After this pass, every value in the graph is an output or has a user. The later passes can
//! therefore assume that whatever they store is read.

use std::collections::BinaryHeap;

use rayon::prelude::*;

use crate::graph::{Graph, Source};

pub fn remove(graph: &mut Graph) {
    let is_unused =
        |graph: &Graph, id| graph.outputs(id).next().is_none() && graph.uses(id).next().is_none();
    let mut candidates: BinaryHeap<_> =
        graph.par_ids().filter(|&id| is_unused(graph, id)).collect();
    // The heap yields the highest id first. A value is thus checked after all its users, and the
    // duplicates of a value come out one after another.
    let mut checked = None;
    while let Some(value) = candidates.pop() {
        if checked.replace(value) != Some(value) && is_unused(graph, value) {
            graph[value].source = Source::Removed;
            candidates.extend(graph.operands(value).map(|operand| operand.of));
        }
    }
}
