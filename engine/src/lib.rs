//! Joins the compiler, the simulator and the kernel generator to the runtime.
//!
//! A [`Library`] holds algorithms. When a communicator first makes a call, the library selects an
//! algorithm for that call, compiles and verifies it, and generates its kernel.
//!
//! The communicator's requests reach `stored`, which answers from a table or a bundle if it can.
//! Other requests go on to `jit`, which uses [`selection`] to choose and [`Algorithm`] to compile.
//!
//! Programs use the `hocket` crate, which re-exports the stable part of this one. The rest serves
//! the `hocket` command and the bindings, and may change in any release.

pub mod added;
mod algorithm;
pub mod authoring;
mod checksum;
mod files;
mod jit;
mod library;
mod memo;
pub mod msccl;
pub mod record;
pub mod registry;
mod rejections;
pub mod selection;
mod stored;
pub mod table;
pub mod trial;

pub use algorithm::Algorithm;
pub use hocket_plan::{
    Capability, Costs, DataType, Direction, Engine, Experts, Kind, NicReach, NotInvariant,
    Operator, Partition, Protocol, Rank, ReductionOrder, Registered, RowFor, Target, Verified,
};
pub use hocket_runtime::{
    Activity, Arguments, Backend, Buffer, Call, Communicator, Config, Counts, Element, Error,
    Factor, Family, Filter, Given, Graph, Kernels, MemoryUse, NetworkConfig, Operation, Pkey,
    Routing, Span, Stream, Transport, Tuning, UniqueId, VerbsConfig, View, load_topology,
};
pub use hocket_topology::{Distance, Hardware, NetworkKind, Site, Topology};
pub use library::{Library, cache_folder};

/// Runs `work` for each rank on a thread of its own, and returns the results in rank order.
///
/// If a rank fails, the other ranks are aborted, and the first error is returned.
pub fn on_each_rank<T: Send>(
    communicators: Vec<Communicator>,
    work: impl Fn(&mut Communicator) -> Result<T, Error> + Sync,
) -> Result<Vec<T>, Error> {
    let first_error = std::sync::OnceLock::new();
    let run = |mut communicator: Communicator| {
        let outcome = work(&mut communicator);
        // A read can only report that the communicator has failed. `health` gives the cause.
        let outcome = match outcome {
            Ok(_) => communicator.synchronize().and(outcome),
            Err(Error::Poisoned(_)) => communicator.health().and(outcome),
            Err(error) => Err(error),
        };
        let outcome = outcome.map_err(|error| _ = first_error.set(error));
        outcome.inspect_err(|()| communicator.abort()).ok()
    };
    let results: Vec<Option<T>> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            communicators.into_iter().map(|own| scope.spawn(|| run(own))).collect();
        let join = |thread: std::thread::ScopedJoinHandle<_>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(join).collect()
    });
    first_error.into_inner().map_or_else(|| Ok(results.into_iter().flatten().collect()), Err)
}
