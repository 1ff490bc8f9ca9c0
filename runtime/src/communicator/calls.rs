//! The methods that communicate.
//!
//! A call takes two steps. `prepare` checks the call, finds its plan in the cache, and fills in the
//! kernel's parameters. `start` then launches the kernel. A group prepares all of its members
//! before it starts any of them.

use hocket_plan::abi::{CollectiveLaunch, Stages};
use hocket_plan::{Kind, Operator, Rank};

use super::Communicator;
use crate::calls::{Arguments, Call, Label, Operation, View};
use crate::error::Result;
use crate::launcher::{Span, Timeline};
use crate::p2p::Signal;
use crate::plans::{OnMiss, PlanId, Request};
use crate::programs::Choice;
use crate::tuning::Tuning;

/// A call that sends and receives in separate launches.
pub struct SplitCall {
    plan: PlanId,
    launch: CollectiveLaunch,
}

impl Communicator {
    /// Makes a call. A rank whose collective has no use for a buffer may pass `None` for it. The
    /// call is in place if the buffers overlap in the way that NCCL defines.
    pub fn run(&mut self, call: &Call, input: Option<View>, output: Option<View>) -> Result<()> {
        self.run_with(call, input, output, &Arguments::default())
    }

    /// Makes a call of a collective that has rows, further operands or arguments.
    #[inline]
    pub fn run_with(
        &mut self,
        call: &Call,
        input: Option<View>,
        output: Option<View>,
        arguments: &Arguments,
    ) -> Result<()> {
        let (_label, mut work) = (self.label(call.subject, call.tag), CollectiveLaunch::default());
        let plan = self.prepare(call, [input, output], arguments, &mut work)?;
        // SAFETY: the views are still borrowed.
        unsafe { self.start(plan, &mut work) }
    }

    /// Makes a call of a routed collective in two halves, and runs `between` in between. The first
    /// half sends this rank's data, and the second waits for the peers' data and writes the output.
    /// So whatever `between` queues on the rank's stream runs while the data travels.
    ///
    /// All ranks have to split the same calls. The input must stay as it is until the second half.
    pub fn run_around<T>(
        &mut self,
        call: &Call,
        [input, output]: [Option<View>; 2],
        arguments: &Arguments,
        between: impl FnOnce() -> T,
    ) -> Result<T> {
        let _label = self.label(call.subject, call.tag);
        let mut split = self.prepare_split(call, [input, output], arguments)?;
        // SAFETY: the views are still borrowed.
        unsafe { self.start_half(&mut split, Stages::Sending) }?;
        let outcome = between();
        // SAFETY: as above.
        unsafe { self.start_half(&mut split, Stages::Receiving) }.map(|()| outcome)
    }

    pub(super) fn prepare_split(
        &mut self,
        call: &Call,
        buffers: [Option<View>; 2],
        arguments: &Arguments,
    ) -> Result<SplitCall> {
        let mut launch = CollectiveLaunch::default();
        let plan = self.prepare(&call.split(), buffers, arguments, &mut launch)?;
        Ok(SplitCall { plan, launch })
    }

    /// # Safety
    /// The call's buffers are alive. No other launch comes between its two halves.
    pub(super) unsafe fn start_half(&mut self, call: &mut SplitCall, stages: Stages) -> Result<()> {
        call.launch.work.stages = stages as u32;
        // SAFETY: the caller's promise.
        unsafe { self.start(call.plan, &mut call.launch) }
    }

    /// Makes a call with a kernel that records where its time goes, and waits for the call. All
    /// ranks do this together.
    pub fn run_timed(
        &mut self,
        call: &Call,
        input: Option<View>,
        output: Option<View>,
    ) -> Result<Vec<Span>> {
        self.run_timed_with(call, input, output, &Arguments::default())
    }

