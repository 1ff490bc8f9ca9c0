//! `hocket bench`.

use std::ffi::OsString;
use std::process::Stdio;

use clap::{Args, ValueEnum};
use hocket::{
    Algorithm, Direction, Error, Kind, Library, Protocol, Rank, Target, Transport, Tuning,
};
use hocket_engine::trial::Trial;
use hocket_plan::Collective;
use itertools::{Itertools, iproduct};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::flags::{Execution, Instance, Setting, Sweep, named, or_default, size};
use super::job::{self, Job};
use super::measure::{self, Case, Method};
use super::memory::check_memory;
use super::output::Report;
use super::results::{Results, row};
use super::virtual_machine::refuse_timing;

/// The environment variables that NCCL needs in order to run several ranks on one GPU.
const SHARED_GPU_SETTINGS: [(&str, &str); 6] = [
    ("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_RUNTIME_CONNECT", "0"),
    ("NCCL_SOCKET_IFNAME", "lo"),
    ("NCCL_RAS_ENABLE", "0"),
    ("CUDA_MODULE_LOADING", "EAGER"),
];

#[derive(Clone, Copy, ValueEnum)]
enum Peer {
    Nccl,
}

/// The flags of `hocket bench`. Every combination of the listed values is timed.
#[derive(Args)]
pub struct Bench {
    /// Algorithms or collectives. A collective is run with the algorithm that Hocket chooses for it
    #[arg(value_name = "ALGO|COLLECTIVE", required = true, value_delimiter = ',')]
    subjects: Vec<String>,
    /// Sizes of the larger of a rank's two buffers
    #[arg(long = "size", default_value = "1KiB,32KiB,1MiB,16MiB,256MiB")]
    #[arg(value_delimiter = ',', value_parser = size)]
    sizes: Vec<u64>,
    #[command(flatten)]
    sweep: Sweep,
    /// Protocols to force
    #[arg(long = "protocol", value_delimiter = ',', value_parser = named::<Protocol>())]
    protocols: Vec<Protocol>,
    /// Directions to force
    #[arg(long = "direction", value_delimiter = ',', value_parser = named::<Direction>())]
    directions: Vec<Direction>,
    /// Whether the algorithm's phases overlap, each in lanes of its own
    #[arg(long)]
    pipeline: Option<bool>,
    /// Numbers of thread blocks to force
    #[arg(long, value_delimiter = ',')]
    blocks: Vec<u32>,
    /// Numbers of threads in a block to force
    #[arg(long, value_delimiter = ',')]
    threads: Vec<u32>,
    /// Slice sizes to force. A slice is the part of a chunk that one block handles in one tile
    #[arg(long = "slice", value_delimiter = ',', value_parser = size)]
    slices: Vec<u64>,
    #[command(flatten)]
    instance: Instance,
    #[command(flatten)]
    execution: Execution,
    /// Also time this other library, with the same buffers, blocks and method
    #[arg(long, value_enum)]
    vs: Option<Peer>,
    /// The path of NCCL's shared library
    #[arg(long, value_name = "FILE", env = "HOCKET_NCCL", default_value = "libnccl.so.2")]
    nccl: OsString,
    /// Time only NCCL, on this many ranks. NCCL reads its settings only once, so the benchmark
    /// starts a new process with this flag for each set of settings.
    #[arg(long, hide = true)]
    peer_ranks: Option<u32>,
    #[command(flatten)]
    setting: Setting,
}

/// The facts about the ranks' hardware that are needed to configure NCCL and to label the results.
#[derive(Serialize, Deserialize)]
struct HardwareSummary {
    description: String,
    gpus: u32,
    blocks: u32,
    copy_gbps: Option<f64>,
}

