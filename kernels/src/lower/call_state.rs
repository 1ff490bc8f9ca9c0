//! Loads and saves the [`BlockState`], which is what a block remembers from one call to the next.
//!
//! The state holds the number of calls so far, their history (see `sync_words`), and the *clock*.
//! The clock counts the steps of all tiles of all calls. Counters and flags take their values from
//! the clock, so they need not be reset between calls.

use std::mem::offset_of;

use hocket_plan::abi::{BlockState, Workspace};

use super::block::ThreadBlock;
use super::failure;
use super::parameters::work;
use super::spill::Spillable;
use super::sync_words::{post, progress};
use super::uneven::CountTable;
use super::variant::Variant;
use crate::backend::Order;
use crate::ir::Val;

/// Mixes a fingerprint into the history. It is odd, and near 2^32 divided by the golden ratio.
const HISTORY_MULTIPLIER: u64 = 0x9e37_79b1;

/// Where this call stands in the sequence of a communicator's calls.
pub struct CallState<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    /// The number of this call, counting from 1.
    number: Val<'a>,
    /// The history including this call, and the history before it.
    history: Val<'a>,
    previous_history: Val<'a>,
    /// The clock at the start of the previous call.
    previous_clock: Val<'a>,
    /// Copies of `number` and `history` for the code after the prologue, which rarely needs them.
    spilled_number: Spillable<'a>,
    spilled_history: Spillable<'a>,
    /// The clock at the start of this call.
    clock: Spillable<'a>,
    half: Spillable<'a>,
    /// The number of tiles, unless that is a parameter.
    tiles: Option<Spillable<'a>>,
}

impl<'k, 'a> CallState<'k, 'a> {
    /// Reads the state that the previous call saved. If an earlier call has failed, this also marks
    /// the block's threads as failed.
    pub fn load(block: ThreadBlock<'k, 'a>, variant: Variant) -> Self {
        let state = state_address(block, block.index());
        let word = |offset: usize| block.atomics().load_word(state + offset as u64, Order::Relaxed);
        let calls = word(offset_of!(BlockState, calls));
        let clock = word(offset_of!(BlockState, clock));
        let previous_clock = word(offset_of!(BlockState, previous_clock));
        let previous_history = word(offset_of!(BlockState, history)).narrow();
        failure::stop_if_earlier_call_failed(block);
        let number = calls + 1;
        // Each of these operations is invertible, so two histories that differ stay different.
        let mixed = (previous_history ^ work!(block, fingerprint)) * HISTORY_MULTIPLIER;
        let history = mixed ^ mixed >> 15;

        let spill = |value| Spillable::Spilled(block.backend.spill(value));
        // An unrolled kernel needs no registers for a loop over the table, and it runs the small
        // calls whose latency matters most. So it keeps two more values in registers.
        let spill_if_looped =
            |value| if variant.is_unrolled() { Spillable::InRegister(value) } else { spill(value) };
        Self {
            block,
            number,
            history,
            previous_history,
            previous_clock,
            spilled_number: spill(number),
            spilled_history: spill(history),
            clock: spill_if_looped(clock),
            half: spill_if_looped(number.narrow() & 1),
            tiles: CountTable::of(block, variant).map(|table| spill(table.tiles())),
        }
    }

    /// Saves the state for the next call. A later launch may have more blocks than this one, so
    /// block 0 also updates the states of the blocks that were not launched.
    pub fn save(&self) {
        let block = self.block;
        let [number, history] = [self.spilled_number, self.spilled_history].map(Spillable::get);
        let clock = self.clock_at(self.tiles());
        let previous_clock = self.clock_at(block.ir.u32(0));
        let history = history.wide();
        let absent = block.index().is(0).select(work!(block, states) - work!(block, blocks), 0);
        block.distribute(absent + 1, |index| {
            let owner = index.is(0).select(block.index(), work!(block, blocks) + index - 1);
            let state = state_address(block, owner);
            block.store_pair(state + offset_of!(BlockState, calls) as u64, [number, clock]);
            let rest = state + offset_of!(BlockState, previous_clock) as u64;
            block.store_pair(rest, [previous_clock, history]);
        });
    }

    /// The number of this call, counting from 1.
    pub fn number(&self) -> Val<'a> {
        self.number
    }

    pub fn spilled_number(&self) -> Spillable<'a> {
        self.spilled_number
    }

    pub fn spilled_history(&self) -> Spillable<'a> {
        self.spilled_history
    }

    /// Which half of the workspace this call uses, 0 or 1. Consecutive calls alternate.
    pub fn half(&self) -> Val<'a> {
        self.half.get()
    }

    pub fn tiles(&self) -> Val<'a> {
        self.tiles.map_or_else(|| work!(self.block, tiles), Spillable::get)
    }

    /// The clock at the start of `tile`.
    pub fn clock_at(&self, tile: Val<'a>) -> Val<'a> {
        self.clock.get() + tile.wide() * work!(self.block, steps).wide()
    }

    /// Whether the clock passes a multiple of [`Workspace::ERA_TICKS`] in this call, or passed one
    /// in the previous call.
    pub fn is_in_new_era(&self) -> Val<'a> {
        let era = |clock: Val<'a>| clock / Workspace::ERA_TICKS;
        era(self.previous_clock).is_not(era(self.clock_at(self.tiles())))
    }

    /// This rank's post for this call. Use it only in the prologue, as it occupies registers.
    pub fn post(&self) -> Val<'a> {
        post(self.number, self.history)
    }

    /// The same word as [`post`](Self::post), computed from the spilled values.
    pub fn reload_post(&self) -> Val<'a> {
        post(self.spilled_number.get(), self.spilled_history.get())
    }

    pub fn previous_post(&self) -> Val<'a> {
        post(self.number - 1, self.previous_history)
    }

    /// This rank's progress word for this call.
    pub fn progress(&self) -> Val<'a> {
        progress(self.number, self.history)
    }

    pub fn previous_progress(&self) -> Val<'a> {
        progress(self.number - 1, self.previous_history)
    }
}

fn state_address<'a>(block: ThreadBlock<'_, 'a>, owner: Val<'a>) -> Val<'a> {
    work!(block, workspace) + Workspace::STATES + owner.wide() * size_of::<BlockState>() as u64
}
