//! Runs a command on a virtual machine of many GPUs.
//!
//! The machine runs in this process, and the program that uses its GPUs is a child. For `run` and
//! `doctor`, that child is this program with the same arguments.

use std::io::{Seek, Write, stderr};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use clap::Args;
use hocket::Error;
use hocket_plan::Capability;
use hocket_runtime::Launcher;
use hocket_topology::Topology;
use hocket_virtual::{Fault, Hardware, Machine, Options};
use hocket_virtual_protocol::{Call, Caller, Connection, HOST_VARIABLE, Request, Value};

use super::files::installed_library;
use super::job::cannot;
use super::output::Report;

const LIBRARY: &str = "libhocket_virtual_cuda.so";

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "With --backend virtual")]
pub struct VirtualFlags {
    #[arg(long = "inject", value_name = "FAULT", value_delimiter = ',')]
    #[arg(help = format!("Give the machine some of these faults: {}", Fault::NAMES))]
    faults: Vec<Fault>,
    /// The compute capability of the GPUs [default: the topology's]
    #[arg(long)]
    capability: Option<Capability>,
    /// The seed that decides which warps, stores and copies are delayed
    #[arg(long, value_name = "SEED", default_value_t = 0)]
    delay_seed: u64,
    /// Also report the accesses that GPUs order, but that the PTX ISA does not promise to order
    #[arg(long)]
    strict: bool,
    /// Pass all PTX through this program, from its standard input to its standard output
    #[arg(long, value_name = "PROGRAM")]
    ptx_filter: Option<PathBuf>,
}

impl VirtualFlags {
    /// Starts a machine if `is_wanted`. Its findings are printed as they are made.
    pub fn start(
        &self,
        is_wanted: bool,
        topology: Option<&Topology>,
    ) -> Result<Option<Machine>, Error> {
        let usage = |why: &str| Err(Error::Usage(why.into()));
        let topology = match (is_wanted, topology) {
            (false, _) if *self == Self::default() => return Ok(None),
            (false, _) => {
                return usage(
                    "--inject, --capability, --delay-seed, --strict and --ptx-filter need \
                     --backend virtual",
                );
            }
            (true, None) => return usage("--backend virtual needs a --topology, such as dgx-h100"),
            (true, Some(topology)) => topology,
        };
        let filter = |program: PathBuf| Box::new(move |ptx: &str| filter(&program, ptx)) as _;
        let options = Options {
            hardware: Hardware::new(topology, self.capability, &self.faults)
                .map_err(Error::Usage)?,
            seed: self.delay_seed,
            is_strict: self.strict,
            ptx_filter: self.ptx_filter.clone().map(filter),
        };
        let report = |finding| {
            stderr().write_all(format!("the virtual machine found {finding}\n").as_bytes()).ok();
        };
        Machine::start(options, &installed_library(LIBRARY, "")?, report)
            .map(Some)
            .map_err(cannot("start a virtual machine"))
    }

    /// If a machine is wanted and this process is not on one yet, runs this command again on a new
    /// machine, and exits with that command's status.
    pub fn enter(&self, is_wanted: bool, topology: Option<&Topology>) -> Result<(), Error> {
        if Connection::has_machine() {
            return Ok(());
        }
        if let (true, Some(Launcher { name, .. })) = (is_wanted, Launcher::detect()?) {
            return Err(Error::Usage(format!(
                "under {name}, each rank would get a virtual machine of its own; use --processes, \
                 or start the launcher with `hocket exec --backend virtual`"
            )));
        }
        let Some(machine) = self.start(is_wanted, topology)? else { return Ok(()) };
        let status = std::env::current_exe().and_then(|program| {
            let mut command = Command::new(program);
            command.args(std::env::args_os().skip(1)).envs(machine.environment());
            // Ranks that are threads share a process, which must see the GPUs of every host.
            command.env(HOST_VARIABLE, "all").env_remove("CUDA_VISIBLE_DEVICES").status()
        });
        machine.stop();
        std::process::exit(exit_code(status.map_err(cannot("start a process"))?))
    }
}

/// The status as a shell reports it.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}

fn filter(program: &Path, ptx: &str) -> Result<String, String> {
    let run = || {
        let mut input = tempfile::tempfile()?;
        input.write_all(ptx.as_bytes()).and_then(|()| input.rewind())?;
        Command::new(program).stdin(input).stderr(Stdio::inherit()).output()
    };
    let failure = |why: String| format!("the filter {} failed: {why}", program.display());
    let output = run().map_err(|cause| failure(cause.to_string()))?;
    match output.status.success() {
        true => String::from_utf8(output.stdout).map_err(|cause| failure(cause.to_string())),
        false => Err(failure(output.status.to_string())),
    }
}

/// Refuses to measure time on a virtual machine, whose times say nothing about any real one.
pub fn refuse_timing(is_wanted: bool) -> Result<(), Error> {
    match is_wanted || Connection::has_machine() {
        true => Err(Error::Usage(
            "a virtual machine gives no timings; `hocket sim` predicts them".into(),
        )),
        false => Ok(()),
    }
}

/// If this process is on a virtual machine, adds the machine's verdict to a report.
pub fn add_verdict(mut report: Report) -> Result<Report, Error> {
    if !Connection::has_machine() {
        return Ok(report);
    }
    let call = Call { caller: Caller::of_process(), request: Request::Statistics };
    let reply = Connection::open().and_then(|machine| machine.call(&call));
    let Value::Statistics(statistics) = reply.map_err(|it| Error::System(it.why))? else {
        unreachable!("the machine answers with its statistics");
    };
    report.json["virtual"] = serde_json::json!(statistics);
    match statistics.findings {
        0 => {
            report.text += &format!(
                "\nThe virtual machine found no data race in {} pairs of conflicting accesses.",
                statistics.comparisons
            )
        }
        count => report.fault = Some(found(count)),
    }
    Ok(report)
}

/// The error of a command whose machine has made `count` findings.
pub fn found(count: usize) -> Error {
    Error::Algorithm(match count {
        1 => "the virtual machine found a data race or a fault".into(),
        _ => format!("the virtual machine found {count} data races or faults"),
    })
}
