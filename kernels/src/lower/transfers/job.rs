//! Polls one job: finds its current message, works out its next step, and saves how far it has got.

use hocket_plan::abi::{ChannelLayout, JobState, LaneState, Message, Way};

use super::channel::LaneCounts;
use super::lane_end::{LaneEnd, Share, wait_report};
use super::messages::MessageList;
use super::steps::StepEntries;
use crate::ir::{Ir, Val, Var};
use crate::lower::block::ThreadBlock;
use crate::lower::parameters::launch;
use crate::lower::wait::Waiter;

/// How the jobs of a page are to be polled in this round.
#[derive(Clone, Copy)]
pub struct PollOptions<'a> {
    /// Whether the jobs are polled for the first time in this launch.
    pub is_first: Val<'a>,
    /// Whether a job may read its mailbox several times, because the block has no other job.
    pub may_spin: Val<'a>,
    /// Whether to ask the host if the job's peer has left.
    pub checks_peer: Val<'a>,
}

/// What a thread has learnt by polling its jobs.
pub struct PollResults<'k, 'a> {
    ir: &'k Ir<'a>,
    has_step: Var<'a>,
    has_packets: Var<'a>,
    /// The peer and the [`Way`] of an unfinished job, with the way in the low bits. It is zero if
    /// the thread has seen no unfinished job in this round.
    unfinished_channel: Var<'a>,
    /// The number of that job's current message in its lane.
    unfinished_message: Var<'a>,
}

impl<'k, 'a> PollResults<'k, 'a> {
    pub fn new(ir: &'k Ir<'a>) -> Self {
        Self {
            ir,
            has_step: ir.var(ir.bool(false)),
            has_packets: ir.var(ir.bool(false)),
            unfinished_channel: ir.var(ir.u32(0)),
            unfinished_message: ir.var(ir.u32(0)),
        }
    }

    pub fn begin_round(&self) {
        self.unfinished_channel.set(self.ir.u32(0));
    }

    pub fn begin_page(&self) {
        self.has_step.set(self.ir.bool(false));
        self.has_packets.set(self.ir.bool(false));
    }

    /// Whether one of the thread's jobs in the current page has a step to take or a grant to send.
    pub fn has_step(&self) -> Val<'a> {
        self.has_step.get()
    }

    /// Whether one of those steps uses packets.
    pub fn has_packets(&self) -> Val<'a> {
        self.has_packets.get()
    }

    pub fn has_unfinished_job(&self) -> Val<'a> {
        self.unfinished_channel.get().is_not(0)
    }

    /// Decides whether to give up waiting for the thread's unfinished job, if it has one.
    pub fn gives_up(&self, waiter: &Waiter<'_, 'a>, has_expired: Val<'a>) -> Val<'a> {
        let ir = self.ir;
        let (channel, message) = (self.unfinished_channel.get(), self.unfinished_message.get());
        let gives_up = ir.var(ir.bool(false));
        let (way, peer) = (channel & u64::from(Message::WAY), channel >> Message::WAY_BITS);
        ir.when(way.is_not(0), || {
            gives_up.set(waiter.gives_up(wait_report(ir, way, peer, message), has_expired));
        });
        gives_up.get()
    }
}

/// Polls jobs, and records what it finds in a [`PollResults`].
pub struct JobPoller<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    waiter: &'k Waiter<'k, 'a>,
    options: PollOptions<'a>,
    results: &'k PollResults<'k, 'a>,
}

impl<'k, 'a> JobPoller<'k, 'a> {
    pub fn new(
        block: ThreadBlock<'k, 'a>,
        waiter: &'k Waiter<'k, 'a>,
        options: PollOptions<'a>,
        results: &'k PollResults<'k, 'a>,
    ) -> Self {
        Self { block, waiter, options, results }
    }

    /// Describes the job's next step in the page, if the job can take one. `job` is the job's
    /// number in the launch, and `index` is its position in the page.
    pub fn poll(&self, job: Val<'a>, index: Val<'a>) {
        let Self { block, waiter, options, results } = *self;
        let (ir, backend, list) = (block.ir, block.backend, MessageList::new(block));
        let as_pair = |words: Val<'a>| words.reinterpret(ir.context.i64_type().vec_type(2));
        let entries = StepEntries::of_job(block, index);
        entries.clear();

        let (first, lane) = list.find_channel(job);
        let [peer, tag] = list.peer_and_tag(first);
        let way = tag & u64::from(Message::WAY);
        let receives = way.is(Way::Receive as u64);
        let in_lanes = (peer * 2 + receives.narrow()) * u64::from(ChannelLayout::MAX_LANES) + lane;
        let lane_state = launch!(block, lanes, 8) + in_lanes.wide() * size_of::<LaneState>() as u64;
        let [lane_low, lane_high] =
            [lane_state, lane_state + 16].map(|address| backend.load(address, 16, ir.bool(true)));
        // The job's state starts as zeros in each launch. The same thread always polls the job, so
        // reading and writing that state needs no barrier.
        let job_state = backend.load(self.state_address(job), 16, !options.is_first);
        backend.store(self.state_address(job), ir.words(4), 16, options.is_first);
        let (position, is_found) = list.find_message(job, lane, first + job_state.lane(0));

        ir.when(is_found, || {
            let (message, moved) = (list.get(position), as_pair(job_state).lane(1));
            let start = lane.wide() * message.share_bytes;
            let counts = LaneCounts {
                steps: as_pair(lane_low).lane(0),
                messages: as_pair(lane_low).lane(1),
                packets: as_pair(lane_high).lane(0),
            };
            let share = Share {
                address: message.address + start + moved,
                remaining: (message.bytes - start).min(message.share_bytes) - moved,
            };
            let end = LaneEnd::new(block, waiter, entries, message, lane, counts, share);
            let grants = receives & message.detail.is_not(0) & job_state.lane(1).is(0);
            ir.if_else(
                way.is(Way::Copy as u64),
                || end.copy(message.detail + start + moved),
                || end.exchange(receives, grants, options.checks_peer, options.may_spin),
            );

            let (length, is_ready) = (end.step_length(), end.has_step());
            let is_last = is_ready & length.is(share.remaining);
            let has_packets = is_ready & message.has_packets();
            ir.when(is_ready | grants, || {
                let finished = position - first + is_last.narrow();
                let has_granted = (!is_last).wide() << 32;
                block.store_pair(
                    self.state_address(job),
                    [finished.wide() | has_granted, (!is_last).select(moved + length, 0)],
                );
                let LaneCounts { steps, messages, packets } = counts;
                block.store_pair(lane_state, [steps + is_ready.wide(), messages + is_last.wide()]);
                block.store_pair(lane_state + 16, [packets + has_packets.wide(), ir.u64(0)]);
                results.has_step.set(ir.bool(true));
                results.has_packets.set(results.has_packets.get() | has_packets);
            });
            let has_more = ir.var(!is_last);
            ir.when(is_last, || _ = has_more.set(list.find_message(job, lane, position + 1).1));
            ir.when(has_more.get(), || {
                let (channel, number) =
                    (peer << Message::WAY_BITS | way, counts.messages.narrow() + 1);
                results.unfinished_channel.set(channel);
                results.unfinished_message.set(number);
            });
        });
    }

    fn state_address(&self, job: Val<'a>) -> Val<'a> {
        launch!(self.block, jobs, 8) + job.wide() * size_of::<JobState>() as u64
    }
}
