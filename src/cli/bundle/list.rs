//! Describes the contents of a bundle as text.

use bytesize::ByteSize;
use hocket::{Engine, Registered};
use hocket_runtime::bundle::{Contents, ScheduleSummary};
use itertools::{Itertools, chain};

use crate::cli::output;

pub fn overview(contents: &Contents) -> String {
    let Contents { bytes, checksum, table_rows, abi, kernels, shapes, .. } = contents;
    let shapes = shapes.iter().map(|it| format!("{} for {}", it.schedules.len(), it.shape));
    let kernels = kernels.iter().map(|(platform, count)| format!("{count} for {platform}"));
    format!(
        "{}, checksum {checksum}\nschedules: {}\nkernels of ABI {abi}: {}\n\
         table rows: {table_rows}",
        ByteSize(*bytes),
        shapes.format(", "),
        kernels.format(", "),
    )
}

pub fn in_full(contents: &Contents) -> String {
    let (command, overview) = (&contents.command, overview(contents));
    format!("made by {command}\n{overview}\n\n{}\n\n{}", choices(contents), schedules(contents))
}

fn windows(registered: Registered, in_place: bool) -> String {
    match (registered.input, registered.output) {
        (true, true) if in_place => "both",
        (true, true) => "both, apart",
        (true, false) => "input",
        (false, true) => "output",
        (false, false) => "",
    }
    .into()
}

/// A table of what runs for each kind of call and each size.
fn choices(contents: &Contents) -> String {
    let mut table = output::table(["shape", "call", "windows", "up to", "runs", "blocks"]);
    for shape in &contents.shapes {
        for call in &shape.calls {
            let reduction =
                call.reduction.map(|(data_type, operator)| format!("{data_type} {operator}"));
            let invariant = call.invariant.then(|| "invariant".into());
            let name = chain!([call.subject.clone()], reduction, invariant).join(" ");
            for choice in &call.choices {
                let runs = chain!(
                    [choice.algorithm.clone(), choice.protocol.to_string()],
                    choice.direction.map(|direction| direction.to_string()),
                    choice.is_pipelined.then(|| "pipelined".into()),
                    (choice.engine != Engine::Threads).then(|| choice.engine.to_string()),
                );
                table.add_row([
                    shape.shape.clone(),
                    name.clone(),
                    windows(call.registered, call.in_place),
                    choice.up_to.map_or("any size".into(), |bytes| ByteSize(bytes).to_string()),
                    runs.format(" ").to_string(),
                    format!("{}x{}", choice.blocks, choice.threads),
                ]);
            }
        }
    }
    table.trim_fmt()
}

fn schedules(contents: &Contents) -> String {
    let header = ["shape", "algorithm", "protocol", "windows", "root", "numbering", "largest part"];
    let mut table = output::table(header);
    for shape in &contents.shapes {
        for schedule in &shape.schedules {
            let ScheduleSummary { algorithm, protocol, registered, in_place, root, .. } = schedule;
            table.add_row([
                shape.shape.clone(),
                algorithm.clone(),
                protocol.to_string(),
                windows(*registered, *in_place),
                root.map(|root| root.to_string()).unwrap_or_default(),
                if schedule.renumbers { "any" } else { "fixed" }.into(),
                ByteSize(schedule.part_bytes).to_string(),
            ]);
        }
    }
    table.trim_fmt()
}
