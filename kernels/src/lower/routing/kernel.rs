//! Emits the routing kernel. It never waits for a peer: an allgather between two of its launches
//! exchanges the ranks' choices.
//!
//! Rows are numbered by counting tokens in order, with no atomic operation, so they are the same in
//! every run.

use std::mem::offset_of;

use hocket_plan::abi::{
    BAD_CHOICE, CHOICE_GROUP, Failure, RoutingLaunch, RoutingPhase, TOKENS_IN_WORD,
};

use super::tables::{Choices, GROUP_BYTES, peer_word};
use crate::ir::{Val, Var};
use crate::lower::block::ThreadBlock;
use crate::lower::failure::WaitReport;
use crate::lower::network::Network;
use crate::lower::parameters::{field, routing, work};
use crate::lower::scan::scan;
use crate::lower::variant::Variant;
use crate::lower::wait::Waiter;

/// The number of consecutive tokens that a thread numbers at once.
const TOKENS_AT_ONCE: u64 = TOKENS_IN_WORD as u64;

struct Kernel<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    waiter: Waiter<'k, 'a>,
    rank: Val<'a>,
    /// The address of the caller's choices or weights.
    given: Val<'a>,
}

/// The experts whose tokens share a bin.
#[derive(Clone, Copy)]
struct Bin<'a> {
    number: Val<'a>,
    first_expert: Val<'a>,
    experts: Val<'a>,
}

pub fn emit(block: ThreadBlock, variant: Variant) {
    let (ir, backend) = (block.ir, block.backend);
    backend.await_stream(work!(block, yields_early).is_not(0));
    backend.checkpoint();
    let kernel = Kernel {
        block,
        waiter: Waiter::without_table(block, Network::new(block, variant)),
        rank: field(block, offset_of!(RoutingLaunch, rank), 4),
        given: field(block, offset_of!(RoutingLaunch, given), 8),
    };
    let phase = field(block, offset_of!(RoutingLaunch, phase), 4);
    ir.when(phase.is(RoutingPhase::Choices as u64), || kernel.write_choices());
    ir.when(phase.is(RoutingPhase::Weights as u64), || kernel.write_weights());
    ir.when(phase.is(RoutingPhase::Rows as u64), || {
        let (bins, blocks) = (routing!(block, bins) + routing!(block, peers), work!(block, blocks));
        ir.count(ir.var(block.index()), bins, blocks, |bin| kernel.number_rows(bin));
    });
}

