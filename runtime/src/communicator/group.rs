//! A group of collectives, sends and receives that has been checked, and is ready to start.

use std::ops::Range;
use std::sync::Arc;

use hocket_plan::abi::{CollectiveLaunch, Segment, TypedWork, Work};
use hocket_plan::{Protocol, Registered};

use crate::calls::{Call, Label, View};
use crate::device::Owner;
use crate::error::Result;
use crate::health::Monitor;
use crate::launcher::{LaneTimer, LaneTimers, Launcher};
use crate::p2p::{TransferLauncher, Transfers};
use crate::plans::{PlanCache, PlanId};
use crate::resources::Resources;

/// The launch of one collective, or of several that are fused.
struct PreparedLaunch {
    plan: PlanId,
    work: Work,
    /// The position of a fused call's first segment among those of the group.
    first_segment: usize,
    /// The subject and the tag, if a log or a profiler will show them.
    label: Option<(String, String)>,
    typed: TypedWork,
}

/// What a profiler is told about the launch of some consecutive collectives of a group.
pub struct Planned {
    /// How many collectives share the launch.
    pub calls: usize,
    /// The name of their algorithm.
    pub algorithm: String,
    /// Their protocol.
    pub protocol: Protocol,
    /// The number of threads in a block.
    pub threads: u32,
    /// Whether peers address the calls' buffers.
    pub uses_windows: bool,
    /// Where the launch will write its times, if it does.
    pub timer: Option<LaneTimer>,
}

/// A group whose members have all been checked and have their plans.
#[derive(Default)]
pub struct PreparedGroup {
    launches: Vec<PreparedLaunch>,
    pub(super) segments: Vec<Segment>,
    /// The addresses of the input and of the output of each collective.
    buffers: Vec<[Option<Range<u64>>; 2]>,
    /// Room in which [`Self::share_memory`] sorts addresses.
    sorted: Vec<Access>,
    pub(super) transfers: Transfers,
    /// Keeps the windows of the calls mapped, even if the program drops one before the group
    /// starts.
    windows: Vec<Owner>,
}

/// The addresses that a call reads or writes.
struct Access {
    addresses: Range<u64>,
    writes: bool,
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
        self.launches.clear();
        self.segments.clear();
        self.buffers.clear();
        self.transfers.clear();
        self.windows.clear();
    }

    /// Describes the launches of the collectives, and has them timed by `timers`.
    pub(super) fn planned(
        &mut self,
        plans: &PlanCache,
        timers: Option<&Arc<LaneTimers>>,
    ) -> Vec<Planned> {
        let describe = |PreparedLaunch { plan, work, .. }: &mut PreparedLaunch| {
            let (plan, choice) = (&plans[*plan], plans[*plan].choice());
            Planned {
                calls: work.segments.max(1) as usize,
                algorithm: choice.recipe.algorithm.to_string(),
                protocol: choice.recipe.target.protocol,
                threads: choice.threads,
                uses_windows: choice.recipe.target.registered != Registered::NEITHER,
                timer: timers.and_then(|timers| timers.attach(plan, work)),
            }
        };
        self.launches.iter_mut().map(describe).collect()
    }

    pub(super) fn is_one_collective(&self) -> bool {
        self.buffers.len() == 1 && self.transfers.is_empty()
    }

    /// Notes the buffers of the group's next collective.
    pub(super) fn add_buffers(&mut self, resources: &Resources, buffers: [Option<View>; 2]) {
        let windows =
            buffers.iter().flatten().filter(|it| it.window_in(resources.team()).is_some());
        self.windows.extend(windows.map(|view| view.memory().owner.clone()));
        let [input, output] = &buffers;
        self.buffers
            .push([input.as_ref().map(View::addresses), output.as_ref().map(View::addresses)]);
    }

    /// Adds a launch, after the buffers and any segments of its calls have been added.
    pub(super) fn add_launch(
        &mut self,
        (call, tag): (&Call, &str),
        plan: PlanId,
        CollectiveLaunch { mut work, typed }: CollectiveLaunch,
    ) {
        let segments = work.segments as usize;
        work.is_ordered = self.share_memory(segments).into();
        self.launches.push(PreparedLaunch {
            plan,
            work,
            first_segment: self.segments.len() - segments,
            label: Label::is_shown().then(|| (call.subject.to_string(), tag.into())),
            typed,
        });
    }

    /// Whether any of the last `count` collectives writes what another of them reads or writes.
    fn share_memory(&mut self, count: usize) -> bool {
        self.sorted.clear();
        for [input, output] in self.buffers[self.buffers.len() - count..].iter().cloned() {
            match (input, output) {
                // In place, one of the buffers contains the other.
                (Some(input), Some(output))
                    if input.start < output.end && output.start < input.end =>
                {
                    let addresses = input.start.min(output.start)..input.end.max(output.end);
                    self.sorted.push(Access { addresses, writes: true });
                }
                (input, output) => {
                    self.sorted.extend(input.map(|addresses| Access { addresses, writes: false }));
                    self.sorted.extend(output.map(|addresses| Access { addresses, writes: true }));
                }
            }
        }
        self.sorted.sort_unstable_by_key(|access| access.addresses.start);
        let (mut any_end, mut written_end) = (0, 0);
        self.sorted.iter().filter(|it| !it.addresses.is_empty()).any(
            |Access { addresses, writes }| {
                let overlaps = addresses.start < if *writes { any_end } else { written_end };
                any_end = any_end.max(addresses.end);
                written_end = if *writes { written_end.max(addresses.end) } else { written_end };
                overlaps
            },
        )
    }

    /// Starts the collectives in order. The transfers run at the same time, unless they share
    /// memory with a collective or the GPU has no room for both.
    ///
    /// # Safety
    /// The launchers belong to the communicator that prepared the group, and the plain buffers of
    /// the group's members are alive.
    pub(super) unsafe fn start(&self, launchers: Launchers) -> Result<()> {
        let Launchers { resources, plans, monitor, collectives, transfers: launcher } = launchers;
        let Self { launches, segments, buffers, transfers, .. } = self;
        // Only ranks that share a GPU can lack the room.
        let has_room =
            |blocks: &u32| blocks + transfers.least_blocks() <= resources.device().most_blocks();
        let busy_blocks = match transfers.is_empty() {
            true => None,
            false if buffers.iter().any(|own| transfers.conflict_with(own)) => None,
            false => launches.iter().map(|launch| launch.work.blocks).max().filter(has_room),
        };
        let mut start_calls = || {
            launches.iter().try_for_each(
                |&PreparedLaunch { plan, work, first_segment, ref label, typed }| {
                    let _label = label
                        .as_ref()
                        .map(|(subject, tag)| Label::open(resources.rank(), subject, tag));
                    let (plan, own) =
                        (&plans[plan], &segments[first_segment..][..work.segments as usize]);
                    // SAFETY: the caller's promise.
                    unsafe {
                        match own {
                            [] => collectives.start(
                                resources,
                                monitor,
                                plan,
                                &mut CollectiveLaunch { work, typed },
                                &[],
                            ),
                            _ => collectives.start_fused(resources, monitor, plan, work, own),
                        }
                    }
                },
            )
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
