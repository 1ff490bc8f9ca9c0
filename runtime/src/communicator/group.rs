//! A group of collectives, sends and receives that has been checked, and is ready to start.

use std::ops::Range;

use hocket_plan::abi::CollectiveLaunch;

use crate::calls::{Call, Label, View};
use crate::device::Owner;
use crate::error::Result;
use crate::health::Monitor;
use crate::launcher::Launcher;
use crate::p2p::{TransferLauncher, Transfers};
use crate::plans::{PlanCache, PlanId};
use crate::resources::Resources;

struct PreparedCall {
    plan: PlanId,
    work: CollectiveLaunch,
    /// The addresses of the input and of the output.
    buffers: [Option<Range<u64>>; 2],
    /// The subject and the tag, if a log or a profiler will show them.
    label: Option<(String, String)>,
}

/// A group whose members have all been checked and have their plans.
#[derive(Default)]
pub struct PreparedGroup {
    calls: Vec<PreparedCall>,
    pub(super) transfers: Transfers,
    /// Keeps the windows of the calls mapped, even if the program drops one before the group
    /// starts.
    windows: Vec<Owner>,
}

/// The parts of a communicator that start a group.
pub struct Launchers<'a> {
    pub resources: &'a Resources,
    pub plans: &'a PlanCache,
    pub monitor: Monitor<'a>,
    pub collectives: &'a mut Launcher,
    pub transfers: &'a mut TransferLauncher,
}

impl PreparedGroup {
    /// Empties the group but keeps its vectors, so that the next group allocates nothing.
    pub(super) fn clear(&mut self) {
        self.calls.clear();
        self.transfers.clear();
        self.windows.clear();
    }

    pub(super) fn is_one_collective(&self) -> bool {
        self.calls.len() == 1 && self.transfers.is_empty()
    }

    pub(super) fn add_call(
        &mut self,
        resources: &Resources,
        (call, tag): (&Call, &str),
        buffers: [Option<View>; 2],
        (plan, work): (PlanId, CollectiveLaunch),
    ) {
        let windows =
            buffers.iter().flatten().filter(|it| it.window_in(resources.team()).is_some());
        self.windows.extend(windows.map(|view| view.memory().owner.clone()));
        self.calls.push(PreparedCall {
            plan,
            work,
            buffers: buffers.map(|view| view.as_ref().map(View::addresses)),
            label: Label::is_shown().then(|| (call.subject.to_string(), tag.into())),
        });
    }

    /// Starts the collectives in order. The transfers run at the same time, unless they share
    /// memory with a collective or the GPU has no room for both.
    ///
    /// # Safety
    /// The launchers belong to the communicator that prepared the group, and the plain buffers of
    /// the group's members are alive.
    pub(super) unsafe fn start(&mut self, launchers: Launchers) -> Result<()> {
        let Launchers { resources, plans, monitor, collectives, transfers: launcher } = launchers;
        let (calls, transfers) = (&mut self.calls, &self.transfers);
        // Only ranks that share a GPU can lack the room.
        let has_room =
            |blocks: &u32| blocks + transfers.least_blocks() <= resources.device().most_blocks();
        let busy_blocks = match transfers.is_empty() {
            true => None,
            false if calls.iter().any(|call| transfers.conflict_with(&call.buffers)) => None,
            false => calls.iter().map(|call| call.work.work.blocks).max().filter(has_room),
        };
        let mut start_calls = || {
            calls.iter_mut().try_for_each(|PreparedCall { plan, work, label, .. }| {
                let _label = label
                    .as_ref()
                    .map(|(subject, tag)| Label::open(resources.rank(), subject, tag));
                // SAFETY: the caller's promise.
                unsafe { collectives.start(resources, monitor, &plans[*plan], work, &[]) }
            })
        };
        if transfers.is_empty() {
            return start_calls();
        }
        launcher.configure(resources, transfers, busy_blocks)?;
        // SAFETY: the caller's promise.
        let mut start_transfers = || unsafe { launcher.launch(resources, transfers) };
        match busy_blocks {
            Some(_) => resources.device().side_by_side(&mut start_transfers, &mut start_calls),
            None => start_calls().and_then(|()| start_transfers()),
        }?;
        monitor.check_calls()
    }
}
