//! What a library needs in order to run calls inside another program, which has its own streams,
//! memory and current GPU. The library that replaces NCCL is built on this module.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hocket_bootstrap::Group;
pub use hocket_bootstrap::{Attempt, Process};
use hocket_plan::Rank;
use hocket_plan::abi::{CollectiveLaunch, RoutingPhase, Stages};

pub use super::calls::SplitCall;
pub use super::group::Planned;
pub use super::user_kernels::{Mapping, Reach};
use super::{Communicator, group};
use crate::calls::{Arguments, Call, Counts, Operation, Routing, View};
use crate::config::Config;
pub use crate::device::{Caller, Streams, nvml_index, release_memory, stop_compiling};
use crate::device::{Memory, allocate_registrable, host_memory};
use crate::error::Result;
pub use crate::gin::{
    Addition, QueueId, Queues, SendBuffers, SignalWord, Transfer, UserProxy, UserRequest,
    WindowByte,
};
use crate::launcher::LaneTimers;
pub use crate::launcher::{LaneTimer, LaneTimes};
pub use crate::p2p::Signal;
pub use crate::plans::OnMiss;
pub use crate::team::{agree, warn_once};
use crate::tuning::Tuning;

/// How long a process that is exiting waits for its calls to end.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Memory that is freed when it is dropped.
pub struct Allocation(pub(super) Memory);

impl Allocation {
    /// Allocates memory that can be passed to [`Communicator::register`], on the GPU with this
    /// ordinal or on the host for `None`. `bytes` must not be zero.
    pub fn new(gpu: Option<u32>, bytes: u64) -> Result<Self> {
        let on_gpu = |gpu| allocate_registrable(gpu, bytes);
        gpu.map_or_else(|| host_memory::allocate(bytes), on_gpu).map(Self)
    }

    /// The address of the first byte.
    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// The length, which may be more than was asked for.
    pub fn bytes(&self) -> u64 {
        self.0.bytes
    }
}

/// A group that [`Embedded::prepare_group`] has checked, and that is ready to start.
pub struct PreparedGroup(Box<group::PreparedGroup>);

/// A one-sided operation that runs with a group.
#[derive(Clone, Copy)]
pub enum OneSidedOperation<'a> {
    /// Sends a signal. If a source and a destination are given, it first puts the one into the
    /// other.
    Signal(Option<[View<'a>; 2]>, Signal),
    /// Waits until a signal has come so many more times.
    Wait(u32, Signal),
}

/// A communicator whose calls are queued on the program's streams.
pub struct Embedded(Communicator);

impl From<Communicator> for Embedded {
    fn from(communicator: Communicator) -> Self {
        Self(communicator)
    }
}

impl Deref for Embedded {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        &self.0
    }
}

impl DerefMut for Embedded {
    fn deref_mut(&mut self) -> &mut Communicator {
        &mut self.0
    }
}

impl Embedded {
    /// Makes a call on the program's streams. `buffers` are the input and the output.
    ///
    /// # Safety
    /// The streams and the event are alive, and belong to the rank's GPU.
    #[inline]
    pub unsafe fn run_on(
        &mut self,
        streams: Streams,
        call: &Call,
        buffers: [Option<View>; 2],
        arguments: &Arguments,
    ) -> Result<()> {
        let (_label, mut work) = (self.label(call.subject, call.tag), CollectiveLaunch::default());
        let plan = self.0.prepare(call, buffers, arguments, &mut work)?;
        let device = self.resources.device().clone();
        // SAFETY: the caller's promise, and the views are still borrowed.
        unsafe { device.on_streams(streams, || self.0.start(plan, &mut work)) }
    }

    /// Starts the first half of [`Communicator::run_around`] on the program's streams.
    ///
    /// # Safety
    /// As for [`Self::run_on`]. The communicator's next launch must be that of
    /// [`Self::receive_on`].
    pub unsafe fn send_on(
        &mut self,
        streams: Streams,
        call: &Call,
        buffers: [Option<View>; 2],
        arguments: &Arguments,
    ) -> Result<SplitCall> {
        let _label = self.label(call.subject, call.tag);
        let mut split = self.0.prepare_split(call, buffers, arguments)?;
        let device = self.resources.device().clone();
        // SAFETY: the caller's promise, and the views are still borrowed.
        unsafe { device.on_streams(streams, || self.0.start_half(&mut split, Stages::Sending)) }?;
        Ok(split)
    }

    /// Starts the second half of a call.
    ///
    /// # Safety
    /// As for [`Self::run_on`]. This communicator made `call`, and the call's buffers are alive.
    pub unsafe fn receive_on(&mut self, streams: Streams, mut call: SplitCall) -> Result<()> {
        self.check_usable()?;
        let device = self.resources.device().clone();
        // SAFETY: the caller's promise.
        unsafe { device.on_streams(streams, || self.0.start_half(&mut call, Stages::Receiving)) }
    }

    /// Does the same as [`Communicator::run_counted`] on the program's streams.
    ///
    /// # Safety
    /// As for [`Self::run_on`].
    pub unsafe fn run_counted_on(
        &mut self,
        streams: Streams,
        call: &Call,
        [input, output]: [View; 2],
        counts: Counts,
    ) -> Result<()> {
        let device = self.resources.device().clone();
        // SAFETY: the caller's promise.
        unsafe { device.on_streams(streams, || self.0.run_counted(call, input, output, counts)) }
    }

