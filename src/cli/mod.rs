//! Parses the command line, runs the subcommand and prints its report.

mod bench;
mod bundle;
mod calibrate;
mod check;
mod compare;
mod compile;
mod device;
mod doctor;
mod exec;
mod explain;
mod files;
mod flags;
mod fmt;
mod form;
mod job;
mod list;
mod logging;
mod lsp;
mod manuals;
mod measure;
mod memory;
mod msccl;
mod nccl_table;
mod output;
mod process;
mod published;
mod query;
mod report;
mod results;
mod run;
mod sim;
mod simulated;
mod status;
mod synth;
mod timeline;
mod topo;
mod tune;
mod virtual_machine;

use clap::{CommandFactory, Parser, Subcommand};
use hocket::Error;
use serde_json::json;

use output::{Report, print};
pub use process::main;

/// Compiles collective algorithms into verified schedules and generated kernels, and runs them.
#[derive(Parser)]
#[command(name = "hocket", version, after_help = EXIT_STATUS)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object on standard output
    #[arg(long, global = true)]
    json: bool,
}

const EXIT_STATUS: &str = "Exit status: 0 success, 1 the algorithm or its result is wrong, \
    2 bad usage or unreadable input, 3 a fault at run time.";

#[derive(Subcommand)]
enum Command {
    /// List the built-in algorithms
    List,
    /// Compile an algorithm and verify that it is correct
    Check(check::Check),
    /// Write an algorithm's schedule, graph, kernel or MSCCL XML to a file
    Compile(compile::Compile),
    /// Draw an algorithm's schedule on one HTML page
    Report(report::Page),
    /// Format programs
    Fmt(fmt::Fmt),
    /// Serve an editor through the Language Server Protocol
    Lsp(lsp::Lsp),
    /// Run an algorithm on random data and check every element
    Run(Box<run::Run>),
    /// Time algorithms or collectives over a range of sizes
    Bench(Box<bench::Bench>),
    /// Run a program that uses NCCL, with Hocket in place of NCCL
    Exec(Box<exec::Exec>),
    /// Predict an algorithm's time on a topology
    Sim(sim::Sim),
    /// Show how a call would be run, and why
    Explain(Box<explain::Explain>),
    /// Compare the simulator with measurements, or fit it to them
    Calibrate(calibrate::Calibrate),
    /// Set the simulated time of the default choice beside NCCL's measured times
    Compare(compare::Compare),
    /// Find an algorithm for a topology, and write it as a program
    Synth(synth::Synth),
    /// Show, convert or draw a topology
    Topo(topo::Topo),
    /// Build the table that the tuner plugin serves to NCCL
    NcclTable(nccl_table::NcclTable),
    /// Time the candidate algorithms on this machine, and write a selection table of the fastest
    Tune(Box<tune::Tune>),
    /// Precompile schedules and kernels for a cluster, into one file
    Bundle(Box<bundle::Precompile>),
    /// Test the GPUs, transports and settings of this machine or job
    Doctor(doctor::Doctor),
    /// Ask a running job where each of its ranks is
    Status(status::Status),
    /// Write the manual pages and shell completions
    #[command(hide = true)]
    Manuals(manuals::Manuals),
}

fn execute(arguments: &Arguments) -> Result<Report, Error> {
    let report = match &arguments.command {
        Command::List => list::list(),
        Command::Check(check) => check.run()?,
        Command::Compile(compile) => compile.run()?,
        Command::Report(page) => page.run()?,
        Command::Fmt(fmt) => fmt.run()?,
        Command::Lsp(lsp) => lsp.run()?,
        Command::Run(run) => run.run()?,
        Command::Bench(bench) => bench.run()?,
        Command::Exec(exec) => exec.run()?,
        Command::Sim(sim) => sim.run()?,
        Command::Explain(explain) => explain.run()?,
        Command::Calibrate(calibrate) => calibrate.run()?,
        Command::Compare(compare) => compare.run()?,
        Command::Synth(synth) => synth.run()?,
        Command::Topo(topo) => topo.run()?,
        Command::NcclTable(table) => table.run()?,
        Command::Tune(tune) => tune.run()?,
        Command::Bundle(bundle) => bundle.run()?,
        Command::Doctor(doctor) => doctor.run()?,
        Command::Status(status) => status.run()?,
        Command::Manuals(manuals) => manuals.run(Arguments::command())?,
    };
    Ok(report)
}

/// Runs a subcommand inside another program, and returns what `--json` would print. `words` are the
/// arguments after `hocket`.
pub fn evaluate(words: &[String]) -> Result<serde_json::Value, Error> {
    let words = std::iter::once("hocket").chain(words.iter().map(String::as_str));
    let arguments =
        Arguments::try_parse_from(words).map_err(|error| Error::Usage(cause(&error)))?;
    let report = execute(&arguments)?;
    report.fault.map_or(Ok(report.json), Err)
}

/// Returns what is wrong with a command line, without the advice on how to call the command.
fn cause(error: &clap::Error) -> String {
    let text = error.to_string();
    text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ").into()
}

/// Runs the subcommand and prints its report.
fn run(arguments: &Arguments) -> Result<(), Error> {
    // These subcommands show no progress, because they compile several things at the same time,
    // which would overwrite each other's lines.
    let is_concurrent = matches!(
        arguments.command,
        Command::Run(_)
            | Command::Bench(_)
            | Command::Exec(_)
            | Command::Tune(_)
            | Command::Doctor(_)
            | Command::Lsp(_)
    );
    logging::start(!is_concurrent);
    let mut report = execute(arguments).unwrap_or_else(|error| Report {
        fault: Some(error),
        is_quiet: job::Job::new(false).is_ok_and(|job| job.is_quiet()),
        ..Report::new(String::new(), json!({}))
    });
    if let Some(fault) = &report.fault {
        report.json["error"] = fault.to_string().into();
    }
    let text = if arguments.json { report.json.to_string() } else { report.text };
    if !report.is_quiet && !text.is_empty() {
        print(text)?;
    }
    report.fault.map_or(Ok(()), Err)
}
