//! Turns a call into a plan and the parameters of a launch.
//!
//! A *plan* says how to run all calls of one kind: which program, which kernel, and how many thread
//! blocks. The first call of a kind makes the plan, which can mean choosing an algorithm and
//! compiling it. Later calls find the plan in the [`PlanCache`].

mod algorithms;
mod cache;
mod choosing;
mod error;
mod fusion;
mod key;
mod loader;
mod operands;
mod plan;
mod request;
mod routed;
mod signature;
mod source_map;
mod typed;

pub use cache::{Fused, OnMiss, PlanCache, PlanId};
pub use fusion::{Fusible, FusionKey};
pub use loader::{Loaded, LoadedPrograms};
pub use plan::Plan;
pub use request::{Capacity, Request};
