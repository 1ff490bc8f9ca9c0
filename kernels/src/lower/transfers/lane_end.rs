//! The protocol between the two ends of a lane. It decides from this end's mailbox whether a step
//! is possible, and describes that step in the page.
//!
//! Three kinds of word are written to mailboxes. A sender writes a *header* when it has filled a
//! slot. A receiver writes a *credit* when it has emptied a slot, and a *grant* to offer a lease.

use std::mem::offset_of;

use hocket_plan::abi::{Failure, LaneState, Mailbox, Message, Workspace, grant, header};

use super::channel::{ChannelMemory, LaneCounts};
use super::messages::MessageFields;
use super::steps::{Row, StepEntries, notify_flags};
use crate::backend::Order;
use crate::ir::{Ir, Val, Var};
use crate::lower::block::ThreadBlock;
use crate::lower::failure::{WaitReport, has_left};
use crate::lower::parameters::work;
use crate::lower::sync_words::FLAG_BIT;
use crate::lower::wait::{Scope, Waiter};
use crate::lower::workspace;

/// How many times a block's only job reads its mailbox in one round. Finding a job's next step
/// takes much longer than reading the mailbox again.
const MAILBOX_READS: u64 = 16;

/// The report for a job that is waiting for `peer`, at the message with the given number.
pub fn wait_report<'a>(
    ir: &Ir<'a>,
    way: Val<'a>,
    peer: Val<'a>,
    number: Val<'a>,
) -> WaitReport<'a> {
    WaitReport { call: Some(number), peer, ..WaitReport::at_entry(ir, way) }
}

/// The part of a lane's share of a message that has yet to be moved.
#[derive(Clone, Copy)]
pub struct Share<'a> {
    /// Its address in the caller's buffer.
    pub address: Val<'a>,
    pub remaining: Val<'a>,
}

/// This rank's end of a lane, at its next step.
pub struct LaneEnd<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    waiter: &'k Waiter<'k, 'a>,
    entries: StepEntries<'k, 'a>,
    memory: ChannelMemory<'k, 'a>,
    message: MessageFields<'a>,
    counts: LaneCounts<'a>,
    share: Share<'a>,
    step_length: Var<'a>,
    has_step: Var<'a>,
}

impl<'k, 'a> LaneEnd<'k, 'a> {
    pub fn new(
        block: ThreadBlock<'k, 'a>,
        waiter: &'k Waiter<'k, 'a>,
        entries: StepEntries<'k, 'a>,
        message: MessageFields<'a>,
        lane: Val<'a>,
        counts: LaneCounts<'a>,
        share: Share<'a>,
    ) -> Self {
        let (ir, memory) = (block.ir, ChannelMemory::new(block, message, lane, counts));
        let (step_length, has_step) = (ir.var(ir.u64(0)), ir.var(ir.bool(false)));
        Self { block, waiter, entries, memory, message, counts, share, step_length, has_step }
    }

