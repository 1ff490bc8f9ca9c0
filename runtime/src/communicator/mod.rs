//! One rank's handle on a group of ranks.
//!
//! This file has the methods that manage a communicator and its buffers. `setup` has those that
//! make communicators, `calls` has those that communicate, `uneven` has those for parts of
//! different lengths, and `routing` has those that route tokens to experts. `interop` and
//! `user_kernels` have those that only the bindings use.

mod calls;
mod count_tables;
mod group;
mod grouping;
pub mod interop;
mod routing;
mod setup;
mod uneven;
mod user_kernels;

use std::sync::Arc;

use hocket_bootstrap::Group;
use hocket_plan::{DataType, Kind, Rank, ReductionOrder};
use hocket_status::Registration;
use hocket_topology::Hardware;

use crate::calls::{Buffer, Defaults, bytes_of};
use crate::device::{Memory, Stream};
use crate::error::Result;
use crate::health::{Health, Monitor};
use crate::launcher::{LaneTimers, Launcher};
use crate::p2p::{OneSided, Signals, TransferLauncher};
use crate::plans::PlanCache;
use crate::resources::{MemoryUse, Resources, Suspension, Windows};
use crate::team::agree;
use crate::tuning::Tuning;
use group::PreparedGroup;

/// One rank of a group. Each rank's calls run in order, and all ranks must make the same calls.
///
/// On a GPU, a call returns once it is queued on the rank's [`Stream`]. On the CPU, a call runs on
/// the calling thread. Either way, each rank needs a thread of its own.
pub struct Communicator {
    /// This field is dropped first, because it shares memory with the other parts.
    registration: Option<Registration>,
    defaults: Defaults,
    plans: PlanCache,
    launcher: Launcher,
    transfers: TransferLauncher,
    signals: Signals,
    health: Health,
    windows: Windows,
    suspension: Suspension,
    /// An empty group whose vectors the next group reuses.
    spare_group: Option<Box<PreparedGroup>>,
    /// The buffer that a barrier reduces.
    barrier_buffer: Option<Buffer>,
    count_tables: count_tables::CountTables,
    lane_timers: Option<Arc<LaneTimers>>,
    /// This field is dropped last, because the other parts hold memory of its device.
    resources: Resources,
}

impl Communicator {
    /// This rank.
    pub fn rank(&self) -> Rank {
        self.resources.rank()
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.hardware().ranks
    }

    /// What the ranks run on.
    pub fn hardware(&self) -> &Hardware {
        self.resources.hardware()
    }

    /// The stream that calls are queued on, or `None` if they run on the CPU.
    pub fn stream(&self) -> Option<Stream> {
        self.resources.device().stream().cloned()
    }

    /// The connection between the ranks' hosts, which a program may use for small messages.
    pub fn host_group(&self) -> &Group {
        self.resources.group()
    }

    /// The order of all reductions, if the communicator is [invariant](crate::Config::invariant).
    pub fn reduction_order(&self) -> Option<&ReductionOrder> {
        self.resources.reduction_order()
    }

    /// Forces choices on all later calls, including sends and receives. Where a call forces a
    /// choice itself, the call's choice wins.
    pub fn set_tuning(&mut self, tuning: Tuning) {
        self.defaults.tuning = tuning;
    }

    /// Runs all later calls of a collective by this algorithm, unless they name their own. `None`
    /// lets Hocket choose again. If the algorithm cannot run a call, that call fails.
    pub fn set_algorithm(&mut self, kind: Kind, name: Option<&str>) {
        self.defaults.set_algorithm(kind, name);
    }

    /// Sets the text that logs and profilers show for all later calls that have no tag. The job's
    /// status shows it as the communicator's name.
    pub fn set_tag(&mut self, tag: &str) {
        self.resources.log().set_name(tag);
        tag.clone_into(&mut self.defaults.tag);
    }

    /// Makes a plain buffer, whose elements have unspecified values.
    pub fn allocate(&self, data_type: DataType, len: usize) -> Result<Buffer> {
        let device = self.resources.device();
        let memory = device.allocate(bytes_of(data_type, len)?)?;
        Ok(Buffer::new(device.clone(), memory, None, data_type, len))
    }