impl<'a> Kernel<'_, 'a> {
    /// Runs `body` once for each number below `count`, dividing the numbers among all blocks.
    fn distribute(&self, count: Val<'a>, body: impl FnOnce(Val<'a>)) {
        let (block, threads) = (self.block, self.block.backend.threads());
        let first = block.ir.var(block.index() * threads + block.backend.thread());
        block.ir.count(first, count, work!(block, blocks) * threads, body);
    }

    fn all_experts(&self) -> Val<'a> {
        routing!(self.block, own_experts) * work!(self.block, ranks)
    }

    fn has_row_for_rank(&self) -> Val<'a> {
        routing!(self.block, row_width).is(1)
    }

    fn store_word(&self, table: Val<'a>, index: Val<'a>, word: Val<'a>, exists: Val<'a>) {
        self.block.backend.store(table + index.wide() * 4, Val::join(&[word]), 4, exists);
    }

    fn write_choices(&self) {
        let (block, ir) = (self.block, self.block.ir);
        let (groups, choices) = (routing!(block, groups), routing!(block, choice_count));
        let own = routing!(block, capacity) * groups;
        self.distribute(own, |index| {
            let token = index / groups;
            let first = (index - token * groups) * u64::from(CHOICE_GROUP);
            let load = |at: u32| {
                let position = first + u64::from(at);
                let exists = token.below(routing!(block, tokens)) & position.below(choices);
                let address = self.given + (token * choices + position).wide() * 8;
                let choice = block.backend.load(address, 8, exists);
                exists.select(choice.lane(1).wide() << 32 | choice.lane(0).wide(), u64::MAX)
            };
            let given: Vec<_> = (0..CHOICE_GROUP).map(load).collect();
            let is_known = |choice: Val<'a>| self.all_experts().wide().at_least(choice + 1);
            let worst = given.iter().copied().reduce(|a, b| is_known(a).select(b, a));
            let worst = worst.expect("a group has choices");
            let pair = |it: &[Val<'a>]| (it[0] + 1).narrow() | (it[1] + 1).narrow() << 16;
            let packed = Val::join(&given.chunks(2).map(pair).collect::<Vec<_>>());
            let bad = [ir.u32(BAD_CHOICE), ir.u32(0), worst.narrow(), (worst >> 32).narrow()];
            let words = is_known(worst).select(packed, Val::join(&bad));
            let address = routing!(block, choices) + (self.rank * own + index).wide() * GROUP_BYTES;
            block.backend.store(address, words, GROUP_BYTES as u32, ir.bool(true));
        });
    }

    fn write_weights(&self) {
        let (block, always) = (self.block, self.block.ir.bool(true));
        let choices = routing!(block, choice_count);
        let first = self.rank * routing!(block, capacity) * choices;
        self.distribute(routing!(block, tokens) * choices, |index| {
            let weight = block.backend.load(self.given + index.wide() * 4, 4, always).lane(0);
            self.store_word(routing!(block, weights), first + index, weight, always);
        });
    }

    /// Gives a row to each token or choice in a bin, and writes the bin's count. The bins that
    /// follow this rank's own stand for the ranks in the table of peers' rows.
    fn number_rows(&self, number: Val<'a>) {
        let (block, ir, backend) = (self.block, self.block.ir, self.block.backend);
        let own = routing!(block, own_experts);
        let experts = self.has_row_for_rank().select(own, 1);
        let (is_own, peer) = (number.below(routing!(block, bins)), number - routing!(block, bins));
        let first_expert = is_own.select(self.rank * own + number, peer * own);
        let bin = Bin { number, first_expert, experts };
        let (all, total) = (work!(block, ranks) * routing!(block, capacity), ir.var(ir.u32(0)));
        ir.count(ir.var(ir.u32(0)), all, backend.threads() * TOKENS_AT_ONCE, |start| {
            let first = start + backend.thread() * TOKENS_AT_ONCE;
            let tokens: Vec<_> = (0..TOKENS_AT_ONCE).map(|offset| first + offset).collect();
            let counts = self.count_rows(bin, &tokens, all);
            let own = counts.iter().copied().reduce(|a, b| a + b).expect("there are tokens");
            let sums = scan(block, own, |a, b| a + b);
            let next = ir.var(total.get() + sums.so_far - own);
            total.set(total.get() + sums.all);
            let of_rank = || {
                let bits = counts.iter().zip(0..).map(|(&count, bit)| count << bit);
                let word = bits.fold(next.get() << TOKENS_AT_ONCE, |word, bit| word | bit);
                let index = peer_word(block, peer, first);
                self.store_word(
                    routing!(block, peer_rows),
                    index,
                    word,
                    !is_own & first.below(all),
                );
                for (&token, &count) in tokens.iter().zip(&counts) {
                    next.set(next.get() + count);
                    let row = count.is(0).select(count, next.get());
                    self.store_word(routing!(block, rows), token, row, is_own & token.below(all));
                }
            };
            ir.if_else(self.has_row_for_rank(), of_rank, || {
                ir.count(ir.var(first), (first + TOKENS_AT_ONCE).min(all), ir.u32(1), |token| {
                    self.write_rows_of_expert(bin, token, next)
                });
            });
        });
        self.store_word(
            routing!(block, counts),
            number,
            total.get(),
            is_own & backend.thread().is(0),
        );
    }

    /// Returns the number of rows that each token gets in a bin. The first bin also reports any
    /// choice of an expert that does not exist.
    fn count_rows(&self, bin: Bin<'a>, tokens: &[Val<'a>], end: Val<'a>) -> Vec<Val<'a>> {
        let (block, ir) = (self.block, self.block.ir);
        let counts: Vec<_> = tokens.iter().map(|_| ir.var(ir.u32(0))).collect();
        let (bad_token, bad_choice) = (ir.var(end), ir.var(ir.u64(0)));
        ir.for_each(routing!(block, groups), |group| {
            let load = |&token: &Val<'a>| Choices::load(block, token, group, token.below(end));
            let all: Vec<_> = tokens.iter().map(load).collect();
            for ((choices, count), &token) in all.into_iter().zip(&counts).zip(tokens) {
                let own = choices.are_among(bin.first_expert, bin.experts);
                count.set(own.fold(count.get(), |count, is_own| count + is_own.narrow()));
                let is_bad = choices.0.lane(0).is(u64::from(BAD_CHOICE));
                let given = choices.0.lane(3).wide() << 32 | choices.0.lane(2).wide();
                bad_token.set(is_bad.select(token, bad_token.get()));
                bad_choice.set(is_bad.select(given, bad_choice.get()));
            }
        });
        ir.when(bin.number.is(0) & bad_token.get().below(end), || {
            let report = WaitReport {
                entry: self.all_experts(),
                call: Some(bad_choice.get()),
                failure: ir.u32(Failure::NoSuchExpert as u32),
                peer: bad_token.get() / routing!(block, capacity),
            };
            self.waiter.gives_up(report, ir.bool(false));
        });
        let most = self.has_row_for_rank().select(ir.u32(1), u64::from(u32::MAX));
        counts.iter().map(|count| count.get().min(most)).collect()
    }

    /// Writes the rows of a token's choices of the bin's expert. `next` counts the bin's rows. The
    /// first bin also writes the items for the choices of no expert of this rank.
    fn write_rows_of_expert(&self, bin: Bin<'a>, token: Val<'a>, next: Var<'a>) {
        let (block, ir) = (self.block, self.block.ir);
        let (own, room) = (routing!(block, own_experts), routing!(block, bin_rows));
        ir.for_each(routing!(block, groups), |group| {
            let choices = Choices::load(block, token, group, ir.bool(true));
            let first = token * routing!(block, row_width) + group * u64::from(CHOICE_GROUP);
            let in_bin = choices.are_among(bin.first_expert, bin.experts);
            for ((is_in_bin, is_on_rank), at) in
                in_bin.zip(choices.are_among(self.rank * own, own)).zip(0..)
            {
                next.set(next.get() + is_in_bin.narrow());
                let has_row = is_in_bin & room.at_least(next.get());
                let row = has_row.select(bin.number * room + next.get(), 0);
                let is_written = is_in_bin | bin.number.is(0) & !is_on_rank;
                self.store_word(routing!(block, rows), first + at, row, is_written);
            }
        });
    }
}
