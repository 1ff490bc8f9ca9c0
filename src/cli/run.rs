//! `hocket run`.

use std::path::PathBuf;

use clap::Args;
use hocket::{Call, DataType, Error, Hardware, Library};
use hocket_engine::trial::{Trial, buffers};
use hocket_plan::Collective;
use itertools::Itertools;
use serde_json::json;

use super::files::write_whole;
use super::flags::{Buffers, Execution, Setting, Subject, named, size};
use super::form::Form;
use super::job::Job;
use super::memory::check_memory;
use super::output::Report;
use super::timeline::{self, Event};
use super::virtual_machine::{VirtualFlags, add_verdict, refuse_timing};

#[derive(Args)]
pub struct Run {
    /// A built-in name, FILE.coll, FILE.coll:NAME, a compiled FILE.ron, an MSCCL FILE.xml, or a
    /// collective, which is run by the algorithm that Hocket chooses for it
    #[arg(value_name = "ALGO|COLLECTIVE")]
    name: String,
    /// The number of ranks [default: 4]
    #[arg(long)]
    ranks: Option<u32>,
    #[command(flatten)]
    form: Form,
    #[command(flatten)]
    execution: Execution,
    /// The size of the larger of a rank's two buffers. On a virtual machine, the default is 16KiB
    #[arg(long, default_value = "1MiB", value_parser = size)]
    #[arg(default_value_if("backend", "virtual", "16KiB"))]
    size: u64,
    /// The type of the elements
    #[arg(long = "dtype", default_value = "f32", value_parser = named::<DataType>())]
    data_type: DataType,
    /// The seed of the random data
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Make the call this many times, and check the last [default: 1, or 4 on a virtual machine]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    calls: Option<u32>,
    /// The largest slice, which is the part of a chunk that one block handles in one tile
    #[arg(long, value_parser = size)]
    slice: Option<u64>,
    /// Write a timeline of when each lane waits and moves data, for ui.perfetto.dev
    #[arg(long, value_name = "FILE.json")]
    timeline: Option<PathBuf>,
    #[command(flatten)]
    setting: Setting,
    #[command(flatten)]
    machine: VirtualFlags,
}

/// Describes the ranks and their hardware in one line.
pub fn describe(hardware: &Hardware) -> String {
    let Hardware { ranks, gpus, name, processes, nodes, site, transports, .. } = hardware;
    let mut text = match *gpus {
        0 => format!("{ranks} ranks on {name}"),
        gpus if gpus < *ranks => format!("{ranks} ranks sharing {gpus} x {name}"),
        gpus => format!("{ranks} ranks on {gpus} x {name}"),
    };
    let counts = [(*processes, "processes"), (nodes.count(), "nodes")].into_iter();
    text.extend(
        counts.filter(|count| count.0 > 1).map(|(count, what)| format!(", {count} {what}")),
    );
    let given = site.iter().filter(|site| !site.is_detected());
    text.extend(given.map(|site| format!(", wired as {}", site.topology().name())));
    text + ", over " + &transports.join(" and ")
}

impl Run {
    pub fn run(&self) -> Result<Report, Error> {
        if self.timeline.is_some() {
            refuse_timing(self.setting.is_virtual())?;
        }
        self.machine.enter(self.setting.is_virtual(), self.form.instance.topology.as_deref())?;
        let job = Job::new(self.setting.processes)?;
        let subject = self.form.instance.subject(&self.name)?;
        let target = self.form.target(subject.algorithm(), job.ranks(self.ranks.as_slice())?[0])?;
        let (data_type, size) = (self.data_type, self.size);
        let (trial, call) = match &subject {
            Subject::Algorithm(own) => {
                let trial =
                    Trial::of_algorithm(own, &target, data_type, size, self.execution.row());
                (trial?, Call::algorithm(own.name()))
            }
            &Subject::Collective(kind) => {
                let collective = Collective::standard(kind, target.ranks, target.root);
                (Trial::new(collective, data_type, size), Call::new(kind))
            }
        };
        let trial = Trial { seed: self.seed, ..self.execution.trial(trial) };
        let mut tuning = self.form.tuning(self.execution.tuning());
        tuning.slice_bytes = self.slice;
        // Of the calls that follow each other at once, the third is the first to reuse scratch
        // memory.
        let calls = self.calls.unwrap_or(if self.setting.is_virtual() { 4 } else { 1 });
        let call = call.root(target.root).tuning(tuning).tag(&self.execution.tag);

        let library = subject.algorithm().cloned().into_iter().fold(Library::new(), Library::with);
        let mut config = self.form.instance.config(&self.setting);
        config.invariant = self.form.invariant;
        let outcomes = job.run(&library, target.ranks, &config, |communicator| {
            let rank = communicator.rank();
            check_memory(communicator, [&trial])?;
            let is_registered = self.form.buffers == Buffers::Registered;
            let buffers = buffers(communicator, is_registered, trial.data_type, trial.capacity())?;
            let call = trial.configure(call, rank);
            if calls > 1 {
                // These calls get other data, so that what they leave behind is wrong for the last.
                let earlier =
                    Trial { seed: !trial.seed, ..trial.clone() }.set_up(rank, &buffers)?;
                for _ in 1..calls {
                    earlier.run(communicator, &call)?;
                }
            }
            let bench = trial.set_up(rank, &buffers)?;
            let (input, output, mut events) = (Some(bench.input), Some(bench.output), Vec::new());
            if self.timeline.is_some() {
                // The first run is discarded, because each rank starts it whenever its kernel
                // happens to be ready.
                bench.with_arguments(|it| communicator.run_timed_with(&call, input, output, it))?;
                bench.reset().and_then(|()| communicator.barrier())?;
                let spans = bench
                    .with_arguments(|it| communicator.run_timed_with(&call, input, output, it))?;
                events.extend(spans.into_iter().map(|span| Event::new(rank, span)));
            } else {
                bench.run(communicator, &call)?;
            }
            let (wrong, choice) = (bench.wrong()?, bench.choice(communicator, &call)?);
            Ok(((describe(communicator.hardware()), choice.recipe.algorithm), wrong, events))
        })?;

        let (facts, wrong, events): (Vec<_>, Vec<usize>, Vec<_>) =
            outcomes.into_iter().multiunzip();
        if let Some(path) = self.timeline.as_ref().filter(|_| !job.is_quiet()) {
            write_whole(
                path,
                timeline::to_json(&events.into_iter().concat(), &self.execution.tag).as_bytes(),
            )?;
        }
        let ((hardware, name), wrong) = (&facts[0], wrong.into_iter().sum());
        let (elements, data_type) = (trial.elements(), trial.data_type);
        let verdict = match wrong {
            0 if trial.typed.is_some() => "every element is within the proved error".into(),
            0 => "every element is right".into(),
            _ => format!("{wrong} elements are wrong"),
        };
        let note = subject.algorithm().and_then(super::msccl::note_on_result).unwrap_or_default();
        let text = format!(
            "{name} was verified, and ran on {elements} {data_type} elements \
             with {hardware}: {verdict}{note}"
        );
        let json = json!({
            "algorithm": name, "hardware": hardware, "elements": elements, "wrong": wrong,
        });
        add_verdict(Report {
            is_quiet: job.is_quiet(),
            ..Report::new(text, json).with_wrong(wrong)
        })
    }
}
