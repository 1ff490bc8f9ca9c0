//! A test harness that reports a test as ignored when the machine lacks something that it needs.
//!
//! Rust's built-in harness decides which tests are ignored when it compiles them. Hocket's test
//! programs are built on one machine and run on others, so this harness lets a test decide while it
//! runs, by calling [`ignore`] or [`required_variable`].
//!
//! A test program uses the harness by setting `harness = false` for its target in `Cargo.toml`, and
//! by starting like this:
//!
//! ```no_run
//! // This replaces the built-in `#[test]` in every module of the program.
//! #[macro_use]
//! extern crate hocket_testing;
//!
//! use hocket_testing::{ignore, main};
//!
//! #[test]
//! fn the_driver_answers() {
//!     if !std::path::Path::new("/dev/nvidiactl").exists() {
//!         ignore("there is no GPU");
//!     }
//! }
//! ```
//!
//! The flags and the report are those of the built-in harness, through `libtest-mimic`. The one
//! difference is that a test's output is not captured, so a test that passes should print nothing.

use std::collections::BTreeSet;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Mutex;
use std::thread;

use clap::{ArgAction, CommandFactory, FromArgMatches};
use libtest_mimic::{Arguments, Completion, Trial};

pub use hocket_testing_macros::test;
pub use inventory;

/// What `#[test]` registers for a function.
pub struct Test {
    /// The function's path, which starts with the name of the crate.
    pub path: &'static str,
    /// The reason in the function's `#[ignore = "reason"]`, if it has one.
    pub ignored_because: Option<&'static str>,
    /// The function, which panics if the test fails.
    pub function: fn(),
}

inventory::collect!(Test);

/// The payload with which [`ignore`] unwinds a test's thread. It holds the reason.
struct Ignored(String);

/// Ends the current test, which is then reported as ignored for this `reason`.
///
/// Call it on the test's own thread, because it works by unwinding that thread.
pub fn ignore(reason: impl ToString) -> ! {
    resume_unwind(Box::new(Ignored(reason.to_string())))
}

/// The path in an environment variable. The current test is ignored if the variable is not set.
pub fn required_variable(name: &str) -> PathBuf {
    std::env::var_os(name).unwrap_or_else(|| ignore(format!("{name} is not set"))).into()
}

/// Compiles one of the plugins in `testing/plugins` with these macros, and returns its path.
pub fn plugin(kind: &str, defines: &[&str]) -> String {
    static MADE: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let program = std::env::current_exe().expect("the test program has a path");
    let path = program.with_extension(format!("{kind}-{}.so", defines.join("-")));
    let mut made = MADE.lock().expect("the plugins compile");
    if made.insert(path.clone()) {
        let mut compiler = std::process::Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-o"]).arg(&path);
        compiler.arg(format!("{}/plugins/{kind}.c", env!("CARGO_MANIFEST_DIR")));
        let status = compiler.args(defines.iter().map(|it| format!("-D{it}"))).status();
        assert!(status.is_ok_and(|it| it.success()), "{compiler:?}");
    }
    path.display().to_string()
}

/// Runs the tests that the command line selects. A test program imports this as its `main`.
pub fn main() -> ExitCode {
    let (mut arguments, filters) = parse_arguments();
    let mut trials: Vec<_> = inventory::iter::<Test>().map(|it| trial(it, &arguments)).collect();
    trials.sort_by(|a, b| a.name().cmp(b.name()));

    // `libtest-mimic` applies only one filter, so it is given the names to leave out instead.
    let selections: Vec<_> =
        filters.into_iter().map(|filter| Arguments { filter, ..arguments.clone() }).collect();
    let is_left_out = |trial: &&Trial| selections.iter().all(|it| it.is_filtered_out(trial));
    arguments.skip = trials.iter().filter(is_left_out).map(|trial| trial.name().into()).collect();
    (arguments.filter, arguments.exact) = (None, true);

    // Some tests run alone in a process and count its threads. Idle workers would upset the count.
    if trials.len() - arguments.skip.len() == 1 {
        arguments.test_threads = Some(1);
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

/// The flags and the name filters. If no filter was given, the only filter is `None`.
fn parse_arguments() -> (Arguments, Vec<Option<String>>) {
    let matches = Arguments::command()
        .mut_arg("filter", |filter| filter.action(ArgAction::Append))
        .mut_arg("test_threads", |threads| threads.env("RUST_TEST_THREADS"))
        .get_matches();
    let filters = match matches.get_many::<String>("filter") {
        Some(filters) => filters.cloned().map(Some).collect(),
        None => vec![None],
    };
    (Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()), filters)
}

fn trial(test: &'static Test, arguments: &Arguments) -> Trial {
    let (_crate, name) = test.path.split_once("::").expect("a path starts with its crate");
    let runs_ignored = arguments.ignored || arguments.include_ignored;
    let trial = Trial::ignorable_test(name, move || match test.ignored_because {
        Some(reason) if !runs_ignored => Ok(Completion::ignored_with(reason)),
        _ => Ok(run(name, test.function)),
    });
    // `libtest-mimic` prints no reason for a flagged trial, so only `--ignored` sets the flag.
    trial.with_ignored_flag(arguments.ignored && test.ignored_because.is_some())
}

/// Runs a test on a thread that has the test's name, as the built-in harness does. The name then
/// appears in the message of a panic, and a test can use it to run itself in another process.
fn run(name: &str, function: fn()) -> Completion {
    let thread = thread::Builder::new().name(name.into()).spawn(function);
    match thread.expect("cannot start the test's thread").join().map_err(|it| it.downcast()) {
        Ok(()) => Completion::Completed,
        Err(Ok::<Box<Ignored>, _>(ignored)) => Completion::ignored_with(ignored.0),
        Err(Err(panic)) => resume_unwind(panic),
    }
}
