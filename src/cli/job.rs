//! Runs a command's ranks as threads, as child processes, or under a launcher such as `mpirun`.
//!
//! With `--processes`, the command starts one *worker* process for each rank. A worker runs the
//! same command line, and writes its result as JSON to its standard output, where the parent reads
//! it.

use std::io::Seek;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use hocket::{Communicator, Config, Error, Library, Partition, Rank, UniqueId};
use hocket_runtime::Launcher;
use hocket_virtual_protocol::{Connection, HOST_VARIABLE};
use itertools::Itertools;
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::flags::or_default;
use super::output;

/// The environment variable that marks a process as a worker.
const WORKER: &str = "HOCKET_WORKER";
/// After one worker has failed, the other workers get this long to report their own errors.
const GRACE_PERIOD: Duration = Duration::from_secs(1);

/// How this process takes part in running the ranks.
pub enum Job {
    /// All ranks are threads of this process.
    Threads,
    /// This process starts a worker for each rank, and is not a rank itself.
    Processes,
    /// This process is one rank, and a launcher started it.
    Launched(Launcher),
    /// This process is one rank, and a parent `hocket` started it.
    Worker(Launcher),
}

pub fn cannot<E: std::fmt::Display>(what: &str) -> impl FnOnce(E) -> Error {
    move |error| Error::System(format!("cannot {what}: {error}"))
}

/// A command that runs this program again with the same arguments, except for `--json`.
pub fn current_command() -> Result<Command, Error> {
    let mut command = Command::new(std::env::current_exe().map_err(cannot("find this program"))?);
    command.args(std::env::args_os().skip(1).filter(|argument| argument != "--json"));
    Ok(command)
}

/// Parses the last line of JSON in a process's output. Other lines may be NCCL's log.
pub fn last_json<T: DeserializeOwned>(output: &str) -> serde_json::Result<T> {
    serde_json::from_str(output.lines().rfind(|line| line.starts_with('{')).unwrap_or_default())
}

impl Job {
    pub fn new(wants_processes: bool) -> Result<Self, Error> {
        match (Launcher::detect()?, wants_processes) {
            (Some(launcher), _) if std::env::var_os(WORKER).is_some() => Ok(Self::Worker(launcher)),
            (Some(launcher), true) => {
                Err(Error::Usage(format!("--processes is not needed under {}", launcher.name)))
            }
            (Some(launcher), false) => Ok(Self::Launched(launcher)),
            (None, true) => Ok(Self::Processes),
            (None, false) => Ok(Self::Threads),
        }
    }

    /// The numbers of ranks to run with, where `None` stands for the default. A launcher fixes the
    /// number, so asking for another number under a launcher is an error.
    pub fn ranks(&self, asked: &[u32]) -> Result<Vec<Option<u32>>, Error> {
        match self {
            Self::Launched(Launcher { name, ranks, .. })
                if asked.iter().any(|own| own != ranks) =>
            {
                Err(Error::Usage(format!(
                    "{name} started {ranks} ranks, not {}",
                    asked.iter().join(",")
                )))
            }
            Self::Launched(launcher) | Self::Worker(launcher) => Ok(vec![Some(launcher.ranks)]),
            _ => Ok(or_default(asked)),
        }
    }

    /// Whether this process stays silent because another process of the job prints the report.
    pub fn is_quiet(&self) -> bool {
        matches!(self, Self::Launched(launcher) if launcher.rank != Rank(0))
    }

    /// Runs `work` on every rank, and returns the results in the order of the ranks.
    pub fn run<T: Serialize + DeserializeOwned + Send>(
        &self,
        library: &Library,
        ranks: u32,
        config: &Config,
        work: impl Fn(&mut Communicator) -> Result<T, Error> + Sync,
    ) -> Result<Vec<T>, Error> {
        fn on_own_rank<T: Send>(
            own: Option<Communicator>,
            work: impl Fn(&mut Communicator) -> Result<T, Error> + Sync,
        ) -> Result<T, Error> {
            hocket::on_each_rank(Vec::from_iter(own), work).map(|mut results| results.remove(0))
        }
        let work = |communicator: &mut Communicator| {
            if !matches!(self, Self::Launched(_)) {
                pin_to_core(communicator)?;
            }
            work(communicator)
        };
        match self {
            Self::Threads => hocket::on_each_rank(library.communicators(ranks, config)?, work),
            Self::Processes => start_workers(ranks, config),
            Self::Launched(_) => on_own_rank(library.join_launched(config)?, |communicator| {
                let own = work(communicator)?;
                communicator.synchronize()?;
                Ok(communicator.host_group().allgather("give its results", &own)?)
            }),
            Self::Worker(_) => {
                set_parent_process_death_signal(Some(Signal::KILL))
                    .map_err(cannot("follow the parent"))?;
                let outcome = library.join_launched(config).and_then(|own| on_own_rank(own, work));
                output::print(
                    serde_json::to_string(&outcome).map_err(cannot("write the results"))?,
                )?;
                std::process::exit(outcome.is_err().into())
            }
        }
    }
}

