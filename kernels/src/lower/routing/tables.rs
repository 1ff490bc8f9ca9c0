//! Reads the tables of a routing.

use hocket_plan::abi::{CHOICE_GROUP, Failure, TOKENS_IN_WORD};

use crate::ir::Val;
use crate::lower::block::ThreadBlock;
use crate::lower::failure::WaitReport;
use crate::lower::parameters::{routing, work};
use crate::lower::wait::{Scope, Waiter};

pub const GROUP_BYTES: u64 = 2 * CHOICE_GROUP as u64;

pub fn count_ones<'a>(block: ThreadBlock<'_, 'a>, word: Val<'a>) -> Val<'a> {
    block.ir.intrinsic("llvm.ctpop", &[word])
}

/// One group of a token's choices.
#[derive(Clone, Copy)]
pub struct Choices<'a>(pub Val<'a>);

impl<'a> Choices<'a> {
    /// `token` is counted through all ranks. Unless it `exists`, the group has no choices.
    pub fn load(
        block: ThreadBlock<'_, 'a>,
        token: Val<'a>,
        group: Val<'a>,
        exists: Val<'a>,
    ) -> Self {
        let index = token * routing!(block, groups) + group;
        let address = routing!(block, choices) + index.wide() * GROUP_BYTES;
        Self(block.backend.load(address, GROUP_BYTES as u32, exists))
    }

    /// Says for each choice whether it is one of `count` experts, of which `first` is the first.
    pub fn are_among(self, first: Val<'a>, count: Val<'a>) -> impl Iterator<Item = Val<'a>> {
        let stored = self.0.split().into_iter().flat_map(|word| [word & 0xffff, word >> 16]);
        stored.map(move |choice| (choice - (first + 1)).below(count))
    }
}

/// The position in the table of peers' rows of the word for a token, which is counted through all
/// ranks.
pub fn peer_word<'a>(block: ThreadBlock<'_, 'a>, peer: Val<'a>, token: Val<'a>) -> Val<'a> {
    let (all, in_word) =
        (work!(block, ranks) * routing!(block, capacity), u64::from(TOKENS_IN_WORD));
    peer * ((all + (in_word - 1)) / in_word) + token / in_word
}

/// The number of rows that a peer has for the tokens before this one.
pub fn rows_before<'a>(
    block: ThreadBlock<'_, 'a>,
    peer: Val<'a>,
    token: Val<'a>,
    exists: Val<'a>,
) -> Val<'a> {
    let address = routing!(block, peer_rows) + peer_word(block, peer, token).wide() * 4;
    let word = block.backend.load(address, 4, exists).lane(0);
    let earlier = (block.ir.u32(1) << (token & u64::from(TOKENS_IN_WORD - 1))) - 1;
    (word >> u64::from(TOKENS_IN_WORD)) + count_ones(block, word & earlier)
}

/// Makes the call fail if the routing has more rows than the routed operands have room for.
pub fn check_room<'a>(block: ThreadBlock<'_, 'a>, waiter: &Waiter<'_, 'a>) {
    block.distribute_reversed(routing!(block, bins), |bin| {
        let (ir, room) = (block.ir, routing!(block, bin_rows));
        let address = routing!(block, counts) + (bin * 4).wide();
        let count = block.backend.load(address, 4, ir.bool(true)).lane(0);
        let failure = ir.u32(Failure::TooManyRows as u32);
        let report = WaitReport { entry: room, call: None, failure, peer: count };
        waiter.wait_with_report(Scope::Thread, || (room.at_least(count), report));
    });
}
