//! Decides whether a wait should give up, and reports the reason to the host and to the peers.
//!
//! This is the slow path of every wait. It is one subroutine that all waits call, which keeps the
//! kernels small.

use std::mem::offset_of;

use hocket_plan::abi::{Failure, Message, Status, Waits, Workspace, flags};

use super::block::ThreadBlock;
use super::network::Network;
use super::parameters::work;
use super::spill::Spillable;
use super::sync_words::{histories_differ, post, progress};
use super::table::{ENTRY_BYTES, EntryRange, Peer};
use crate::backend::{Atomics, Order};
use crate::ir::{Ir, Val};

/// The number of parameters of the subroutine.
const PARAMETERS: usize = 14;

/// What a wait reports about itself if it fails.
#[derive(Clone, Copy)]
pub struct WaitReport<'a> {
    /// The value for [`Status::entry`].
    pub entry: Val<'a>,
    /// The value for [`Status::call`]. `None` stands for the number of the current call.
    pub call: Option<Val<'a>>,
    /// A [`Failure`] that the wait has detected itself, or zero.
    pub failure: Val<'a>,
    /// The rank that caused `failure` or a timeout, if the table entry does not identify that rank.
    pub peer: Val<'a>,
}

impl<'a> WaitReport<'a> {
    /// The report of a wait that only names an entry.
    pub fn at_entry(ir: &Ir<'a>, entry: Val<'a>) -> Self {
        Self { entry, call: None, failure: ir.u32(0), peer: ir.u32(0) }
    }
}

/// Emits calls to the subroutine that looks for failures.
#[derive(Clone, Copy)]
pub struct FailureCheck<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    network: Network<'k, 'a>,
    /// The peers to inspect, and to notify of a failure.
    peers: EntryRange<'a>,
    call: Spillable<'a>,
    history: Spillable<'a>,
}

impl<'k, 'a> FailureCheck<'k, 'a> {
    pub fn new(
        block: ThreadBlock<'k, 'a>,
        network: Network<'k, 'a>,
        peers: EntryRange<'a>,
        call: Spillable<'a>,
        history: Spillable<'a>,
    ) -> Self {
        Self { block, network, peers, call, history }
    }

    /// Looks for a reason to give up, reports any that it finds, and returns whether there was one.
    /// `is_waiting` is false for a thread that only stays in a wait with the rest of its warp.
    pub fn gives_up(
        &self,
        report: WaitReport<'a>,
        is_waiting: Val<'a>,
        has_expired: Val<'a>,
    ) -> Val<'a> {
        let (block, ir) = (self.block, self.block.ir);
        let timeout = has_expired.select(ir.u32(Failure::TimedOut as u32), 0);
        let arguments: [Val; PARAMETERS] = [
            work!(block, status),
            work!(block, workspace),
            if self.network.is_supported() { work!(block, network) } else { ir.u64(0) },
            work!(block, workspace_stride),
            work!(block, table),
            self.peers.first,
            self.peers.count,
            work!(block, row_bytes),
            self.history.get(),
            report.call.unwrap_or_else(|| self.call.get()).wide(),
            report.entry,
            report.failure.is(0).select(timeout, report.failure),
            report.peer,
            is_waiting.select(ir.u32(1), 0),
        ];
        let body = |parameters: &[Val<'a>]| {
            give_up(ir, block.atomics(), std::array::from_fn(|index| parameters[index]))
        };
        ir.subroutine("give_up", &arguments, ir.u32(0).ty(), body).is_not(0)
    }
}

/// Makes this call fail if an earlier call on this rank has failed. The failed call did not save
/// its state, so this call would get the same number, and peers would mistake one for the other.
pub fn stop_if_earlier_call_failed(block: ThreadBlock) {
    let claim = work!(block, workspace) + Workspace::CLAIM;
    block.backend.fail_if(&|| block.atomics().load_word(claim, Order::Relaxed).is_not(0));
}

/// Whether the host says that `rank` has left the communicator. If so, everything that the rank
/// wrote is visible to the loads that follow.
pub fn has_left<'a>(atomics: &dyn Atomics<'a>, status: Val<'a>, rank: Val<'a>) -> Val<'a> {
    let word = status + size_of::<Status>() as u64 + rank.wide() * 8;
    atomics.load_word(word, Order::Acquire).is_not(0)
}

