//! The one library of the wheel that holds the engine. It has the command, NCCL's interface and
//! what the Python package needs, and the wheel's other binaries only lead here.
//!
//! The library refers to no symbol of Python's, so any program can load it in place of NCCL. That
//! is why it is not itself the native module.

#![allow(unsafe_code, reason = "it is a C interface")]

mod communicator;
mod interface;
mod requests;

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use hocket::Error;
// Linking the crate exports NCCL's functions.
use hocket_nccl as _;

use interface::{Call, Reply, Text};

const _: (interface::Request, interface::Run) = (hocket_request, hocket_run);

/// The `main` of the command.
#[unsafe(no_mangle)]
extern "C" fn hocket_main() -> c_int {
    // SAFETY: no handler is installed. A Rust program does the same before its `main`.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    // A Rust program exits with this status after a panic.
    catch_unwind(hocket::cli::main).unwrap_or(101).into()
}

/// # Safety
/// `reply` can be called.
#[unsafe(no_mangle)]
unsafe extern "C" fn hocket_request(request: Text, reply: Reply) {
    // SAFETY: the caller's promise.
    unsafe { send(reply, &without_panics(|| requests::answer(request.get()))) }
}

/// # Safety
/// `reply` can be called. The stream is alive, and the arrays stay valid while the call runs.
#[unsafe(no_mangle)]
unsafe extern "C" fn hocket_run(call: &Call, reply: Reply) {
    // SAFETY: the caller's promise.
    unsafe {
        if let Err(error) = without_panics(|| communicator::find(call.communicator)?.run(call)) {
            send(reply, &Err(error));
        }
    }
}

fn without_panics<T>(work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    let bug = |_| Err(Error::System("Hocket has a bug, which standard error describes".into()));
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(bug)
}

/// # Safety
/// `reply` can be called.
unsafe fn send(reply: Reply, answer: &Result<serde_json::Value, Error>) {
    let text = serde_json::to_string(answer).expect("it is plain data");
    // SAFETY: the caller's promise.
    unsafe { (reply.write)(reply.context, Text::new(&text)) }
}
