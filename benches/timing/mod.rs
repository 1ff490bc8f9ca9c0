//! Times one run of the `hocket` command.

use std::process::{Command, Stdio};
use std::time::Instant;

use bytesize::ByteSize;
use wait4::Wait4;

/// Prints the figures, and returns the seconds.
pub fn time(subcommand: &str, arguments: &str) -> f64 {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hocket"));
    command.arg(subcommand).args(arguments.split(' ')).stdout(Stdio::null());
    let start = Instant::now();
    let outcome = command.spawn().and_then(|mut child| child.wait4()).expect("hocket starts");
    let seconds = start.elapsed().as_secs_f64();
    assert!(outcome.status.success(), "hocket {subcommand} {arguments} failed");
    let memory = ByteSize(outcome.rusage.maxrss).to_string();
    println!("{seconds:6.2} s {memory:>10}  {subcommand} {arguments}");
    seconds
}
