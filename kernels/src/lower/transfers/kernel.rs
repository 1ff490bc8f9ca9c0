//! The main loop of the transfer kernel.

use hocket_plan::abi::{Ring, TransferLaunch};

use super::job::{JobPoller, PollOptions, PollResults};
use super::messages::MessageList;
use super::notify::{DESCRIPTORS_PER_JOB, notify_peers};
use super::steps::{PAGE_JOBS, Row, batch};
use crate::ir::{Val, Var};
use crate::lower::block::ThreadBlock;
use crate::lower::failure;
use crate::lower::moves::Mover;
use crate::lower::network::Network;
use crate::lower::parameters::{launch, work};
use crate::lower::ring::RequestRing;
use crate::lower::variant::Variant;
use crate::lower::wait::{Scope, Waiter};

/// Asking the host whether peers have left is slow, so a GPU does it only once in this many rounds.
const ROUNDS_BETWEEN_CHECKS: u64 = 256;

pub fn emit(block: ThreadBlock, variant: Variant) {
    let backend = block.backend;
    let [posted, flushed] = [3, 4].map(|index| backend.persistent_counter(index));
    backend.await_stream(work!(block, yields_early).is_not(0));
    failure::stop_if_earlier_call_failed(block);
    let (all_jobs, blocks) = (launch!(block, job_count, 4), work!(block, blocks));
    let jobs = (all_jobs + blocks - 1 - block.index()) / blocks;
    let [active_rounds, started_jobs] = [0, 1].map(|index| backend.persistent_counter(index));

    backend.checkpoint();
    block.ir.when(all_jobs.is(0), || MessageList::new(block).store_for_next_launch());
    let network = Network::new(block, variant);
    let waiter = &Waiter::without_table(block, network);
    let kernel = TransferKernel {
        block,
        network,
        waiter,
        ring: RequestRing::new(block, variant, posted),
        mover: Mover::for_transfers(block, variant, waiter),
        jobs,
        active_rounds,
        started_jobs,
        flushed,
    };
    kernel.run();
}

/// Emits the loop over rounds.
struct TransferKernel<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    network: Network<'k, 'a>,
    waiter: &'k Waiter<'k, 'a>,
    ring: RequestRing<'k, 'a>,
    mover: Mover<'k, 'a>,
    /// The number of jobs that belong to this block.
    jobs: Val<'a>,
    /// A count that grows whenever a job takes a step. The runtime reads it from the frame of a
    /// kernel on the host, to see that the kernel is making progress.
    active_rounds: Var<'a>,
    /// How many of the block's jobs have been polled at least once in this launch.
    started_jobs: Var<'a>,
    /// The ring's count of posted requests at the time when the ring was last empty.
    flushed: Var<'a>,
}

impl<'a> TransferKernel<'_, 'a> {
    fn run(&self) {
        self.network.when_present(|| self.ring.open());
        self.flushed.set(self.ring.posted());
        self.block.ir.repeat(|| {
            self.block.backend.checkpoint();
            self.await_progress()
        });
        self.block.backend.checkpoint();
        self.network.when_present(|| self.ring.flush(self.waiter));
    }

    /// Repeats rounds until a job takes a step, and returns whether any job is still unfinished.
    /// This is one wait, so the timeout limits the time between steps.
    fn await_progress(&self) -> Val<'a> {
        let (ir, backend) = (self.block.ir, self.block.backend);
        let results = PollResults::new(ir);
        let (is_unfinished, rounds) = (ir.var(ir.bool(false)), ir.var(ir.u32(0)));
        let attempt = &mut || {
            rounds.set(rounds.get() + 1);
            let is_due = (rounds.get() & (ROUNDS_BETWEEN_CHECKS - 1)).is(0);
            let has_moved = self.round(is_due | ir.bool(backend.is_resumable()), &results);
            is_unfinished.set(backend.barrier_any(results.has_unfinished_job()));
            has_moved | !is_unfinished.get()
        };
        let give_up = &|has_expired| results.gives_up(self.waiter, has_expired);
        self.waiter.wait_or_give_up(Scope::Thread, attempt, give_up);
        is_unfinished.get()
    }

    /// Polls each of the block's jobs once, and returns whether any of them took a step.
    fn round(&self, checks_peer: Val<'a>, results: &PollResults<'_, 'a>) -> Val<'a> {
        let (block, ir, backend) = (self.block, self.block.ir, self.block.backend);
        let (has_moved, page_jobs) = (ir.var(ir.bool(false)), ir.u32(PAGE_JOBS));
        results.begin_round();
        ir.count(ir.var(ir.u32(0)), self.jobs, page_jobs, |first| {
            let count = (self.jobs - first).min(page_jobs);
            self.network.when_present(|| self.make_room_in_ring());
            results.begin_page();
            let is_first = first.at_least(self.started_jobs.get());
            let may_spin = self.jobs.is(1) & ir.bool(!backend.is_resumable());
            let options = PollOptions { is_first, may_spin, checks_peer };
            block.distribute(count, |index| {
                let job = (first + index) * work!(block, blocks) + block.index();
                JobPoller::new(block, self.waiter, options, results).poll(job, index);
            });
            self.started_jobs.set(is_first.select(first + count, self.started_jobs.get()));
            backend.barrier();
            ir.when(backend.barrier_any(results.has_step()), || {
                self.move_steps(count, backend.barrier_any(results.has_packets()));
                backend.barrier();
                notify_peers(block, self.network, (&self.ring, self.waiter), count);
                self.active_rounds.set(self.active_rounds.get() + 1);
                has_moved.set(ir.bool(true));
            });
        });
        has_moved.get()
    }

    /// Flushes the ring if it might not have room for the descriptors of one more page of jobs.
    fn make_room_in_ring(&self) {
        let most = u64::from(Ring::BURST) - DESCRIPTORS_PER_JOB * u64::from(PAGE_JOBS);
        self.block.ir.when((self.ring.posted() - self.flushed.get()).at_least(most), || {
            self.ring.flush(self.waiter);
            self.block.backend.barrier();
            self.flushed.set(self.ring.posted());
        });
    }

    fn move_steps(&self, jobs: Val<'a>, has_packets: Val<'a>) {
        let (ir, [bare, to_packets, from_packets]) = (self.block.ir, TransferLaunch::shapes());
        ir.when(has_packets, || {
            self.mover.run(to_packets, batch(ir, Row::ToPackets, jobs));
            self.mover.run(from_packets, batch(ir, Row::FromPackets, jobs));
        });
        self.mover.run(bare, batch(ir, Row::Bare, jobs));
    }
}
