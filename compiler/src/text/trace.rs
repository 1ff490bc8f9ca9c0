//! Prints a trace, with an assignment for each operation.

use hocket_plan::{BufferId, Cell, Hints, LaneId, Target, Trace};

use super::printer::Printer;

/// Returns a trace as text, with a line for each copy or reduction in the order of the program.
pub fn print_trace(trace: &Trace, target: &Target) -> String {
    let printer = Printer::of_trace(trace, target);
    let mut text = printer.heading("trace");
    let statement = |position: usize| {
        let (operation, sources, destinations) = trace.operation(position);
        let sources = sources.iter().map(|source| cell_name(&source.cell));
        let formula = operation.formula.map(|id| &trace.formulas[id.index()]);
        let assignment = printer.assignment(destinations.iter().map(cell_name), sources, formula);
        hints(operation.hints) + &assignment + &printer.ending(&[], [operation.origin])
    };
    for group in trace.groups() {
        match group.len() {
            0 => {}
            1 => text.line(0, statement(group.start)),
            _ => {
                text.line(0, "step {");
                group.for_each(|position| text.line(1, statement(position)));
                text.line(0, "}");
            }
        }
    }
    text.0
}

/// Scratch buffers are numbered in the order of their creation. Their names in the program would
/// not tell them apart, because a loop or a call can run one declaration many times.
fn cell_name(&Cell { buffer, rank, chunk }: &Cell) -> String {
    let buffer = match buffer {
        Trace::INPUT => "input".into(),
        Trace::OUTPUT => "output".into(),
        BufferId(id) => format!("scratch{}", id - Trace::OUTPUT.0 - 1),
    };
    format!("{buffer}[{rank}][{chunk}]")
}

fn hints(Hints { on, lane, via_nvls }: Hints) -> String {
    let hints = [
        (lane != LaneId(0)).then(|| format!("lane {lane}: ")),
        via_nvls.then(|| "via nvls: ".into()),
        on.map(|rank| format!("on {rank}: ")),
    ];
    hints.into_iter().flatten().collect()
}
