//! Emits the probe, which tries the paths from a rank to each rank of its domain.
//!
//! Eight threads take each peer. They read the peer's memory once, and then pass a line back and
//! forth with the peer, which tries writes and shows whether a line ever arrives in pieces. The
//! kernel judges nothing. The host compares the slots with what they should hold.

use std::mem::offset_of;

use hocket_plan::abi::{ProbeLaunch, ProbeSlot};
use hocket_plan::{DataType, Operator};

use super::block::ThreadBlock;
use super::parameters::{field, work, work_element};
use crate::backend::{Multimem, Wait};
use crate::ir::Val;

const THREADS_IN_LINE: u64 = 8;
const SLOT_BYTES: u64 = size_of::<ProbeSlot>() as u64;

macro_rules! at {
    ($slot:expr, $field:ident) => {
        $slot + offset_of!(ProbeSlot, $field) as u64
    };
}

pub fn emit(block: ThreadBlock) {
    let (ir, backend) = (block.ir, block.backend);
    backend.await_stream(ir.bool(false));
    let me = field(block, offset_of!(ProbeLaunch, local_rank), 8);
    let first_peer = block.index() * u64::from(ProbeLaunch::PEERS_IN_BLOCK);
    let peer = first_peer + backend.thread() / THREADS_IN_LINE;
    let (exists, position) =
        (peer.below(work!(block, ranks)), backend.thread() & (THREADS_IN_LINE - 1));
    let (peer, slots) = (peer.wide(), work!(block, workspace));
    let here = slots + peer * SLOT_BYTES;
    let there = slots + (peer - me) * work!(block, workspace_stride) + me * SLOT_BYTES;

    let is_first = exists & position.is(0);
    backend.store(at!(here, read), backend.load(at!(there, offered), 16, is_first), 16, is_first);
    if let Some(multimem) = backend.multimem() {
        let group = work_element!(block, multicast[0]);
        ir.when(group.is_not(0) & is_first & peer.is(me), || {
            try_switch(block, multimem, here, group + me * SLOT_BYTES)
        });
    }
    let [incoming, outgoing] = [here, there].map(|slot| at!(slot, line) + position.wide() * 16);
    let is_split = exchange_lines(block, incoming, outgoing, exists);
    ir.when(is_split, || {
        block.atomics().store_word(at!(here, splits) + position.wide() * 8, ir.u64(1));
    });
}

/// `own` is this rank's slot for itself, and `group` is the multicast address of that slot.
fn try_switch<'a>(
    block: ThreadBlock<'_, 'a>,
    multimem: &dyn Multimem<'a>,
    own: Val<'a>,
    group: Val<'a>,
) {
    let (backend, always) = (block.backend, block.ir.bool(true));
    multimem.store_to_all(
        at!(group, multicast),
        backend.load(at!(own, offered), 16, always),
        always,
    );
    let sum = multimem.load_reduced(at!(group, offered), (DataType::U32, Operator::Sum), always);
    backend.store(at!(own, sum), sum, 16, always);
}

/// Answers each line with one of the next round, until the last round or the deadline. Returns
/// whether this thread has ever read another round than the first thread of its line.
fn exchange_lines<'a>(
    block: ThreadBlock<'_, 'a>,
    incoming: Val<'a>,
    outgoing: Val<'a>,
    exists: Val<'a>,
) -> Val<'a> {
    let (ir, backend) = (block.ir, block.backend);
    let (sent, is_split) = (ir.var(ir.u32(0)), ir.var(ir.bool(false)));
    let first_of_line = block.warp_lane() & !(THREADS_IN_LINE - 1);
    let mut attempt = || {
        backend.sync_warp();
        let words = backend.load_flagged(incoming, exists);
        let round = backend.shuffle(first_of_line, words.lane(0));
        is_split.set(is_split.get() | words.lane(0).is_not(round) | words.lane(2).is_not(round));
        let (next, zero) = (round + 1, ir.u32(0));
        let is_new = exists & sent.get().is_not(next);
        backend.store_flagged(outgoing, Val::join(&[next, zero, next, zero]), is_new);
        sent.set(next);
        !exists | round.at_least(ProbeLaunch::ROUNDS)
    };
    backend.wait(Wait {
        leaves_at_once: false,
        attempt: &mut attempt,
        give_up: &|has_expired| has_expired,
        timeout_ns: work!(block, timeout_ns),
        timeout_pauses: &|| ir.u32(0),
        as_warp: true,
    });
    is_split.get()
}