/// Pins a CPU rank to a core of its own, as `mpirun` does, if there are enough cores. Otherwise the
/// system may leave two polling ranks on one core while another core is idle.
fn pin_to_core(communicator: &Communicator) -> Result<(), Error> {
    let allowed = sched_getaffinity(None).map_err(cannot("list the cores"))?;
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let has_enough = communicator.hardware().gpus == 0 && communicator.ranks() <= allowed.count();
    let Some(core) = cores.nth(communicator.rank().index()).filter(|_| has_enough) else {
        return Ok(());
    };
    let mut own = CpuSet::new();
    own.set(core);
    sched_setaffinity(None, &own).map_err(cannot("choose a core"))
}

struct Worker {
    child: Child,
    output: std::fs::File,
    status: Option<ExitStatus>,
}

impl Drop for Worker {
    fn drop(&mut self) {
        // These calls fail only if the process has already ended.
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

fn start_workers<T: DeserializeOwned>(ranks: u32, config: &Config) -> Result<Vec<T>, Error> {
    const MAX_PROCESSES: u32 = 256;
    if ranks > MAX_PROCESSES {
        return Err(Error::Usage(format!(
            "--processes starts at most {MAX_PROCESSES}, not {ranks}"
        )));
    }
    let nodes = match &config.topology {
        Some(topology) => topology.nodes().clone(),
        None => Partition::even(ranks, config.nodes.unwrap_or(1)).map_err(Error::Usage)?,
    };
    let id = UniqueId::local()?.to_string();
    let start = |rank: u32| {
        let output = tempfile::tempfile().map_err(cannot("make a temporary file"))?;
        let mut command = current_command()?;
        command.env(WORKER, "1").env("HOCKET_ID", &id);
        command.env("HOCKET_RANK", rank.to_string()).env("HOCKET_RANKS", ranks.to_string());
        // When a benchmark also times NCCL, NCCL must see the same nodes as Hocket.
        if !nodes.is_whole() {
            command.env("NCCL_HOSTID", format!("node{}", nodes.set_of(Rank(rank))));
        }
        if Connection::has_machine() && config.topology.is_some() {
            command.env(HOST_VARIABLE, nodes.set_of(Rank(rank)).to_string());
        }
        command.stdin(Stdio::null()).stdout(output.try_clone().map_err(cannot("share a file"))?);
        Ok(Worker {
            child: command.spawn().map_err(cannot("start a process"))?,
            output,
            status: None,
        })
    };
    let mut workers: Vec<Worker> = (0..ranks).map(start).collect::<Result<_, Error>>()?;

    let mut failed_at = None;
    while workers.iter().any(|worker| worker.status.is_none())
        && failed_at.is_none_or(|at: Instant| at.elapsed() < GRACE_PERIOD)
    {
        std::thread::sleep(Duration::from_millis(5));
        for worker in &mut workers {
            worker.status = worker.child.try_wait().map_err(cannot("wait for a process"))?;
            if worker.status.is_some_and(|status| !status.success()) {
                failed_at.get_or_insert_with(Instant::now);
            }
        }
    }
    let outcome = |(worker, rank): (&mut Worker, u32)| {
        let status = worker.status?;
        let text = worker.output.rewind().and_then(|()| std::io::read_to_string(&worker.output));
        let outcome = text.ok().and_then(|text| last_json::<Result<T, Error>>(&text).ok());
        // A worker that runs out of memory writes no result. It only prints a message and exits
        // with status 2.
        let kind = if status.code() == Some(2) { Error::Usage } else { Error::System };
        Some(outcome.unwrap_or_else(|| Err(kind(format!("rank {rank} ended with {status}")))))
    };
    let (results, errors): (Vec<T>, Vec<Error>) =
        workers.iter_mut().zip(0..).filter_map(outcome).partition_result();
    // `Poisoned` only says that another rank failed, so any other error is more useful.
    errors
        .into_iter()
        .min_by_key(|error| matches!(error, Error::Poisoned(_)))
        .map_or(Ok(results), Err)
}
