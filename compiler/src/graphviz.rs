//! Draws the dataflow graph.

use hocket_plan::Trace;
use petgraph::dot::{Config, Dot};

use crate::graph::{Graph, Source, Value};

pub fn write(graph: &Graph, trace: &Trace) -> String {
    let label = |value: &Value| {
        let rank = value.rank;
        let origin = &trace.origins[value.origin.index()];
        let what = match value.source {
            Source::Input(chunk) => format!("input[{rank}][{chunk}]"),
            Source::Reduce => format!("reduce on {rank}\n{origin}"),
            Source::Transfer(_) => format!("to {rank}\n{origin}"),
        };
        let outputs = value.outputs.iter().map(|chunk| format!("\noutput[{rank}][{chunk}]"));
        outputs.fold(what, |label, output| label + &output)
    };
    let labelled = graph.0.map(|_, value| label(value), |_, &position| position);
    Dot::with_config(&labelled, &[Config::EdgeNoLabel]).to_string()
}