    /// Makes a plain buffer of memory that something else allocated. `owner` is dropped when the
    /// buffer is.
    ///
    /// # Safety
    /// `address` points to `len` aligned elements on this rank's device. While calls on the
    /// elements run, the elements stay valid and nothing else uses them.
    pub unsafe fn adopt(
        &self,
        address: u64,
        data_type: DataType,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Buffer {
        let memory = Memory::new(address, (len * data_type.bytes()) as u64, Arc::new(owner));
        Buffer::new(self.resources.device().clone(), memory, None, data_type, len)
    }

    /// Makes a registered buffer, which peers address directly. All ranks make the buffer together,
    /// and must pass the same elements of it to a call. Between GPUs that lack peer access, the
    /// result is a plain buffer.
    pub fn window(&mut self, data_type: DataType, len: usize) -> Result<Buffer> {
        self.health()?;
        self.windows.allocate(&self.resources, data_type, len)
    }

    /// Makes a window of memory that each rank allocated with CUDA's virtual memory functions and a
    /// shareable handle. The memory may be part of an allocation, if its offset in the allocation
    /// is the same on all ranks, modulo the allocation's granularity.
    ///
    /// # Safety
    /// The rules of [`Communicator::adopt`] apply, and the elements lie in one allocation.
    pub unsafe fn register(
        &mut self,
        address: u64,
        data_type: DataType,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Buffer> {
        self.health()?;
        self.windows.register(&self.resources, (address, Arc::new(owner)), data_type, len)
    }

    /// Waits for the calls so far, and returns an error if one of them failed.
    pub fn synchronize(&self) -> Result<()> {
        self.one_sided().synchronize()
    }

    /// Returns an error if calls can no longer be made, because this rank or another has failed.
    /// This does not wait for any call.
    pub fn health(&self) -> Result<()> {
        self.monitor().check()
    }

    /// Makes every rank's running calls give up at their next long wait, and all later calls fail.
    pub fn abort(&self) {
        self.host_group().fail(format!("rank {} aborted", self.rank()));
    }

    /// The ranks that have died or left, or that do not answer within two seconds.
    pub fn lost_ranks(&self) -> Vec<Rank> {
        self.host_group().lost()
    }

    /// How much device memory the communicator holds.
    pub fn memory_use(&self) -> MemoryUse {
        self.suspension.memory_use(
            &self.resources,
            self.plans.programs().table_bytes() + self.count_tables.bytes(),
        )
    }

    /// Waits for the calls so far, and frees the memory that calls use. All ranks call this
    /// together. Until they [resume](Self::resume), they must not make a call or replay a graph.
    pub fn suspend(&mut self) -> Result<()> {
        self.check_usable()?;
        agree(self.host_group(), "finish its calls and suspend", self.synchronize())?;
        self.suspension.suspend(&self.resources)
    }

    /// Ends a suspension, together with the other ranks. If there is too little memory, the
    /// communicator stays suspended.
    pub fn resume(&mut self) -> Result<()> {
        self.health()?;
        self.suspension.resume(&self.resources)
    }

    /// The check that comes before any use of the communicator's memory.
    #[inline]
    fn check_usable(&self) -> Result<()> {
        self.suspension.check_resumed()?;
        self.health()
    }

    #[inline]
    fn monitor(&self) -> Monitor<'_> {
        self.health.monitor(&self.resources, &self.plans)
    }

    fn one_sided(&self) -> OneSided<'_> {
        self.signals.with(&self.resources, self.monitor())
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.host_group().is_inherited() {
            // In a forked child, the threads, the connections and the GPU belong to the parent.
            std::mem::forget(std::mem::take(&mut self.launcher));
            return self.resources.leak();
        }
        if std::thread::panicking() {
            self.abort();
        }
        self.one_sided().release_failed_waits();
        // Queued calls still use the tables, the kernels and the workspace.
        if let Err(error) = self.resources.device().synchronize() {
            tracing::warn!("rank {} could not finish its calls: {error}", self.rank());
        }
        // The check tells the peers of any failure, even if the program never asked about it.
        self.monitor().check_calls().ok();
        self.resources.close_network();
    }
}
