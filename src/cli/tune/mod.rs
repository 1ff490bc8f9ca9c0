//! `hocket tune`.

mod candidates;
mod cases;
mod comparison;
mod rows;

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::Args;
use hocket::{Algorithm, Communicator, DataType, Error, Library, Rank, Target, Tuning};
use hocket_engine::{table, trial};
use hocket_plan::table::{Section, Table, VERSION};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::files::write_whole;
use super::flags::{Buffers, Instance, Setting, Sweep};
use super::job::Job;
use super::measure::{Case, Method, warm_up};
use super::memory::check_memory;
use super::output::{self, Report};
use super::virtual_machine::refuse_timing;
use cases::{CallFlags, Workload};
use comparison::{Options, Outcome};

#[derive(Args)]
pub struct Tune {
    /// Algorithms to time in addition to the built-in ones: .coll or MSCCL .xml files
    #[arg(value_name = "ALGO")]
    algorithms: Vec<String>,
    /// The selection table to write. If it exists, its choices are kept unless a candidate is
    /// faster
    #[arg(short, long, value_name = "FILE.ron")]
    output: PathBuf,
    #[command(flatten)]
    call_flags: CallFlags,
    #[command(flatten)]
    sweep: Sweep,
    /// How often each candidate is timed
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    #[command(flatten)]
    instance: Instance,
    #[command(flatten)]
    setting: Setting,
}

/// What is printed for one call.
#[derive(Serialize, Deserialize)]
struct Line {
    shape: String,
    collective: String,
    dtype: DataType,
    buffers: String,
    bytes: u64,
    #[serde(flatten)]
    outcome: Outcome,
}

impl Tune {
    pub fn run(&self) -> Result<Report, Error> {
        if !self.instance.settings.is_empty() {
            let why = "tune times an algorithm with its parameters' defaults, and takes no --set; \
                       change a default in the algorithm's file, or use `set` in a table's row";
            return Err(Error::Usage(why.into()));
        }
        let algorithms: Vec<_> =
            self.algorithms.iter().map(|it| Algorithm::load(it)).try_collect()?;
        let untuned =
            algorithms.iter().cloned().fold(Library::new().without_files(), Library::with);
        let workload = self.call_flags.workload(&self.sweep, &untuned)?;
        for (name, algorithm) in self.algorithms.iter().zip(&algorithms) {
            check_candidate(name, algorithm, &workload)?;
        }
        let (before, library) = match self.output.is_file() {
            true => (table::read(&self.output)?, untuned.clone().with_table(&self.output)?),
            false => (Table { version: VERSION, sections: Vec::new() }, untuned.clone()),
        };
        refuse_timing(self.setting.is_virtual())?;
        let job = Job::new(self.setting.processes)?;
        let mut config = self.instance.config(&self.setting);
        config.invariant = self.sweep.invariant;

        let (mut table, mut lines, mut done) = (before.clone(), Vec::new(), Vec::new());
        for ranks in job.ranks(&self.ranks(&job, &workload))? {
            let Target { ranks, root, .. } = self.instance.target(None, ranks)?;
            let row = self.call_flags.row.map(usize::from);
            let work = |own: &mut Communicator| {
                let hardware = own.hardware();
                let (cases, recorded) = (
                    workload.cases(&untuned, hardware, (root, row))?,
                    workload.recorded_for(hardware),
                );
                let options = Options {
                    method: Method { tunings: &[], uses_graph: !self.sweep.no_graph, peer: None },
                    rounds: self.rounds,
                    max_blocks: workload.max_blocks(hardware),
                    library: &untuned,
                    table: &before,
                };
                // The result travels as JSON. A table's rows omit default fields when serialised,
                // and the format of messages between ranks does not support that.
                Ok((json!(measure(own, &options, &cases)?).to_string(), recorded))
            };
            let (found, recorded) = job.run(&library, ranks, &config, work)?.remove(0);
            let (section, own): (Section, Vec<Line>) =
                serde_json::from_str(&found).expect("a rank wrote it");
            if !own.is_empty() {
                rows::insert(&mut table, section);
            }
            lines.extend(own);
            done.extend(recorded);
        }
        let left = workload.untuned(&done);
        let elsewhere = format!("recorded calls need other ranks: {}", left.join(", "));
        if lines.is_empty() && !left.is_empty() {
            return Err(Error::Usage(format!("all {elsewhere}")));
        }
        if !job.is_quiet() {
            write_whole(&self.output, table.to_ron().as_bytes())?;
        }
        let mut text = format!("{}\nwrote {}", format_lines(&lines), self.output.display());
        text.extend((!left.is_empty()).then(|| format!("\nsome {elsewhere}")));
        let json = json!({ "rows": lines, "untuned": left });
        Ok(Report { is_quiet: job.is_quiet(), ..Report::new(text, json) })
    }

