//! Writes the dataflow graph in Graphviz's language.

use hocket_plan::Trace;
use petgraph::dot::{Config, Dot};
use petgraph::graph::{DiGraph, NodeIndex};

use crate::graph::{Graph, Source, ValueId};

pub fn write(graph: &Graph, trace: &Trace) -> String {
    let label = |id: ValueId| {
        let (rank, origin) = (graph[id].rank, &trace.origins[graph[id].origin.index()]);
        let what = match graph[id].source {
            Source::Input(chunk) => format!("input[{rank}][{chunk}]"),
            Source::Formula(_) => format!("compute on {rank}\n{origin}"),
            Source::Reduce { .. } => format!("reduce on {rank}\n{origin}"),
            _ => format!("to {rank}\n{origin}"),
        };
        let outputs = graph.outputs(id).map(|chunk| format!("\noutput[{rank}][{chunk}]"));
        outputs.fold(what, |label, output| label + &output).replace('&', "&amp;")
    };
    let mut labelled = DiGraph::<String, &str>::new();
    let mut nodes = vec![NodeIndex::end(); graph.bound()];
    for id in graph.ids() {
        nodes[id.index()] = labelled.add_node(label(id));
        for operand in graph.operands(id) {
            labelled.add_edge(nodes[operand.of.index()], nodes[id.index()], "");
        }
    }
    Dot::with_config(&labelled, &[Config::EdgeNoLabel]).to_string()
}
