//! Hocket's networks, which move data between ranks that share no memory.
//!
//! Every network offers the same one-sided operations, through the [`Endpoint`] trait. A rank
//! registers regions of its memory, and its peers can then *put* data into them, *get* data from
//! them, or *store* a single word in them.
//!
//! An endpoint never blocks, and one thread at a time drives it. It knows nothing about schedules.
//! The runtime's proxy thread, which serves GPU-initiated networking (GIN), decides what to post
//! and when.
//!
//! To add a network, implement [`Endpoint`] in a new module, export a [`Network`] constant for it,
//! and list that constant in `tests/conformance.rs`.

#![allow(unsafe_code, reason = "networks read and write memory by address")]

#[cfg(test)]
#[macro_use]
extern crate hocket_testing;

mod endpoint;
mod error;
mod fabric;
mod gpu_queue;
mod network;
mod pages;
mod plugin;
mod rail_local;
mod rma;
mod settings;
mod shuffled;
mod tcp;
mod verbs;
mod virtual_nic;

#[cfg(test)]
use hocket_testing::main;

pub use endpoint::{
    Action, Endpoint, Key, Operation, Placement, Properties, Region, RegionId, Ticket,
};
pub use error::{Error, Result};
pub use fabric::LIBFABRIC;
pub use gpu_queue::GpuQueue;
pub use network::Network;
pub use plugin::{PLUGIN, expects_plugin};
pub use rail_local::RailLocal;
pub use rma::RMA;
pub use settings::{Pkey, Settings, VerbsConfig};
pub use shuffled::SHUFFLED;
pub use tcp::TCP;
pub use verbs::VERBS;
#[cfg(feature = "fuzzing")]
pub use verbs::read_verbs_connect_info;
pub use virtual_nic::VIRTUAL;
