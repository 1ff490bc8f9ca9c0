//! The result of one simulation, and its forms as text.

use bytesize::ByteSize;
use hocket_tuner::Usage;
use itertools::Itertools;
use serde::Serialize;

use super::call::Outcome;
use crate::cli::output;

const IGNORES_FAILURES: &str = "note: a machine this large is simulated without its failed parts";

#[derive(Serialize)]
pub struct Row {
    pub algorithm: String,
    pub ranks: u32,
    pub bytes: u64,
    pub time_us: f64,
    pub algbw_gbps: f64,
    pub busbw_gbps: f64,
    pub bound_us: Option<f64>,
    pub blocks: u32,
    pub slice_bytes: u32,
    pub tiles: u32,
    pub is_pipelined: bool,
    pub bottleneck: String,
    pub bottleneck_busy: f64,
    pub busiest_link: Option<String>,
    pub busiest_link_busy: Option<f64>,
    pub ignores_failures: bool,
    pub machine: String,
    /// The name of the row's line in a plot.
    #[serde(skip)]
    pub series: String,
}

fn percent(part: f64) -> String {
    format!("{:.1}%", 100.0 * part)
}

impl Row {
    pub fn new(&Outcome { ref schedule, bytes, ref estimate }: &Outcome) -> Self {
        let (model, time_us, slicing) = (&schedule.model, estimate.time_us, estimate.slicing);
        let (collective, (bottleneck, bottleneck_us)) =
            (&model.program().collective, model.bottleneck(estimate));
        // An ideal machine needs no time for a collective of one rank.
        let over_time = |amount: f64| if time_us > 0.0 { amount / time_us } else { 0.0 };
        let describe = |usage: Usage| model.machine().name(usage.resource);
        Self {
            algorithm: schedule.algorithm.name().into(),
            ranks: collective.ranks,
            bytes,
            time_us,
            algbw_gbps: over_time(bytes as f64 / 1e3),
            busbw_gbps: over_time(bytes as f64 / 1e3) * collective.bus_factor(),
            bound_us: schedule.bound.as_ref().map(|bound| bound(bytes)),
            blocks: estimate.blocks,
            slice_bytes: slicing.slice_bytes,
            tiles: slicing.tiles,
            is_pipelined: schedule.is_pipelined,
            bottleneck: bottleneck.name(model.machine()),
            bottleneck_busy: over_time(bottleneck_us),
            busiest_link: estimate.busiest_link.map(describe),
            busiest_link_busy: estimate.busiest_link.map(|link| over_time(link.busy_us)),
            ignores_failures: model.ignores_failures(),
            machine: schedule.machine.clone(),
            series: String::new(),
        }
    }

    /// The rate as a percentage of the highest rate that the lower bound allows.
    fn of_bound(&self) -> Option<String> {
        self.bound_us.filter(|_| self.time_us > 0.0).map(|bound| percent(bound / self.time_us))
    }

    pub fn sentences(&self) -> String {
        let Self { algorithm, ranks, time_us, algbw_gbps, busbw_gbps, blocks, tiles, .. } = self;
        let (size, slice) = (ByteSize(self.bytes), ByteSize(self.slice_bytes.into()));
        let busy = |what: &str, part| format!("{what}, {} of the time", percent(part));
        let pipelined = if self.is_pipelined { ", pipelined" } else { "" };
        let mut lines = vec![
            format!("{algorithm} of {size} on {ranks} ranks: {time_us:.2} us, simulated"),
            format!("algbw: {algbw_gbps:.2} GB/s, busbw: {busbw_gbps:.2} GB/s"),
            format!("blocks: {blocks}, tiles: {tiles}, slice: {slice}{pipelined}"),
            format!("bottleneck: {}", busy(&self.bottleneck, self.bottleneck_busy)),
        ];
        let link = self.busiest_link.as_ref().filter(|&link| *link != self.bottleneck);
        let link = link.zip(self.busiest_link_busy);
        lines.extend(link.map(|(link, part)| format!("busiest link: {}", busy(link, part))));
        lines.extend(
            self.bound_us
                .zip(self.of_bound())
                .map(|(bound, part)| format!("lower bound: {bound:.2} us, {part} of this time")),
        );
        lines.extend(self.ignores_failures.then(|| IGNORES_FAILURES.into()));
        lines.join("\n")
    }
}

pub fn table(rows: &[Row]) -> String {
    let rates = ["time (us)", "algbw (GB/s)", "busbw (GB/s)"];
    let header = [&["algorithm", "size"][..], &rates, &["of bound", "blocks", "bottleneck"]];
    let mut table = output::table(header.concat());
    for row in rows {
        let figures = [row.time_us, row.algbw_gbps, row.busbw_gbps].map(|it| format!("{it:.2}"));
        let bottleneck = format!("{}, {}", row.bottleneck, percent(row.bottleneck_busy));
        let rest = [row.of_bound().unwrap_or_default(), row.blocks.to_string(), bottleneck];
        let what = [row.algorithm.clone(), ByteSize(row.bytes).to_string()];
        table.add_row([&what[..], &figures, &rest].concat());
    }
    let note = rows.iter().any(|row| row.ignores_failures).then_some(IGNORES_FAILURES);
    [table.trim_fmt()].into_iter().chain(note.map(String::from)).join("\n")
}
