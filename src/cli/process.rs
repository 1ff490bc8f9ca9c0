//! The life of the command's process: its arguments, its last message and its exit status.

use std::io::{Write, stderr};

use clap::Parser;
use hocket::Error;
use hocket_allocator::OomExit;

use super::{Arguments, memory, run};

/// Runs the command with the process's arguments, and returns its exit status.
pub fn main() -> u8 {
    let wants_json = std::env::args_os().any(|argument| argument == "--json");
    let output = |cause: &str| match wants_json {
        true => format!("{}\n", serde_json::json!({ "error": cause })),
        false => String::new(),
    };
    let exhausted = memory::exhausted();
    hocket_allocator::set_oom_exit(OomExit {
        output: output(&exhausted.to_string()),
        message: message(&exhausted),
        status: status(&exhausted),
    });
    let arguments = Arguments::try_parse().unwrap_or_else(|error| {
        if error.use_stderr() {
            let cause = error.to_string().lines().next().unwrap_or_default().replace("error: ", "");
            write!(std::io::stdout(), "{}", output(&cause)).ok();
        }
        error.exit()
    });
    memory::watch();
    let Err(error) = run(&arguments) else { return 0 };
    // The message is written in one piece, so that the lines of several ranks do not mix. If the
    // write fails, the exit status still reports the error.
    stderr().write_all(message(&error).as_bytes()).ok();
    status(&error)
}

fn message(error: &Error) -> String {
    format!("error: {error}\n")
}

fn status(error: &Error) -> u8 {
    match error {
        Error::Algorithm(_) => 1,
        Error::Usage(_) | Error::OutOfMemory(_) | Error::Uncovered(_) | Error::Damaged(_) => 2,
        _ => 3,
    }
}
