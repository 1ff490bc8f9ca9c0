//! The simulator, which predicts how long a verified schedule takes on a machine.
//!
//! A [`Model`] records how much each step of a schedule uses the links, memories and proxies of a
//! [`SimulatedMachine`]. Simulating the model for a call size and a [`Launch`] gives an
//! [`Estimate`]. The crate also reads the output of nccl-tests ([`nccl_tests`]), and defines the
//! table for NCCL's tuner plugin ([`nccl_table`]).
//!
//! This crate does no I/O. The simulation only adds, multiplies, divides and compares, and every
//! processor rounds these operations alike. Ranks that simulate a call separately therefore get the
//! same answer.

mod assumed;
mod constants;
mod error;
mod estimate;
mod events;
mod fit;
mod launch;
mod launch_search;
mod machine;
mod model;
pub mod nccl_table;
pub mod nccl_tests;
mod orbits;
mod rough;
mod switching;

pub use assumed::assumed_hardware;
pub use constants::{Constants, Efficiency, Processor, Proxy};
pub use error::Error;
pub use estimate::{Bottleneck, Estimate, StepTime, Usage};
pub use fit::fit;
pub use launch::{Launch, Limits};
pub use machine::SimulatedMachine;
pub use model::Model;
pub use orbits::Resource;
pub use rough::RoughEstimate;
pub use switching::Switching;