    /// Is to [`Self::run_timed`] what [`Self::run_with`] is to [`Self::run`].
    pub fn run_timed_with(
        &mut self,
        call: &Call,
        input: Option<View>,
        output: Option<View>,
        arguments: &Arguments,
    ) -> Result<Vec<Span>> {
        let (_label, mut work) = (self.label(call.subject, call.tag), CollectiveLaunch::default());
        let call = call.tuning(Tuning { is_timed: true, ..call.tuning_over(&Tuning::default()) });
        let plan = self.prepare(&call, [input, output], arguments, &mut work)?;
        let timeline = Timeline::attach(&self.resources, &self.plans[plan], &mut work.work)?;
        // SAFETY: the views are still borrowed.
        unsafe { self.start(plan, &mut work) }?;
        self.synchronize()?;
        timeline.spans(&self.resources, &self.plans[plan].loaded().program)
    }

    /// How a call would be run. Like the call itself, this compiles whatever the call needs.
    pub fn choice(
        &mut self,
        call: &Call,
        input: Option<View>,
        output: Option<View>,
    ) -> Result<Choice> {
        self.choice_with(call, input, output, &Arguments::default())
    }

    /// How a call of [`Self::run_with`] would be run.
    pub fn choice_with(
        &mut self,
        call: &Call,
        input: Option<View>,
        output: Option<View>,
        arguments: &Arguments,
    ) -> Result<Choice> {
        let request = Request {
            call,
            buffers: [input, output],
            arguments,
            defaults: &self.defaults,
            uneven: None,
        };
        self.plans.choice(&self.resources, request).cloned()
    }

    /// Sends elements to a rank. The send may wait until that rank receives them.
    pub fn send(&mut self, input: View, to: Rank) -> Result<()> {
        self.group([Operation::Send(input, to)])
    }

    /// Receives elements from a rank.
    pub fn receive(&mut self, output: View, from: Rank) -> Result<()> {
        self.group([Operation::Receive(output, from)])
    }