    /// Does the same as [`Communicator::weigh`] on the program's streams if the routing is
    /// weighted, and otherwise the same as [`Communicator::route`].
    ///
    /// # Safety
    /// As for [`Self::run_on`].
    pub unsafe fn route_on(
        &mut self,
        streams: Streams,
        routing: Routing,
        given: View,
    ) -> Result<()> {
        let (name, phase) = match routing.is_weighted {
            true => ("weigh", RoutingPhase::Weights),
            false => ("route", RoutingPhase::Choices),
        };
        let _label = self.label(name, "");
        let prepared = self.0.prepare_table(routing, phase, given)?;
        let device = self.resources.device().clone();
        // SAFETY: the caller's promise, and the views are still borrowed.
        unsafe { device.on_streams(streams, || self.0.start_table(prepared)) }
    }

    /// Checks a group's members and finds their plans, without waiting for any peer. The result is
    /// `None` only if a call has no plan yet and `on_miss` says to return.
    pub fn prepare_group<'v>(
        &mut self,
        tuning: Tuning,
        members: impl Iterator<Item = Operation<'v>>,
        on_miss: OnMiss,
    ) -> Result<Option<PreparedGroup>> {
        Ok(self.0.prepare_group(tuning, "", members, on_miss)?.map(PreparedGroup))
    }

    /// Lets [`Self::planned`] time the lanes of launches. Call this before the first call.
    pub fn time_lanes(&mut self) -> Result<()> {
        self.0.lane_timers = Some(LaneTimers::new(&self.resources)?);
        self.0.plans.time_all();
        Ok(())
    }

    /// Describes the launches of a group's collectives. A launch that `is_timed` writes its times
    /// once, so it must not be captured.
    pub fn planned(&self, group: &mut PreparedGroup, is_timed: bool) -> Vec<Planned> {
        group.0.planned(&self.plans, self.lane_timers.as_ref().filter(|_| is_timed))
    }

    /// Whether work on these streams is being captured into a graph.
    ///
    /// # Safety
    /// As for [`Self::run_on`].
    pub unsafe fn is_capturing(&self, streams: Streams) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.resources.device().would_capture(streams) }
    }

    /// Starts a group on the program's streams. Its puts and signals go first, because a peer may
    /// be waiting for them, and its waits go last.
    ///
    /// # Safety
    /// The streams and the event are alive, and belong to the rank's GPU. This communicator
    /// prepared the group, and the group's plain buffers are alive.
    pub unsafe fn start_group_on(
        &mut self,
        streams: Streams,
        PreparedGroup(group): PreparedGroup,
        one_sided: &[OneSidedOperation],
    ) -> Result<()> {
        self.check_usable()?;
        let _label = (!group.is_one_collective()).then(|| self.label("group", ""));
        let (device, communicator) = (self.resources.device().clone(), &mut self.0);
        let queue = || {
            for operation in one_sided {
                let &OneSidedOperation::Signal(put, signal) = operation else { continue };
                communicator.one_sided().signal(put, signal)?;
            }
            // SAFETY: the caller's promise.
            unsafe { communicator.start_group(group) }?;
            for operation in one_sided {
                let &OneSidedOperation::Wait(count, signal) = operation else { continue };
                communicator.one_sided().wait(signal, count)?;
            }
            Ok(())
        };
        // SAFETY: the caller's promise.
        unsafe { device.on_streams(streams, queue) }
    }

    /// The list of the buffers from which NICs may send directly. Any thread may change it.
    pub fn send_buffers(&self) -> Arc<SendBuffers> {
        self.resources.gin().map(|gin| gin.send_buffers().clone()).unwrap_or_default()
    }

    /// Makes the NICs release the memory that is no longer registered, unless a call is running.
    pub fn deregister_dropped(&self) {
        self.resources.gin().inspect(|gin| gin.deregister_dropped(self.resources.device()));
    }

    /// Whether a call on one of the program's streams has yet to end.
    pub fn is_busy(&self) -> bool {
        self.resources.device().has_borrowed_calls()
    }

    /// Returns an error if a call has failed, or can never end. Unlike [`Communicator::health`],
    /// this succeeds if a peer has gone that no call is waiting for.
    pub fn check_calls(&self) -> Result<()> {
        match self.one_sided().has_queued_waits() {
            true => self.one_sided().check_queued_waits(),
            false => self.monitor().check_calls(),
        }
    }

    /// Prepares for the process to exit. This gives the calls a moment to end, and then delivers
    /// what they sent. Returns whether the calls ended. If they did, no more calls can be made.
    pub fn finish(&mut self) -> bool {
        let start = Instant::now();
        while self.is_busy() && start.elapsed() < EXIT_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }
        let is_finished = !self.is_busy();
        if is_finished {
            self.monitor().check_calls().ok();
            self.resources.status().abort();
            self.resources.close_network();
        }
        is_finished
    }

    /// Like [`Communicator::split`], but the new communicator has its own settings, and its calls
    /// are not ordered with this one's. `all` is a host group with this communicator's ranks.
    pub fn split_apart(
        &self,
        all: &Group,
        colour: Option<u32>,
        key: i64,
        config: &Config,
    ) -> Result<Option<Communicator>> {
        Communicator::split_by(all, colour, key, |group| self.independent_child(group, config))
    }

    /// Like [`Communicator::shrink`], with the same differences as [`Self::split_apart`].
    pub fn shrink_apart(&self, without: &[Rank], config: &Config) -> Result<Communicator> {
        self.independent_child(self.host_group().shrink(without)?, config)
    }
}
