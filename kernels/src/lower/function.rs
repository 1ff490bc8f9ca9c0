//! Emits a device function, which runs half of one tile of a schedule inside a user's kernel.
//!
//! The first half ends where the lane first needs anything from another rank, so the caller can
//! compute its next tile while the data travels. The stages and their order are those of a kernel,
//! and so the same proof holds.
//!
//! A rank's next call may start only once all its blocks have ended this one. Between kernels the
//! stream sees to that, and here the blocks wait for each other after the last tile.

use std::mem::offset_of;

use hocket_plan::abi::BoundCall;

use super::block::ThreadBlock;
use super::call_state::CallState;
use super::network::Network;
use super::parameters::{field, work};
use super::prologue::Prologue;
use super::ring::RequestRing;
use super::schedule::{Half, Kernel};
use super::segments::Segments;
use super::split::Split;
use super::table::LaneTable;
use super::timer::StageTimer;
use super::variant::Variant;
use super::wait::Waiter;
use crate::backend::FunctionArguments;

pub fn emit<'a>(block: ThreadBlock<'_, 'a>, variant: Variant, arguments: FunctionArguments<'a>) {
    let (ir, backend, FunctionArguments { tile, finishes }) = (block.ir, block.backend, arguments);
    let table = LaneTable::find(block, variant.shape().walk());
    let call = CallState::load(block, variant);
    backend.barrier();

    let network = Network::new(block, variant);
    let waiter = Waiter::for_schedule(block, network, &table, &call);
    let ring = RequestRing::new(block, variant, ir.var(ir.u32(0)));
    let timer = StageTimer::new(block, variant, table.slice(), ir.var(ir.u32(0)));
    let (split, tile) = (Split::new(block, variant), ir.var(tile));
    let prologue = Prologue::new(block, variant, &table, &call, &waiter, &ring, ir.var(ir.u32(0)));
    ir.if_else(
        tile.get().is(0) & !finishes,
        || prologue.emit(&timer, split, tile),
        || network.when_present(|| ring.reopen(&waiter)),
    );

    let first_receiving = field(block, offset_of!(BoundCall, first_receiving), 4);
    let counters = [tile, ir.var(ir.u32(0)), ir.var(ir.u32(0))];
    let kernel =
        Kernel::new(block, variant, (&table, &call, &waiter), (ring, timer, ir.u64(0)), counters);
    kernel.run_half(variant, Half { first_receiving, is_second: finishes });

    ir.when(finishes & (tile.get() + 1).is(work!(block, tiles)), || {
        backend.barrier();
        call.save();
        Segments { block, variant }.await_all((&call, &waiter), table.body().first);
    });
    // The caller may now use the results, and its next call overwrites the shared memory.
    backend.barrier();
}
