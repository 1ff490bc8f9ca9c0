//! Hocket compiles collective algorithms into verified schedules and generated kernels, and runs
//! them.
//!
//! ```
//! use hocket::{Config, DataType, Library, Operator};
//!
//! let ranks = Library::new().communicators(4, &Config::default())?;
//! let sums = hocket::on_each_rank(ranks, |communicator| {
//!     let buffer = communicator.allocate(DataType::F32, 2)?;
//!     buffer.view().write(&[1.0, communicator.rank().0 as f32])?;
//!     communicator.allreduce(buffer.view(), buffer.view(), Operator::Sum)?;
//!     buffer.view().read::<f32>()
//! })?;
//! assert_eq!(sums[0], [4.0, 6.0]);
//! # Ok::<(), hocket::Error>(())
//! ```

// The command uses the library under its public name, as any other program would.
#[cfg(feature = "cli")]
extern crate self as hocket;

/// The command, which the executable and the Python package share. It may change in any release.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

pub use hocket_engine::{
    Activity, Algorithm, Arguments, Backend, Buffer, Call, Capability, Communicator, Config, Costs,
    Counts, DataType, Direction, Distance, Element, Engine, Error, Experts, Factor, Family, Filter,
    Given, Graph, Hardware, Kernels, Kind, Library, MemoryUse, NetworkConfig, NetworkKind,
    NicReach, NotInvariant, Operation, Operator, Partition, Pkey, Protocol, Rank, ReductionOrder,
    Registered, Routing, RowFor, Site, Span, Stream, Target, Topology, Transport, Tuning, UniqueId,
    VerbsConfig, Verified, View, load_topology, on_each_rank,
};

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
#[doc = include_str!("../docs/experts.md")]
#[doc = include_str!("../docs/uneven.md")]
struct Manual;
