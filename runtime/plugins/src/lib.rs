//! Loads the plugins that sites have built for NCCL, and hides the differences between their
//! versions.
//!
//! A plugin is a shared library with a *table*, which is a C structure of functions. The name of
//! the table's symbol ends in its version. A library that has been loaded is never unloaded,
//! because it may have started threads.

#![allow(unsafe_code, reason = "plugins have a C interface")]

/// Calls the function at an address, with the types of the given arguments.
macro_rules! call {
    ($function:expr $(, $argument:expr)*) => {
        std::mem::transmute::<usize, unsafe extern "C" fn($(call!(@any $argument)),*) -> std::ffi::c_int>(
            $function,
        )($($argument),*)
    };
    (@any $argument:expr) => { _ };
}

mod library;
mod logger;
pub mod net;
pub mod profiler;
pub mod rma;

pub use library::{Error, Library};
