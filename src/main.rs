//! The `hocket` command.

use std::process::ExitCode;

use hocket_allocator::Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

fn main() -> ExitCode {
    hocket::cli::main().into()
}
