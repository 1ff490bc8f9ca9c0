//! `hocket explain`.

use bytesize::ByteSize;
use clap::Args;
use hocket::{Algorithm, DataType, Direction, Error, Hardware, Library, NicReach, Protocol};
use hocket_engine::selection::{Candidate, Verdict, refused, switching};
use hocket_plan::ReductionOrder;
use hocket_runtime::{Choice, Recipe};
use hocket_tuner::{Model, SimulatedMachine};
use itertools::{Itertools, chain};
use serde::Serialize;
use serde_json::json;

use super::flags::{Buffers, Execution, Instance, load, named, size};
use super::output::{self, Report};
use super::query::Arguments;
use super::simulated::{Simulated, hardware};

#[derive(Args)]
pub struct Explain {
    /// A collective, or an algorithm to explain a call that names this algorithm
    #[arg(value_name = "COLLECTIVE|ALGO")]
    subject: String,
    /// The size of the larger of a rank's two buffers
    #[arg(long, default_value = "1MiB", value_parser = size)]
    size: u64,
    /// Files with algorithms to consider in addition to the built-in ones
    #[arg(long = "with", value_name = "ALGO", value_delimiter = ',')]
    added: Vec<String>,
    #[command(flatten)]
    instance: Instance,
    #[command(flatten)]
    simulated: Simulated,
    /// Whether peers can address the caller's buffers
    #[arg(long, default_value = "plain", value_parser = named::<Buffers>())]
    buffers: Buffers,
    /// The type of elements
    #[arg(long = "dtype", default_value = "f32", value_parser = named::<DataType>())]
    data_type: DataType,
    /// Force a protocol
    #[arg(long, value_parser = named::<Protocol>())]
    protocol: Option<Protocol>,
    /// Whether the algorithm's phases overlap, each in lanes of its own
    #[arg(long)]
    pipeline: Option<bool>,
    /// Reduce every element in the same order, whatever the size of the call
    #[arg(long)]
    invariant: bool,
    #[command(flatten)]
    execution: Execution,
}

#[derive(Serialize)]
struct Row {
    algorithm: String,
    is_built_in: bool,
    protocol: String,
    direction: Option<String>,
    /// Whether the data is copied through scratch although the network could reach the buffers.
    is_staged: bool,
    is_pipelined: bool,
    /// `chosen`, `slower`, `as quick`, `the same` or `ruled out`.
    verdict: &'static str,
    why: String,
    time_us: Option<f64>,
    /// The time with the skew that `--skew` gives, of which the selection knows nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    skewed_time_us: Option<f64>,
    launch: Option<Launch>,
}

#[derive(Serialize)]
struct Launch {
    engine: String,
    blocks: u32,
    threads: u32,
    slice_bytes: u32,
    tiles: u32,
}