/// Emits the body of the subroutine, which returns 1 to give up and 0 to go on waiting.
fn give_up<'a>(
    ir: &Ir<'a>,
    atomics: &dyn Atomics<'a>,
    parameters: [Val<'a>; PARAMETERS],
) -> Val<'a> {
    let [
        status,
        workspace,
        network,
        stride,
        table,
        first_peer,
        peers,
        row_bytes,
        history,
        call,
        entry,
        wait_failure,
        wait_peer,
        is_waiting,
    ] = parameters;
    let load = |address| atomics.load_word(address, Order::Relaxed);
    let for_each_peer = |body: &dyn Fn(Peer<'a>)| {
        ir.for_each(peers, |index| {
            ir.keep_loop_rolled();
            body(Peer::new(atomics.load_entry(table + (first_peer + index).wide() * ENTRY_BYTES)))
        });
    };
    let word_from = |peer: Peer<'a>, row: Val<'a>| {
        let start = peer.tag().has(flags::REMOTE).select(network, workspace);
        load(start + row + peer.rank().wide() * 8)
    };
    let progress_of = |peer| word_from(peer, ir.u64(Workspace::PROGRESS));
    // The subroutine computes these values itself, so that they occupy no registers in the kernel.
    let (post, progress) = (post(call, history), progress(call, history));
    let posts = (((call.narrow() & 1) + 1) * row_bytes).wide() + Workspace::PROGRESS;

    // The causes are checked from the least informative to the most, and the last one found wins.
    let (failure, failed_peer) = (ir.var(wait_failure), ir.var(wait_peer));
    let record_if = |holds: Val<'a>, cause: Failure, peer: Val<'a>| {
        failure.set(holds.select(ir.u32(cause as u32), failure.get()));
        failed_peer.set(holds.select(peer, failed_peer.get()));
    };
    ir.when(load(status + offset_of!(Status, has_departures) as u64).is_not(0), || {
        for_each_peer(&|peer| {
            let is_gone = has_left(atomics, status, peer.rank());
            let is_behind = (progress_of(peer) >> Workspace::HISTORY_BITS).below(call);
            record_if(is_gone & is_behind, Failure::PeerLeft, peer.rank());
        });
    });
    let poison = load(workspace + Workspace::POISON).narrow();
    record_if(poison.is_not(0), Failure::PeerFailed, poison - 1);
    let is_aborted = load(status + offset_of!(Status, abort) as u64).is_not(0);
    record_if(is_aborted, Failure::Aborted, wait_peer);
    record_if(wait_failure.is(Failure::Mismatch as u64), Failure::Mismatch, wait_peer);
    for_each_peer(&|peer| {
        let differs = histories_differ(word_from(peer, posts), post, 32)
            | histories_differ(progress_of(peer), progress, Workspace::HISTORY_BITS);
        record_if(differs, Failure::Mismatch, peer.rank());
    });
    // Such a report has a wrong value in place of the call's number, so the checks above mean
    // nothing.
    let is_about_input = wait_failure.at_least(Failure::FIRST_ABOUT_INPUT as u64);
    failure.set(is_about_input.select(wait_failure, failure.get()));
    failed_peer.set(is_about_input.select(wait_peer, failed_peer.get()));
    ir.when(failure.get().is(0), || {
        let waits = status + offset_of!(Status, waits) as u64;
        ir.when(is_waiting.is_not(0), || {
            note_wait(ir, atomics, waits, [table, call, entry, wait_peer]);
        });
        ir.ret(Some(ir.u32(0)));
    });

    // Only the first of the rank's threads to fail writes the report.
    ir.when(atomics.swap_word(workspace + Workspace::CLAIM, ir.u64(1)).is(0), || {
        let report = |offset: usize, value: Val<'a>| {
            atomics.store_word(status + offset as u64, value.wide())
        };
        report(offset_of!(Status, peer), failed_peer.get());
        report(offset_of!(Status, table), table);
        report(offset_of!(Status, entry), entry);
        report(offset_of!(Status, call), call);
        atomics.fence();
        report(offset_of!(Status, failure), failure.get());
        // The abort flag ends this rank's other waits. The poison word lets the peers in this
        // domain fail without waiting for their timeouts. The host notifies all other ranks.
        report(offset_of!(Status, abort), ir.u64(1));
        for_each_peer(&|peer| {
            let poison = workspace + peer.distance().signed_wide() * stride + Workspace::POISON;
            ir.when(!peer.tag().has(flags::REMOTE), || {
                atomics.store_word(poison, peer.own_rank().wide() + 1)
            });
        });
    });
    ir.u32(1)
}

/// Writes to the [`Waits`] at the address `waits`.
fn note_wait<'a>(
    ir: &Ir<'a>,
    atomics: &dyn Atomics<'a>,
    waits: Val<'a>,
    [table, call, entry, peer]: [Val<'a>; 4],
) {
    let note = |words: usize, index: Val<'a>, high: Val<'a>, low: Val<'a>| {
        let word = waits + words as u64 + (index & (Waits::WORDS as u64 - 1)).wide() * 8;
        atomics.store_word(word, high.wide() << 32 | low.wide());
    };
    ir.if_else(
        table.is(0),
        || note(offset_of!(Waits, in_transfers), peer, call, peer << Message::WAY_BITS | entry),
        || {
            atomics.store_word(waits + offset_of!(Waits, table) as u64, table);
            note(offset_of!(Waits, in_table), entry, call, entry);
        },
    );
}
