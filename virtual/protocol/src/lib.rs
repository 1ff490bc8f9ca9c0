//! The messages between a program and a virtual machine, and the connection that carries them.
//!
//! The machine runs in a process of its own. A program reaches it through a library that stands in
//! for the CUDA driver, and through the virtual network. Both send a [`Call`] over a Unix socket,
//! and wait for its [`Reply`]. Both ends always come from the same build, so the format has no
//! version.

mod code;
mod connection;
mod description;
mod request;

pub use code::{Code, Refusal};
pub use connection::{
    Connection, HOST_VARIABLE, MACHINE_VARIABLE, host_name, receive, send, sysfs,
};
pub use description::{Description, GpuDescription, GpuId, NvlinkEnd, ProcessId, Statistics};
pub use request::*;