impl Explain {
    pub fn run(&self) -> Result<Report, Error> {
        let subject = self.instance.subject(&self.subject)?;
        let (own, kind) = (subject.algorithm().cloned(), subject.kind());
        let added: Vec<_> = self.added.iter().map(|it| load(it, &[])).try_collect()?;
        if let Some(other) = added.iter().find(|it| own.is_some() || it.kind() != kind) {
            let (name, subject) = (other.name(), &self.subject);
            return Err(Error::Usage(format!("{name} cannot run a call of {subject}")));
        }
        if let Some(name) = added.iter().map(Algorithm::name).duplicates().next() {
            return Err(Error::Usage(format!("two of the algorithms are named `{name}`")));
        }
        let target = self.instance.target(own.as_ref(), self.simulated.ranks)?;
        let machine = self.simulated.machine(&self.instance, &target)?;
        let hardware = hardware(&machine);
        let order = ReductionOrder::by_nodes(target.ranks, &target.nodes);

        let mut tuning = self.execution.tuning();
        (tuning.protocol, tuning.pipeline) = (self.protocol, self.pipeline);
        let arguments = Arguments {
            bytes: self.size,
            data_type: self.data_type,
            operator: self.execution.operator,
            root: target.root,
            buffers: self.buffers,
            in_place: self.execution.in_place,
            invariant: self.invariant,
            tuning,
        };
        let mut query = arguments.query(kind, &hardware, &order)?;
        query.algorithm = own.as_ref().map(Algorithm::name);
        let bytes = query.bytes;
        let given = chain(added, own.clone()).collect_vec();
        let library = given.iter().cloned().fold(Library::new(), Library::with);
        let (candidates, stored) = library.explain(&query)?;

        let chosen = match &candidates[0].verdict {
            Verdict::Simulated(estimate, _) => estimate.time_us,
            _ => return Err(nothing_fits(&candidates, &hardware)),
        };
        let row = |(index, it)| Row::new(it, index == 0, chosen, &machine);
        let mut rows = candidates.iter().enumerate().map(row).collect_vec();
        for (row, Candidate { choice, .. }) in rows.iter_mut().zip(&candidates) {
            let is_wanted = self.execution.skew.skew > 0.0 && row.time_us.is_some();
            row.skewed_time_us =
                is_wanted.then(|| self.skewed_time(choice, &given, &machine, bytes)).transpose()?;
        }
        let (subject, size, ranks) = (&self.subject, ByteSize(bytes), target.ranks);
        let in_words = |Choice { recipe, blocks, threads, .. }: &Choice| {
            format!("{} {blocks}x{threads}", describe_recipe(recipe, hardware.nic_reach))
        };
        let stored = stored.as_ref().map(in_words);
        let runs = stored.clone().unwrap_or_else(|| in_words(&candidates[0].choice));
        let is_precompiled = library.is_precompiled(&query)?;
        let source = if is_precompiled { "is precompiled" } else { "is compiled at run time" };
        let overruling = match stored {
            Some(_) => "A table or a bundle overrules the default selection. ",
            None => "",
        };
        let text = format!(
            "{subject} of up to {size} on {ranks} ranks runs {runs}, which {source}.\n\
             {overruling}The default selection compares these simulated times:\n\n{}",
            table(&rows)
        );
        let json = json!({
            "bytes": bytes, "ranks": ranks, "chosen": rows[0], "candidates": rows, "stored": stored,
            "is_precompiled": is_precompiled,
        });
        Ok(Report::new(text, json))
    }

    /// `given` has the algorithms that the command line names.
    fn skewed_time(
        &self,
        choice: &Choice,
        given: &[Algorithm],
        machine: &SimulatedMachine,
        bytes: u64,
    ) -> Result<f64, Error> {
        let (Choice { recipe, blocks, slice_bytes, .. }, skew) = (choice, self.execution.skew.skew);
        let own = given.iter().find(|it| !recipe.is_built_in && it.name() == recipe.algorithm);
        let algorithm = own.cloned().map_or_else(|| Algorithm::load(&recipe.algorithm), Ok)?;
        let (verified, machine) =
            (algorithm.compile(&recipe.target)?, machine.clone().with_skew(skew));
        let model =
            Model::new(&verified, &machine, switching(self.data_type, self.execution.operator));
        let launch = hocket_tuner::Launch { blocks: *blocks, slice_bytes: *slice_bytes };
        Ok(model.and_then(|it| it.simulate(bytes, launch)).map_err(refused)?.time_us)
    }
}

fn is_staged(recipe: &Recipe, reach: NicReach) -> bool {
    !recipe.target.domains.is_whole()
        && recipe.target.nic_reach == NicReach::Scratch
        && reach != NicReach::Scratch
}