    /// Whether [`copy`](Self::copy) or [`exchange`](Self::exchange) has described a step.
    pub fn has_step(&self) -> Val<'a> {
        self.has_step.get()
    }

    /// The number of bytes that the step moves, or zero if there is no step.
    pub fn step_length(&self) -> Val<'a> {
        self.step_length.get()
    }

    /// Describes a step of a message that this rank sends to itself, which is always possible.
    pub fn copy(&self, to: Val<'a>) {
        self.set_move(Row::Bare, self.share.address, to, self.longest_step());
        self.step_length.set(self.longest_step());
        self.has_step.set(self.block.ir.bool(true));
    }

    /// Describes a step that sends or receives, if the mailbox allows one. If `grants` holds, this
    /// also describes a grant. The last two arguments are explained in `PollOptions`.
    pub fn exchange(
        &self,
        receives: Val<'a>,
        grants: Val<'a>,
        checks_peer: Val<'a>,
        may_spin: Val<'a>,
    ) {
        let (block, ir, atomics) = (self.block, self.block.ir, self.block.atomics());
        let (memory, message) = (&self.memory, &self.message);
        // This check comes before the mailbox is read. In the other order, the peer could write the
        // awaited word and leave between the two reads, and the job would fail needlessly.
        let is_gone = ir.var(ir.bool(false));
        ir.when(checks_peer, || {
            is_gone.set(has_left(atomics, work!(block, status), message.peer));
        });

        let ours = memory.own_address(memory.mailbox(memory.peer_local_rank(), receives));
        let theirs = memory.mailbox(memory.own_local_rank(), !receives);
        // The steps alternate between two slots. `lap` is how often this slot has been used before.
        let (slot, lap) = ((self.counts.steps & 1) * 8, self.counts.steps >> 1);
        let (granted, word, reads) = (ir.var(ir.u64(0)), ir.var(ir.u64(0)), ir.var(ir.u32(0)));
        let is_full = |word: Val<'a>| (word & header::LAP).is((lap + 1) & header::LAP);
        let can_step = |word| receives.select(is_full(word), word.is(lap));
        ir.repeat(|| {
            granted
                .set(atomics.load_word(ours + offset_of!(Mailbox, grant) as u64, Order::Relaxed));
            word.set(atomics.load_word(ours + slot, Order::Acquire));
            reads.set(reads.get() + 1);
            may_spin & !grants & !can_step(word.get()) & reads.get().below(MAILBOX_READS)
        });
        let (granted, word) = (granted.get(), word.get());
        let (is_full, can_step) = (is_full(word), can_step(word));

        let offered = word.narrow().wide() >> header::LENGTH_SHIFT;
        let differs = (word >> header::FINGERPRINT_SHIFT).narrow().is_not(message.fingerprint)
            | self.share.remaining.below(offered);
        let is_mismatch = receives & is_full & differs;
        ir.when(is_mismatch | is_gone.get() & !can_step, || {
            self.fail(
                is_mismatch.select(ir.u32(Failure::Mismatch as u32), Failure::PeerLeft as u64),
            )
        });

        self.has_step.set(can_step & !is_mismatch);
        ir.when(self.has_step.get(), || {
            let receive = || {
                self.receive(offered, word.has(header::IS_LEASED as u32));
                self.entries.set(Row::Words, 0, memory.peer_address(theirs + slot), lap + 1);
                self.step_length.set(offered);
            };
            ir.if_else(receives, receive, || {
                let (length, is_leased) = self.send(granted);
                let header = message.fingerprint.wide() << header::FINGERPRINT_SHIFT
                    | length << header::LENGTH_SHIFT
                    | is_leased.select(ir.u64(header::IS_LEASED), 0)
                    | (lap + 1) & header::LAP;
                self.send_header(memory.peer_address(theirs + slot), header);
                self.step_length.set(length);
            });
        });
        ir.when(grants, || {
            let grant = (self.counts.messages + 1) << grant::MESSAGE_SHIFT | memory.own_lease();
            let address = memory.peer_address(theirs + offset_of!(Mailbox, grant) as u64);
            self.entries.set(Row::Words, 1, address, grant);
        });
        ir.when(receives & message.is_remote() & (self.has_step.get() | grants), || {
            self.entries.set(Row::Put, 1, ir.u64(0), ir.u64(notify_flags::POSTS.into()))
        });
    }

    fn longest_step(&self) -> Val<'a> {
        self.share.remaining.min(work!(self.block, slice_bytes).wide())
    }

    /// Describes a copy. The destination's entry holds the flag for packets instead of a length.
    fn set_move(&self, row: Row, from: Val<'a>, to: Val<'a>, length: Val<'a>) {
        self.entries.set(row, 0, from, length);
        self.entries.set(row, 1, to, (self.counts.packets | FLAG_BIT).narrow().wide());
    }

    fn receive(&self, length: Val<'a>, is_leased: Val<'a>) {
        let (memory, to) = (&self.memory, self.share.address);
        let from_packets = || {
            let slot = memory.own_address(memory.packet_slot(memory.peer_local_rank()));
            self.set_move(Row::FromPackets, slot, to, length);
        };
        self.block.ir.if_else(self.message.has_packets(), from_packets, || {
            let resident = memory.resident_slot(memory.resident_area(), memory.peer_local_rank());
            let slot = is_leased.select(memory.leased_slot(memory.own_lease()).0, resident);
            self.set_move(Row::Bare, memory.own_address(slot), to, length);
        });
    }

    /// Describes a step that sends, given the latest grant in the mailbox. Returns the step's
    /// length, and whether the step goes to the receiver's lease.
    fn send(&self, granted: Val<'a>) -> (Val<'a>, Val<'a>) {
        let (ir, memory, message) = (self.block.ir, &self.memory, &self.message);
        let (theirs, their_bytes) = memory.leased_slot(granted);
        let (ours, our_bytes) = memory.leased_slot(memory.own_lease());
        // The network reads the data from a slot on this rank, so the step must fit both slots.
        let leased_bytes = message.is_remote().select(their_bytes.min(our_bytes), their_bytes);
        let is_leased =
            (granted >> grant::MESSAGE_SHIFT).is(self.counts.messages + 1) & leased_bytes.is_not(0);
        let room = is_leased.select(leased_bytes, memory.resident_slot_bytes());
        let length =
            self.longest_step().min(message.has_packets().select(memory.packet_data_bytes(), room));

        let send_bare = || {
            let resident = memory.resident_slot(memory.resident_area(), memory.own_local_rank());
            let to = memory.peer_address(is_leased.select(theirs, resident));
            let outgoing = memory.resident_slot(memory.outgoing_area(), memory.peer_local_rank());
            let staged = memory.own_address(is_leased.select(ours, outgoing));
            let copied_to = message.is_remote().select(staged, to);
            let (from, is_direct) = (self.share.address, message.tag.has(Message::IS_DIRECT));
            self.set_move(Row::Bare, from, copied_to, (!is_direct).select(length, 0));
            self.entries.set(Row::Put, 0, is_direct.select(from, staged), length);
            let [posts, fences] = [notify_flags::POSTS, notify_flags::FENCES].map(u64::from);
            self.entries.set(Row::Put, 1, to, message.is_remote().select(ir.u64(posts), fences));
        };
        ir.if_else(message.has_packets(), || self.send_packets(length), send_bare);
        (length, is_leased)
    }

    /// Whether a header of packets is written before its step's data. Packets have flags of their
    /// own, so the receiver can then prepare its step while the data is being sent. A kernel that
    /// returns from its waits must not do this: it would resume after the step had been counted.
    fn has_early_headers(&self) -> bool {
        !self.block.backend.is_resumable()
    }

    fn send_header(&self, address: Val<'a>, header: Val<'a>) {
        let block = self.block;
        let is_early = self.message.has_packets() & block.ir.bool(self.has_early_headers());
        block.ir.when(is_early & !block.backend.has_failed(), || {
            block.atomics().store_word(address, header)
        });
        self.entries.set(Row::Words, 0, address, (!is_early).select(header, 0));
    }

    fn send_packets(&self, length: Val<'a>) {
        let memory = &self.memory;
        let slot = memory.peer_address(memory.packet_slot(memory.own_local_rank()));
        self.set_move(Row::ToPackets, self.share.address, slot, length);
        if !self.has_early_headers() {
            let ir = self.block.ir;
            self.entries.set(Row::Put, 1, ir.u64(0), ir.u64(notify_flags::FENCES.into()));
        }
        // Once in each period, the rest of both slots is zeroed, so that no flag survives until its
        // value comes round again.
        let in_period = self.counts.packets & (LaneState::REFRESH_PERIOD - 2);
        self.block.ir.when(in_period.is(LaneState::FIRST_REFRESH), || {
            // A rank never sends packets to itself, so its slot for them is a source of zeros.
            let zeros = memory.own_address(memory.packet_slot(memory.own_local_rank()));
            let written = ((length + 7) & !7) * 2;
            let rest = memory.packet_data_bytes() * 2 - written;
            self.set_move(Row::Bare, zeros, slot + written, rest);
        });
    }

    /// Gives up with the given [`Failure`]. A peer in this domain is told through its poison word,
    /// so that it need not wait for its timeout.
    fn fail(&self, failure: Val<'a>) {
        let (block, ir, memory) = (self.block, self.block.ir, &self.memory);
        let way = self.message.tag & u64::from(Message::WAY);
        let report = wait_report(ir, way, self.message.peer, self.counts.messages + 1);
        ir.when(!self.message.is_remote(), || {
            let distance = (memory.peer_local_rank() - memory.own_local_rank()).narrow();
            let (workspace, rank) = (workspace::of_peer(block, distance), memory.own_rank());
            block.atomics().store_word(workspace + Workspace::POISON, rank + 1);
        });
        // A wait that can never succeed ends by reporting the failure.
        let attempt = || (ir.bool(false), WaitReport { failure, ..report });
        self.waiter.wait_with_report(Scope::Thread, attempt);
    }
}
