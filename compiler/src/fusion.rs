//! Fuses a chain of reductions on one rank into one reduction with many operands, so that the
//! partial results stay in registers.
//!
//! The fused reduction combines elements in the order that the author wrote, except that it may
//! swap the first two operands of a reduction. A partial result is fused only if nothing else needs
//! it. A reduction whose images keep the order of their operands is not fused, because the partial
//! result would be in a different position on each rank.

use itertools::Itertools;
use rayon::prelude::*;

use crate::graph::{Graph, Source, ValueId};

pub fn fuse_reductions(graph: &mut Graph) {
    let continues = |&id: &ValueId| graph[id].is_reduction() && partial_result(graph, id).is_some();
    let links: Vec<_> = graph.par_ids().filter(continues).collect();
    let (mut absorbed, mut reversed) = (Vec::new(), Vec::new());
    // Going backwards finds each chain at its last reduction, so each chain is walked only once.
    for last in links.into_iter().rev() {
        if !graph[last].is_reduction() {
            continue;
        }
        let mut link = last;
        loop {
            let (start, inner) = (reversed.len(), partial_result(graph, link));
            if inner.is_none() && link == last {
                break;
            }
            reversed.extend(graph.operands(link).filter(|&operand| Some(operand.of) != inner));
            reversed[start..].reverse();
            let Some(inner) = inner else { break };
            absorbed.push(inner);
            link = inner;
        }
        if link != last {
            reversed.reverse();
            graph.set_operands(last, &reversed);
            reversed.clear();
            let lines = absorbed.iter().map(|&inner| graph[inner].origin);
            let others = lines.filter(|&it| it != graph[last].origin).unique().collect_vec();
            graph.absorbed_origins.extend((!others.is_empty()).then_some((last, others)));
            absorbed.drain(..).for_each(|inner| graph[inner].source = Source::Removed);
        }
    }
}

/// Returns the operand of `value` that can be fused into `value`, if there is one. Only the first
/// two operands qualify, because every operator commutes but floating-point operators do not
/// associate.
fn partial_result(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let may_fuse = |id: ValueId| matches!(graph[id].source, Source::Reduce { keeps_order, .. } if keeps_order.is_empty());
    graph.operands(value).take(2).map(|operand| operand.of).find(|&operand| {
        let inner = &graph[operand];
        may_fuse(operand)
            && may_fuse(value)
            && inner.lane == graph[value].lane
            && graph.multicast(graph.first_operand(operand).of).is_none()
            && inner.outputs.is_empty()
            && graph.uses(operand).nth(1).is_none()
    })
}