    /// The numbers of ranks to tune for. They come from the recorded calls, unless `--ranks`, a
    /// topology or a launcher gives them.
    fn ranks(&self, job: &Job, workload: &Workload) -> Vec<u32> {
        let is_open = self.instance.topology.is_none() && !matches!(job, Job::Launched(_));
        match is_open && self.sweep.ranks.is_empty() {
            true => workload.ranks(self.instance.nodes.unwrap_or(1)),
            false => self.sweep.ranks.clone(),
        }
    }
}

fn check_candidate(name: &str, algorithm: &Algorithm, workload: &Workload) -> Result<(), Error> {
    let fault = match algorithm.collective_name() {
        _ if algorithm.compiled().is_some() => "is compiled, so it suits only some calls",
        collective if workload.has(&collective) => return Ok(()),
        _ => "computes none of the collectives to be tuned (see --collective)",
    };
    Err(Error::Usage(format!("{name} {fault}")))
}

/// Tunes every case. Returns the table's section for this communicator, and a line of output for
/// each case.
fn measure(
    communicator: &mut Communicator,
    options: &Options,
    cases: &[Case],
) -> Result<(Section, Vec<Line>), Error> {
    check_memory(communicator, cases.iter().map(|case| &case.trial))?;
    let mut tuning = Tuning::default();
    tuning.max_blocks = options.max_blocks;
    communicator.set_tuning(tuning);
    warm_up(communicator)?;
    let mut outcomes = Vec::new();
    for case in cases {
        let (trial, is_registered) = (&case.trial, case.buffers == Buffers::Registered);
        let buffers =
            trial::buffers(communicator, is_registered, trial.data_type, trial.capacity())?;
        let bench = trial.set_up(communicator.rank(), &buffers)?;
        outcomes.push(comparison::find_fastest(communicator, options, case, &bench)?);
        if communicator.rank() == Rank(0) {
            tracing::info!("tuned {} of {} calls", outcomes.len(), cases.len());
        }
    }
    let rows = rows::of(cases, &outcomes, communicator.reduction_order().is_some());
    let section = Section { rows, ..table::section_for(communicator.hardware()) };
    let lines = cases.iter().zip(outcomes).map(|(case, outcome)| Line {
        shape: section.shape.to_string(),
        collective: case.subject.clone(),
        dtype: case.trial.data_type,
        buffers: case.buffers.to_string(),
        bytes: case.bytes(),
        outcome,
    });
    let lines = lines.collect();
    Ok((section, lines))
}

fn format_lines(lines: &[Line]) -> String {
    let call = ["shape", "collective", "type", "buffers", "size"];
    let mut text =
        output::table([&call[..], &["candidates", "before us", "best us", "choice"]].concat());
    for Line { shape, collective, dtype, buffers, bytes, outcome } in lines {
        text.add_row([
            shape.clone(),
            collective.clone(),
            dtype.to_string(),
            buffers.clone(),
            ByteSize(*bytes).to_string(),
            outcome.candidates.len().to_string(),
            format!("{:.2}", outcome.before_us),
            format!("{:.2}", outcome.best_us),
            outcome.choice.clone(),
        ]);
    }
    text.trim_fmt()
}
