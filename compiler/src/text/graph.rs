//! Prints the dataflow graph, with a line such as `rank 1: v4 = reduce(v2, v3)` for each value.

use hocket_plan::{LaneId, Shift};
use itertools::Itertools;

use super::printer::Printer;
use crate::graph::{Graph, Source, Value, ValueRef};

impl Printer {
    pub fn graph(&self, graph: &Graph) -> String {
        let mut text = self.heading("graph");
        let name = |value: ValueRef| match value.shift {
            Shift::NONE => format!("v{}", value.of.index()),
            _ => format!("v{} of rank {}", value.of.index(), graph.rank(value)),
        };
        for id in graph.ids() {
            let Value { rank, source, lane, origin, .. } = graph[id];
            let operands = graph.operands(id).map(name).join(", ");
            let (definition, note) = match source {
                Source::Input(chunk) => (format!("input[{rank}][{chunk}]"), None),
                Source::Reduce { completes, .. } => {
                    (format!("reduce({operands})"), completes.then(|| "completes".into()))
                }
                Source::Formula(formula) => (format!("formula{formula}({operands})"), None),
                Source::Transfer { direction, .. } => {
                    (format!("transfer({operands})"), direction.map(|it| it.to_string()))
                }
                Source::Removed => unreachable!("`ids` skips the removed values"),
            };
            let notes = [
                note,
                graph.multicast(id).map(|batch| format!("multicast {}", batch.index())),
                graph.message(id).map(|batch| format!("message {}", batch.index())),
                (lane != LaneId(0)).then(|| format!("lane {lane}")),
            ];
            let absorbed = graph.absorbed_origins.get(&id).into_iter().flatten().copied();
            let origins = absorbed.chain([origin]).chain(graph.output_origins(id));
            let ending = self.ending(&notes.into_iter().flatten().collect_vec(), origins);
            let outputs = graph.outputs(id).map(|chunk| format!("output[{rank}][{chunk}]"));
            let names = std::iter::once(name(id.into())).chain(outputs).join(", ");
            text.line(0, format_args!("rank {rank}: {names} = {definition}{ending}"));
        }
        text.0
    }
}