impl Bench {
    pub fn run(&self) -> Result<Report, Error> {
        if self.instance.transposed && self.subjects.iter().any(|it| it.parse::<Kind>().is_ok()) {
            return Err(Error::Usage("--transposed needs algorithms, not collectives".into()));
        }
        let load = |name: &String| {
            name.parse::<Kind>().map_or_else(|_| self.instance.load(name).map(Some), |_| Ok(None))
        };
        let algorithms: Vec<Option<Algorithm>> = self.subjects.iter().map(load).try_collect()?;
        if let Some(name) = algorithms.iter().flatten().map(Algorithm::name).duplicates().next() {
            return Err(Error::Usage(format!("two of the algorithms are named `{name}`")));
        }
        if !self.instance.settings.is_empty() && algorithms.iter().all(Option::is_none) {
            return Err(Error::Usage("--set needs an algorithm, not a collective".into()));
        }
        let mut results = Results::default();
        if self.vs.is_some() {
            results.nccl_version = Some(hocket_peer::Library::open(&self.nccl)?.version()?);
        }
        refuse_timing(self.setting.is_virtual())?;
        let job = Job::new(self.setting.processes)?;
        let has_nodes = self.instance.topology.as_ref().is_some_and(|it| !it.nodes().is_whole());
        let pretends = self.instance.nodes.is_some() || has_nodes && matches!(job, Job::Threads);
        if self.vs.is_some() && pretends && !self.setting.processes {
            return Err(Error::Usage("NCCL only sees pretend nodes with --processes".into()));
        }
        let asked = self.peer_ranks.map_or(self.sweep.ranks.clone(), |ranks| vec![ranks]);
        for ranks in job.ranks(&asked)? {
            let target = self.instance.target(algorithms[0].as_ref(), ranks)?;
            self.sweep(&job, &algorithms, &target, &mut results)?;
        }
        let mut text = results.text();
        text.extend(algorithms.iter().flatten().filter_map(super::msccl::note_on_result));
        let (report, is_ours) = (Report::new(text, json!(results)), self.peer_ranks.is_none());
        let wrong = results.rows.iter().filter(|_| is_ours).map(|row| row.wrong).sum();
        Ok(Report { is_quiet: is_ours && job.is_quiet(), ..report.with_wrong(wrong) })
    }

    fn cases(&self, algorithms: &[Option<Algorithm>], target: &Target) -> Result<Vec<Case>, Error> {
        let subjects = self.subjects.iter().zip(algorithms);
        let case = |(&buffers, &data_type, (name, algorithm), &bytes): (
            _,
            _,
            (&String, &Option<Algorithm>),
            _,
        )| {
            let trial = self.execution.trial(match algorithm {
                Some(own) => {
                    Trial::of_algorithm(own, target, data_type, bytes, self.execution.row())?
                }
                None => {
                    let kind = name.parse().expect("it was not loaded");
                    Trial::new(
                        Collective::standard(kind, target.ranks, target.root),
                        data_type,
                        bytes,
                    )
                }
            });
            let subject = algorithm.as_ref().map_or(&**name, Algorithm::name).into();
            Ok(Case {
                subject,
                is_algorithm: algorithm.is_some(),
                buffers,
                root: target.root,
                trial,
            })
        };
        iproduct!(&self.sweep.buffers, &self.sweep.data_types, subjects, &self.sizes)
            .map(case)
            .collect()
    }

    fn tunings(&self) -> Vec<Tuning> {
        let (protocols, directions) = (or_default(&self.protocols), or_default(&self.directions));
        let all = iproduct!(
            protocols,
            directions,
            or_default(&self.blocks),
            or_default(&self.threads),
            or_default(&self.slices)
        );
        let tuning = |forced| {
            let mut tuning = self.execution.tuning();
            tuning.pipeline = self.pipeline;
            (
                tuning.protocol,
                tuning.direction,
                tuning.blocks,
                tuning.threads,
                tuning.slice_bytes,
            ) = forced;
            tuning
        };
        all.map(tuning).take(if self.peer_ranks.is_some() { 1 } else { usize::MAX }).collect()
    }