/// Describes a recipe in a few words, such as `allreduce_ring bulk push`.
fn describe_recipe(recipe: &Recipe, reach: NicReach) -> String {
    let direction = recipe.target.direction.as_ref().map(Direction::to_string);
    let staged = is_staged(recipe, reach).then(|| "staged".into());
    let pipelined = recipe.target.is_pipelined.then(|| "pipelined".into());
    let named = [recipe.algorithm.clone(), recipe.target.protocol.to_string()];
    chain!(named, direction, staged, pipelined).join(" ")
}

fn first_line(why: &str) -> &str {
    why.lines().next().unwrap_or_default()
}

fn nothing_fits(candidates: &[Candidate], hardware: &Hardware) -> Error {
    let reasons = candidates.iter().filter_map(|it| match &it.verdict {
        Verdict::RuledOut(why) => Some(format!(
            "  {}: {}",
            describe_recipe(&it.choice.recipe, hardware.nic_reach),
            first_line(why)
        )),
        _ => None,
    });
    Error::Usage(format!("nothing can run this call\n{}", reasons.format("\n")))
}

impl Row {
    fn new(
        candidate: &Candidate,
        is_chosen: bool,
        chosen_us: f64,
        machine: &SimulatedMachine,
    ) -> Self {
        let (choice, reach) = (&candidate.choice, machine.hardware().nic_reach);
        let (mut time_us, mut launch) = (None, None);
        let (verdict, why) = match &candidate.verdict {
            Verdict::Simulated(it, bottleneck) => {
                time_us = Some(it.time_us);
                launch = Some(Launch {
                    engine: choice.engine.to_string(),
                    blocks: choice.blocks,
                    threads: choice.threads,
                    slice_bytes: it.slicing.slice_bytes,
                    tiles: it.slicing.tiles,
                });
                let bottleneck = format!("the bottleneck is {}", bottleneck.name(machine));
                match () {
                    _ if is_chosen => ("chosen", bottleneck),
                    _ if it.time_us <= chosen_us => ("as quick", "too near the chosen one".into()),
                    _ => ("slower", bottleneck),
                }
            }
            Verdict::Estimated(_) => unreachable!("an explanation simulates every candidate"),
            Verdict::Repeats(other) => {
                ("the same", format!("as {}", describe_recipe(other, reach)))
            }
            Verdict::RuledOut(why) => ("ruled out", first_line(why).into()),
        };
        let recipe = &choice.recipe;
        Self {
            algorithm: recipe.algorithm.clone(),
            is_built_in: recipe.is_built_in,
            protocol: recipe.target.protocol.to_string(),
            direction: recipe.target.direction.as_ref().map(Direction::to_string),
            is_staged: is_staged(recipe, reach),
            is_pipelined: recipe.target.is_pipelined,
            verdict,
            why,
            time_us,
            skewed_time_us: None,
            launch,
        }
    }
}

fn table(rows: &[Row]) -> String {
    let mut table =
        output::table(["algorithm", "protocol", "time (us)", "blocks", "tiles", "verdict"]);
    for row in rows {
        let engine = row.launch.as_ref().map(|it| &*it.engine).filter(|&it| it != "threads");
        let staged = row.is_staged.then_some("staged");
        let pipelined = row.is_pipelined.then_some("pipelined");
        let how =
            chain!([&*row.protocol], row.direction.as_deref(), staged, pipelined, engine).join(" ");
        let skewed = row.skewed_time_us.map(|it| format!(", or {it:.2} with the skew"));
        let time = row.time_us.map(|it| format!("{it:.2}{}", skewed.unwrap_or_default()));
        let [blocks, tiles] = row.launch.as_ref().map_or_else(Default::default, |it| {
            let slice = ByteSize(it.slice_bytes.into());
            [format!("{}x{}", it.blocks, it.threads), format!("{} x {slice}", it.tiles)]
        });
        let verdict = format!("{}: {}", row.verdict, row.why);
        table.add_row([
            row.algorithm.clone(),
            how,
            time.unwrap_or_default(),
            blocks,
            tiles,
            verdict,
        ]);
    }
    table.trim_fmt()
}