    /// Runs a group's collectives as if in order, and its sends and receives at the same time. All
    /// ranks must put the same collectives in the group, because those that are alike share a
    /// launch. A transfer never waits for a transfer with a different peer. If a transfer and a
    /// collective use the same elements, and either writes them, the collectives run first.
    ///
    /// What is received must not overlap any other transfer, except where a rank sends elements
    /// onto themselves. If any member of the group is refused, no member runs.
    pub fn group<'v>(&mut self, group: impl IntoIterator<Item = Operation<'v>>) -> Result<()> {
        self.group_with(Tuning::default(), "", group)
    }

    /// Runs a [group](Self::group) with a tuning and a tag. These override the communicator's, and
    /// a call's own override them in turn. The group's sends and receives share the tuning's
    /// blocks.
    pub fn group_with<'v>(
        &mut self,
        tuning: Tuning,
        tag: &'v str,
        group: impl IntoIterator<Item = Operation<'v>>,
    ) -> Result<()> {
        let _label = self.label("group", tag);
        let prepared = self.prepare_group(tuning, tag, group, OnMiss::Compile)?;
        // SAFETY: the views are still borrowed.
        unsafe { self.start_group(prepared.expect("missing plans are made")) }
    }

    /// Copies `from` into another rank's copy of a window, at the elements `to`. The copy comes
    /// after this rank's calls so far, and `from` may be overwritten once this returns. The other
    /// rank learns that the elements have arrived from a later [signal](Self::signal).
    ///
    /// For a rank in another domain, `from` must be in a window too.
    pub fn put(&mut self, from: View, to: View, rank: Rank) -> Result<()> {
        self.check_usable()?;
        self.one_sided().put(from, to, rank)
    }

    /// Sends a rank one signal, which arrives after this rank's earlier puts to that rank.
    pub fn signal(&mut self, rank: Rank) -> Result<()> {
        self.check_usable()?;
        self.one_sided().signal(None, Signal { peer: rank, index: 0 })
    }

    /// Waits for a rank's next signal.
    pub fn wait_signal(&mut self, rank: Rank) -> Result<()> {
        self.check_usable()?;
        self.one_sided().wait(Signal { peer: rank, index: 0 }, 1)
    }

    /// Every rank gets the reduction of all inputs.
    pub fn allreduce(&mut self, input: View, output: View, operator: Operator) -> Result<()> {
        self.run(&Call::new(Kind::AllReduce).operator(operator), Some(input), Some(output))
    }

    /// Every rank gets all inputs, in rank order.
    pub fn allgather(&mut self, input: View, output: View) -> Result<()> {
        self.run(&Call::new(Kind::AllGather), Some(input), Some(output))
    }

    /// Rank `r` gets the reduction of part `r` of all inputs.
    pub fn reduce_scatter(&mut self, input: View, output: View, operator: Operator) -> Result<()> {
        self.run(&Call::new(Kind::ReduceScatter).operator(operator), Some(input), Some(output))
    }

    /// Rank `r` gets part `r` of all inputs, in rank order.
    pub fn alltoall(&mut self, input: View, output: View) -> Result<()> {
        self.run(&Call::new(Kind::AllToAll), Some(input), Some(output))
    }

    /// Every rank gets the root's input.
    pub fn broadcast(&mut self, input: Option<View>, output: View, root: Rank) -> Result<()> {
        self.run(&Call::new(Kind::Broadcast).root(root), input, Some(output))
    }

    /// The root gets the reduction of all inputs.
    pub fn reduce(
        &mut self,
        input: View,
        output: Option<View>,
        operator: Operator,
        root: Rank,
    ) -> Result<()> {
        self.run(&Call::new(Kind::Reduce).operator(operator).root(root), Some(input), output)
    }

    /// The root gets all inputs, in rank order.
    pub fn gather(&mut self, input: View, output: Option<View>, root: Rank) -> Result<()> {
        self.run(&Call::new(Kind::Gather).root(root), Some(input), output)
    }

    /// Rank `r` gets part `r` of the root's input.
    pub fn scatter(&mut self, input: Option<View>, output: View, root: Rank) -> Result<()> {
        self.run(&Call::new(Kind::Scatter).root(root), input, Some(output))
    }

    /// No rank's later calls begin until every rank has reached this one.
    pub fn barrier(&mut self) -> Result<()> {
        let buffer = self.barrier_buffer.take().expect("only a barrier takes it");
        let outcome = self.run(&Call::new(Kind::Barrier), Some(buffer.view()), Some(buffer.view()));
        self.barrier_buffer = Some(buffer);
        outcome
    }

    pub(super) fn label(&self, subject: impl std::fmt::Display, tag: &str) -> Label {
        Label::open(self.rank(), subject, self.defaults.tag_or_default(tag))
    }

    /// Checks a call, finds or makes its plan, and fills in `work`.
    #[inline]
    pub(super) fn prepare(
        &mut self,
        call: &Call,
        buffers: [Option<View>; 2],
        arguments: &Arguments,
        work: &mut CollectiveLaunch,
    ) -> Result<PlanId> {
        self.check_usable()?;
        let plan = self.try_prepare(call, buffers, arguments, OnMiss::Compile, work)?;
        Ok(plan.expect("a missing plan is made"))
    }

    #[inline]
    pub(super) fn try_prepare(
        &mut self,
        call: &Call,
        buffers: [Option<View>; 2],
        arguments: &Arguments,
        on_miss: OnMiss,
        work: &mut CollectiveLaunch,
    ) -> Result<Option<PlanId>> {
        let request = Request { call, buffers, arguments, defaults: &self.defaults, uneven: None };
        let plan = self.plans.prepare(&self.resources, request, on_miss, work)?;
        self.set_timeout(call, work);
        Ok(plan)
    }

    #[inline]
    pub(super) fn set_timeout(&mut self, call: &Call, work: &mut CollectiveLaunch) {
        let (resources, timeout) =
            (&self.resources, call.timeout().or(self.defaults.tuning.timeout));
        if timeout.is_some() {
            work.work.timeout_ns = resources.timeout_ns(timeout);
        }
        self.health.note_timeout(resources, timeout);
    }

    /// # Safety
    /// `plan` and `work` come from `prepare`, and the buffers of that call are alive.
    #[inline]
    pub(super) unsafe fn start(&mut self, plan: PlanId, work: &mut CollectiveLaunch) -> Result<()> {
        let monitor = self.health.monitor(&self.resources, &self.plans);
        // SAFETY: the caller's promise.
        unsafe {
            self.launcher.start(
                &self.resources,
                monitor,
                &self.plans[plan],
                work,
                &self.plans.tensors,
            )
        }
    }
}
