//! The subcommands, and what they share.

mod bench;
mod compile;
mod flags;
mod list;
mod measure;
mod results;
mod run;

use std::io::Write;

use clap::{Parser, Subcommand};
use hocket::Error;
use serde_json::json;

/// Compiles collective algorithms into verified schedules and generated kernels, and runs them.
#[derive(Parser)]
#[command(name = "hocket", version, after_help = EXIT_STATUS)]
pub struct Arguments {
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
    /// Compile an algorithm and prove it right
    Check(compile::Check),
    /// Write an algorithm's schedule, graph or kernel to a file
    Compile(compile::Compile),
    /// Run an algorithm on random data and check every element
    Run(run::Run),
    /// Time algorithms or collectives over a range of sizes
    Bench(Box<bench::Bench>),
}

/// What a subcommand has to say.
struct Report {
    text: String,
    json: serde_json::Value,
    /// The number of wrong elements that it found.
    wrong: usize,
}

pub fn run(arguments: &Arguments) -> Result<(), Error> {
    let report = match &arguments.command {
        Command::List => list::list(),
        Command::Check(check) => check.run()?,
        Command::Compile(compile) => compile.run()?,
        Command::Run(run) => run.run()?,
        Command::Bench(bench) => bench.run()?,
    };
    if report.wrong == 0 || !arguments.json {
        print(if arguments.json { report.json.to_string() } else { report.text })?;
    }
    match report.wrong {
        0 => Ok(()),
        wrong => Err(Error::Algorithm(format!("{wrong} elements are wrong"))),
    }
}

pub fn report(arguments: &Arguments, error: &Error) {
    // With both streams gone, the exit status is all that is left to say it.
    writeln!(std::io::stderr(), "error: {error}").ok();
    if arguments.json {
        print(json!({ "error": error.to_string() })).ok();
    }
}

fn print(text: impl std::fmt::Display) -> Result<(), Error> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::System(format!("cannot print: {error}")))
        }
        _ => Ok(()),
    }
}

fn table(header: impl Into<comfy_table::Row>) -> comfy_table::Table {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header);
    table
}
