//! Describes the machine that a collective runs on: its devices and links, the routes between its
//! GPUs, and the bounds on a collective's speed.
//!
//! Presets, families and imported files are all converted to a description in Hocket's own format,
//! and one builder turns that description into a [`Topology`]. Any topology that can be loaded can
//! therefore be written as RON.
//!
//! This crate does no I/O. The caller of [`load`] passes in the function that opens a file.

mod argument;
mod automorphism;
mod bounds;
mod build;
mod cards;
mod description;
mod error;
mod families;
mod graph;
mod graphviz;
mod hardware;
mod import;
mod names;
mod nics;
mod presets;
mod reach;
mod routes;
mod site;
mod target;
mod topology;
mod units;

pub use argument::load;
pub use automorphism::Automorphisms;
pub use bounds::{Bound, Cut, Flow, Limit, Path};
pub use cards::{Card, Distance, Gpu, Pci, Peer, Role};
pub use description::TOPOLOGY_VERSION;
pub use error::Error;
pub use graph::{Device, DeviceId, DeviceKind, Link, LinkId, LinkKind, MAX_DEVICES, MAX_LINKS};
pub use hardware::{Hardware, NetworkKind};
pub use import::{Host, MAX_FILE_BYTES, PcieTree};
pub use nics::nic_share;
pub use routes::Hop;
pub use site::Site;
pub use topology::Topology;
pub use units::Bandwidth;
