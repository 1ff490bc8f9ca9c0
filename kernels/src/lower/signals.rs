//! Emits the signal kernel, which sends one-sided puts and signals, or waits for signals.

use std::mem::offset_of;

use hocket_plan::abi::{Failure, Request, SignalLaunch, Way};

use super::block::ThreadBlock;
use super::failure::{WaitReport, has_left, stop_if_earlier_call_failed};
use super::network::Network;
use super::parameters::{field, work};
use super::ring::{Holds, RequestRing};
use super::variant::Variant;
use super::wait::{Scope, Waiter};
use crate::backend::Order;
use crate::ir::Val;

macro_rules! signal {
    ($block:expr, $field:ident) => {
        field(
            $block,
            offset_of!(SignalLaunch, $field),
            size_of_val(&SignalLaunch::default().$field),
        )
    };
}

pub fn emit(block: ThreadBlock, variant: Variant) {
    let (ir, backend, atomics) = (block.ir, block.backend, block.atomics());
    backend.await_stream(ir.bool(false));
    let waiter = Waiter::without_table(block, Network::new(block, variant));
    let (counter, count) = (signal!(block, counter), signal!(block, count));
    let counted = atomics.load_word(counter, Order::Relaxed) + count.wide();
    stop_if_earlier_call_failed(block);
    backend.barrier();

    let (is_first, total) = (backend.thread().is(0), signal!(block, base) + counted);
    ir.when(is_first, || atomics.store_word(counter, counted));
    let send_directly = || {
        ir.when(is_first, || {
            atomics.fence();
            atomics.store_word(signal!(block, word), total);
        })
    };
    ir.if_else(
        signal!(block, waits).is_not(0),
        || ir.when(is_first, || wait(block, &waiter, total)),
        || {
            let is_remote = signal!(block, is_remote).is_not(0);
            ir.if_else(is_remote, || post(block, variant, &waiter, total), send_directly)
        },
    );
}

fn wait<'a>(block: ThreadBlock<'_, 'a>, waiter: &Waiter<'_, 'a>, total: Val<'a>) {
    let (ir, atomics, peer) = (block.ir, block.atomics(), signal!(block, peer));
    waiter.wait_with_report(Scope::Thread, || {
        // In the other order, the peer could send the signal and leave between the two reads.
        let is_gone = has_left(atomics, work!(block, status), peer);
        let has_arrived = atomics.load_word(signal!(block, word), Order::Acquire).at_least(total);
        let failure = is_gone.select(ir.u32(Failure::PeerLeft as u32), 0);
        let entry = ir.u32(Way::Signal as u32);
        (has_arrived, WaitReport { entry, call: Some(total), failure, peer })
    });
}

fn post<'a>(block: ThreadBlock<'_, 'a>, variant: Variant, waiter: &Waiter<'_, 'a>, total: Val<'a>) {
    let (ir, ring) =
        (block.ir, RequestRing::new(block, variant, block.backend.persistent_counter(0)));
    ring.open();
    let put = [0, 8, 16].map(|offset| field(block, offset_of!(SignalLaunch, put) + offset, 8));
    ir.when(block.backend.thread().is(0), || {
        ring.fill_slot(ir.u32(0), ring.request_if(put[2].is_not(0), Request::Put), put);
        let is_wanted = signal!(block, count).is_not(0);
        ring.post_word(ir.u32(1), Request::Signal, is_wanted, signal!(block, word), total);
    });
    ring.submit(ir.u32(2), Holds::Signals, waiter);
    ring.flush(waiter);
}
