//! Hocket behind NCCL's C interface.
//!
//! Each function in `exports` checks its arguments. A collective on a blocking communicator outside
//! any group then goes straight to the runtime. Other work becomes a `Task`, which waits in the
//! calling thread's `group` and runs when that group ends. `device` implements the host's part of
//! NCCL's device API.
//!
//! The library defines every symbol that NCCL does, including the functions that always fail here.
//! Otherwise the program could pass one of Hocket's handles to a real NCCL in the same process. The
//! safety rules of each function are those in `nccl.h`.

#![allow(unsafe_code, reason = "it is a C interface")]
#![allow(non_snake_case, clippy::too_many_arguments, reason = "the functions are NCCL's")]

/// Defines each function under its NCCL name, and again with the `p` prefix that profilers use. A
/// body returns an `Outcome`. A function whose C result is not a code declares its result type, and
/// gives the value to return after a failure in `#[on_failure]`.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        export!(@twins $name($($argument: $type),*) -> $crate::failure::Code {
            $crate::reporting::guard(stringify!($name), || $body)
                .map_or_else(|code| code, $crate::failure::Code::from)
        });
    )*};
    ($(#[on_failure($failed:expr)]
        fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $result:ty $body:block
    )*) => {$(
        export!(@twins $name($($argument: $type),*) -> $result {
            $crate::reporting::guard(stringify!($name), || $body).unwrap_or($failed)
        });
    )*};
    (@twins $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block) => {
        pastey::paste! {
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> $result {
                // SAFETY: the caller's promise.
                unsafe { [<own_ $name>]($($argument),*) }
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn [<p $name>]($($argument: $type),*) -> $result {
                // SAFETY: the caller's promise.
                unsafe { [<own_ $name>]($($argument),*) }
            }

            // A profiler replaces the first symbol and calls the second. So neither symbol may call
            // the other, and both call this function.
            unsafe fn [<own_ $name>]($($argument: $type),*) -> $result $body
        }
    };
}

mod abi;
mod algorithms;
mod batch;
mod bytes;
mod comm;
mod device;
mod estimate;
mod exit;
mod exports;
mod failure;
mod group;
mod layout;
mod logging;
mod memory;
mod profiler;
mod queued;
mod reporting;
mod settings;
mod setup;
mod task;
mod transports;
mod variables;
mod windows;

pub use layout::layout;
