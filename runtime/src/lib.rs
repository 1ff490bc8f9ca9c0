//! The communicator, which runs compiled collectives on GPUs or on the CPU, across processes and
//! machines.
//!
//! This crate neither compiles schedules nor generates kernels. It gets both from a source of
//! [`Programs`], so it does not link LLVM.
//!
//! A [`Communicator`] is made of parts, and each part has a folder and keeps its state private.
//! In the following list, a module imports only those that come after it.
//!
//! | Module | Job |
//! | --- | --- |
//! | `communicator` | Offers the public methods, and hands each one to the parts. |
//! | `p2p` | Runs sends, receives, puts and signals. |
//! | `launcher` | Starts a collective, as a kernel or on the copy engines. |
//! | `health` | Notices failures, and explains them. |
//! | `plans` | Finds the cached plan for a call, or makes one. |
//! | `resources` | Holds what set-up produces: the workspace, the network and the device. |
//! | `calls` | Describes a call and its buffers. |
//! | `gin` | Carries what kernels post to the network. |
//! | `machine` | Finds this host's links and NICs. |
//! | `config` | Holds a communicator's settings. |
//! | `device` | Allocates memory and launches kernels, on a GPU or on the CPU. |
//! | `team` | Takes the steps of set-up that all ranks must take together. |
//! | `bundle` | Reads and writes precompiled bundles. |
//! | `programs` | Defines the source of schedules and kernels. |
//! | `tuning` | Holds the choices that a call can force. |

#![allow(unsafe_code, reason = "it calls the CUDA driver and generated code")]

pub mod bundle;
mod calls;
mod communicator;
mod config;
mod device;
mod digest;
mod error;
mod gin;
mod health;
mod launcher;
mod machine;
mod p2p;
mod plans;
mod programs;
mod resources;
mod team;
mod tuning;

#[doc(inline)]
pub use bundle::Bundle;
pub use calls::{
    Arguments, Buffer, Call, Counts, Element, Factor, Given, Operation, Routing, View,
};
pub use communicator::{Communicator, interop};
pub use config::{Backend, Config, NetworkConfig, Transport};
pub use device::{Graph, Stream};
pub use error::Error;
pub use hocket_bootstrap::{Group, Launcher, UniqueId};
pub use hocket_network::{Pkey, VerbsConfig};
pub use hocket_topology::{Distance, Hardware, Site};
pub use launcher::{Activity, Span};
pub use machine::load_topology;
pub use programs::{Choice, Kernels, Programs, Query, Recipe, StoredFile, Unsuitable};
pub use resources::MemoryUse;
pub use tuning::{Family, Filter, Tuning};