    fn sweep(
        &self,
        job: &Job,
        algorithms: &[Option<Algorithm>],
        target: &Target,
        results: &mut Results,
    ) -> Result<(), Error> {
        let (cases, tunings) = (self.cases(algorithms, target)?, self.tunings());
        let library = algorithms.iter().flatten().cloned().fold(Library::new(), Library::with);
        let compares = self.vs.is_some() && self.peer_ranks.is_none();
        let peer = self.peer_ranks.map(|_| hocket_peer::Library::open(&self.nccl)).transpose()?;
        let method = Method { tunings: &tunings, uses_graph: !self.sweep.no_graph, peer };
        let mut config = self.instance.config(&self.setting);
        config.invariant = self.sweep.invariant;
        let outcomes = job.run(&library, target.ranks, &config, |communicator| {
            communicator.set_tag(&self.execution.tag);
            let (hardware, is_first) = (communicator.hardware(), communicator.rank() == Rank(0));
            if compares && hardware.gpus == 0 {
                return Err(Error::Usage("NCCL needs a GPU".into()));
            }
            check_memory(communicator, cases.iter().map(|case| &case.trial))?;
            let copy_gbps = match compares && is_first {
                true => measure::copy_rate(communicator)?,
                false => None,
            };
            let (description, gpus, blocks) =
                (super::run::describe(hardware), hardware.gpus, hardware.blocks);
            let summary = HardwareSummary { description, gpus, blocks, copy_gbps };
            communicator.host_group().allgather("start timing", &())?;
            Ok((summary, method.measure(communicator, &cases)?))
        })?;
        let (summaries, samples): (Vec<_>, Vec<_>) = outcomes.into_iter().unzip();
        results.hardware.push(summaries[0].description.clone());
        results.copy_gbps = results.copy_gbps.or(summaries[0].copy_gbps);
        let row = |(index, (case, tuning)): (usize, (&Case, &Tuning))| {
            row(case, tuning, &samples.iter().map(|own| &own[index]).collect_vec())
        };
        let mut rows = iproduct!(&cases, &tunings).enumerate().map(row).collect_vec();

        for forces_blocks in [false, true].into_iter().filter(|_| compares) {
            let theirs = self.time_peer(target.ranks, &summaries[0], forces_blocks)?;
            for (ours, theirs) in rows.chunks_mut(tunings.len()).zip(theirs) {
                ours.iter_mut().for_each(|row| {
                    row.nccl_time_us =
                        Some(row.nccl_time_us.map_or(theirs, |best| best.min(theirs)))
                });
            }
        }
        results.rows.append(&mut rows);
        Ok(())
    }

    /// Times NCCL on each case, in a child process. With `forces_blocks`, NCCL must use as many
    /// blocks as it is allowed. Otherwise NCCL chooses the number itself.
    fn time_peer(
        &self,
        ranks: u32,
        hardware: &HardwareSummary,
        forces_blocks: bool,
    ) -> Result<Vec<f64>, Error> {
        let failed =
            |cause: &dyn std::fmt::Display| Error::System(format!("cannot time NCCL: {cause}"));
        let blocks = self.execution.max_blocks.unwrap_or(u32::MAX).min(hardware.blocks).to_string();
        let mut command = job::current_command()?;
        command.args(["--json", "--peer-ranks", &ranks.to_string()]).env("NCCL_MAX_CTAS", &blocks);
        command.envs(SHARED_GPU_SETTINGS.into_iter().filter(|_| hardware.gpus < ranks));
        command.envs(
            (self.setting.transport == Some(Transport::Tcp)).then_some(("NCCL_NET", "Socket")),
        );
        command.envs(
            ["NCCL_MIN_CTAS", "NCCL_SYM_CTAS"]
                .into_iter()
                .filter(|_| forces_blocks)
                .map(|name| (name, &blocks)),
        );
        let output = command.stderr(Stdio::inherit()).output().map_err(|error| failed(&error))?;
        if !output.status.success() {
            return Err(failed(&output.status));
        }
        let results: Results = job::last_json(&String::from_utf8_lossy(&output.stdout))
            .map_err(|error| failed(&error))?;
        match results.rows.iter().find(|row| row.wrong > 0) {
            Some(row) => {
                Err(failed(&format!("its {} of {} bytes was wrong", row.subject, row.bytes)))
            }
            None => Ok(results.rows.iter().map(|row| row.time_us).collect()),
        }
    }
}
