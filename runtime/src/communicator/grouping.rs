//! Prepares the members of a group, and collects the collectives that can share a launch.

use hocket_plan::abi::{CollectiveLaunch, MAX_SEGMENTS, Way};
use smallvec::SmallVec;

use super::Communicator;
use super::group::{Launchers, PreparedGroup};
use crate::calls::{Arguments, Call, Operation, View};
use crate::error::{Result, usage};
use crate::plans::{Fused, Fusible, FusionKey, OnMiss, Request};
use crate::tuning::Tuning;

/// A group with up to this many collectives in a row needs no allocation.
const USUAL_RUN: usize = 8;

/// Consecutive collectives that have one fusion key, or a single one that has none.
#[derive(Default)]
struct Run<'v> {
    calls: SmallVec<[(Call<'v>, [Option<View<'v>>; 2]); USUAL_RUN]>,
    key: Option<FusionKey>,
    fusible: SmallVec<[Fusible; USUAL_RUN]>,
}

impl Run<'_> {
    fn takes(&self, next: Option<&FusionKey>) -> bool {
        next.is_some() && next == self.key.as_ref() && self.calls.len() < MAX_SEGMENTS
    }
}

impl Communicator {
    /// Prepares each member of a group. The result is `None` only if a call has no plan yet and
    /// `on_miss` says to return.
    pub(super) fn prepare_group<'v>(
        &mut self,
        tuning: Tuning,
        tag: &str,
        members: impl IntoIterator<Item = Operation<'v>>,
        on_miss: OnMiss,
    ) -> Result<Option<Box<PreparedGroup>>> {
        self.check_usable()?;
        let (mut group, mut run) = (self.spare_group.take().unwrap_or_default(), Run::default());
        let mut members = members.into_iter();
        while let Some(member) = members.next() {
            match member {
                Operation::Send(view, to) => {
                    group.transfers.add(&self.resources, Way::Send, view, to)?
                }
                Operation::Receive(view, from) => {
                    group.transfers.add(&self.resources, Way::Receive, view, from)?
                }
                Operation::Collective(call, input, output) => {
                    let (call, buffers) = (call.tuning(call.tuning_over(&tuning)), [input, output]);
                    let (arguments, defaults) = (&Arguments::default(), &self.defaults);
                    let request =
                        Request { call: &call, buffers, arguments, defaults, uneven: None };
                    let fusible = self.plans.fusible(&self.resources, request);
                    if !run.takes(fusible.as_ref().map(|it| &it.0)) {
                        if !self.add_run(&mut group, &mut run, tag, on_miss)? {
                            return Ok(None);
                        }
                        run.key = fusible.map(|it| it.0);
                    }
                    if run.calls.len() == USUAL_RUN {
                        // Calls are large, and growing in steps would copy them again and again.
                        let more = members.size_hint().1.unwrap_or(0).min(MAX_SEGMENTS);
                        run.calls.reserve_exact(1 + more);
                    }
                    run.calls.push((call, buffers));
                    run.fusible.extend(fusible.map(|it| it.1));
                }
            }
        }
        if !self.add_run(&mut group, &mut run, tag, on_miss)? {
            return Ok(None);
        }
        group.transfers.finish(&self.resources, tuning.or(self.defaults.tuning))?;
        if !group.transfers.is_empty() {
            self.health.note_timeout(&self.resources, group.transfers.timeout());
        }
        Ok(Some(group))
    }

    /// Moves the calls of a run into the group. Returns whether they all have their plans.
    fn add_run(
        &mut self,
        group: &mut PreparedGroup,
        run: &mut Run,
        tag: &str,
        on_miss: OnMiss,
    ) -> Result<bool> {
        let fused = match run.key.filter(|_| run.calls.len() > 1) {
            Some(key) => {
                let calls = (key, &run.fusible[..]);
                self.plans.fuse(&self.resources, calls, on_miss, &mut group.segments)?
            }
            None => Fused::Impossible,
        };
        match fused {
            Fused::NoPlanYet => return Ok(false),
            Fused::Launch(plan, mut work) => {
                work.timeout_ns = 0;
                for (call, buffers) in &run.calls {
                    let timeout = call.timeout().or(self.defaults.tuning.timeout);
                    work.timeout_ns = work.timeout_ns.max(self.resources.timeout_ns(timeout));
                    self.health.note_timeout(&self.resources, timeout);
                    group.add_buffers(&self.resources, *buffers);
                }
                let launch = CollectiveLaunch { work, ..CollectiveLaunch::default() };
                group.add_launch(self.labelled(&run.calls[0].0, tag), plan, launch);
            }
            Fused::Impossible => {
                for (call, buffers) in &run.calls {
                    let (none, mut launch) = (&Arguments::default(), CollectiveLaunch::default());
                    let Some(plan) =
                        self.try_prepare(call, *buffers, none, on_miss, &mut launch)?
                    else {
                        return Ok(false);
                    };
                    if self.plans[plan].loaded().program.collective.signature().is_some() {
                        let subject = call.subject;
                        return usage(format!(
                            "{subject} has a signature, and cannot be in a group"
                        ));
                    }
                    group.add_buffers(&self.resources, *buffers);
                    group.add_launch(self.labelled(call, tag), plan, launch);
                }
            }
        }
        run.calls.clear();
        run.fusible.clear();
        Ok(true)
    }

    /// Returns a call with its tag, or else that of its group or its communicator.
    fn labelled<'c, 'v>(&'c self, call: &'c Call<'v>, tag: &'c str) -> (&'c Call<'v>, &'c str) {
        (call, self.defaults.tag_or_default(if call.tag.is_empty() { tag } else { call.tag }))
    }

    /// # Safety
    /// This communicator prepared the group, and the group's plain buffers are alive.
    pub(super) unsafe fn start_group(&mut self, mut group: Box<PreparedGroup>) -> Result<()> {
        let launchers = Launchers {
            resources: &self.resources,
            plans: &self.plans,
            monitor: self.health.monitor(&self.resources, &self.plans),
            collectives: &mut self.launcher,
            transfers: &mut self.transfers,
        };
        // SAFETY: the caller's promise.
        let outcome = unsafe { group.start(launchers) };
        group.clear();
        self.spare_group = Some(group);
        outcome
    }
}
