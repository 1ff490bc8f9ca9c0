//! Where the runtime gets what it runs.

use std::sync::Arc;

use hocket_plan::abi::{HostCode, KernelSpec, RankProgram};
use hocket_plan::{Capability, Collective, Lengths, Rank, ReductionOrder};

use super::files::StoredFile;
use super::query::{Choice, Query, Recipe};
use crate::error::Result;
use hocket_topology::Hardware;

/// A source of verified programs and their kernels, shared by the ranks of a process.
///
/// The runtime runs what it is given, so an implementation must return the kernels that
/// `hocket-kernels` generates for the specifications, and nothing else.
///
/// A method returns `Error::Usage` or `Error::Uncovered` to say that the source has nothing for the
/// request. The runtime may then ask for something else. Any other error fails the call.
pub trait Programs: Send + Sync {
    /// The files that it follows, which all ranks must have alike.
    fn files(&self) -> Vec<StoredFile> {
        Vec::new()
    }
    /// Says why it cannot serve a new communicator.
    fn admit(&self, _: &Hardware) -> Result<()> {
        Ok(())
    }
    /// The collective that an algorithm computes.
    fn collective(&self, algorithm: &str, hardware: &Hardware, root: Rank) -> Result<Collective>;
    /// Chooses how to run a call.
    fn select(&self, query: &Query) -> Result<Choice>;
    /// One rank's part of a schedule. A stored one may stand in for it only if that reduces in
    /// `order`.
    fn program(
        &self,
        recipe: &Recipe,
        rank: Rank,
        order: Option<&ReductionOrder>,
        lengths: Lengths,
    ) -> Result<RankProgram>;
    /// A kernel for a GPU of this compute capability, as PTX.
    fn gpu_kernel(&self, spec: &KernelSpec, capability: Capability) -> Result<Vec<u8>>;
    /// A kernel for this process.
    fn host_kernel(&self, spec: &KernelSpec) -> Result<Arc<dyn HostCode>>;
}
