//! Emits waits. Every wait has a timeout, and also ends if `failure` finds a reason to give up.
//!
//! A caller describes a wait by an *attempt*: a closure that emits one check of the awaited
//! condition. The backend decides how the attempt is repeated.

use std::cell::Cell;
use std::mem::offset_of;

use hocket_plan::abi::Status;

use super::block::ThreadBlock;
use super::call_state::CallState;
use super::failure::{FailureCheck, WaitReport};
use super::network::Network;
use super::parameters::work;
use super::spill::Spillable;
use super::table::{EntryRange, LaneTable};
use crate::backend::{Order, Wait};
use crate::ir::Val;

/// The threads that leave a wait together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Each thread leaves as soon as its own attempt succeeds.
    Thread,
    /// All threads of the warp execute the wait, and leave once all their attempts succeed.
    Warp,
    /// The same as `Warp`, for code that has few registers to spare. See [`Wait::leaves_at_once`].
    BusyWarp,
}

/// Emits the waits of one entry point.
pub struct Waiter<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    check: FailureCheck<'k, 'a>,
    /// Whether the kernel has a table, whose entries a report can name.
    has_table: bool,
}

impl<'k, 'a> Waiter<'k, 'a> {
    pub fn for_schedule(
        block: ThreadBlock<'k, 'a>,
        network: Network<'k, 'a>,
        table: &LaneTable<'k, 'a>,
        call: &CallState<'k, 'a>,
    ) -> Self {
        let (number, history) = (call.spilled_number(), call.spilled_history());
        let check = FailureCheck::new(block, network, table.peers(), number, history);
        Self { block, check, has_table: true }
    }

    /// A kernel without a table has no list of peers and no call number, so it passes zeros.
    pub fn without_table(block: ThreadBlock<'k, 'a>, network: Network<'k, 'a>) -> Self {
        let ir = block.ir;
        let peers = EntryRange { first: ir.u32(0), count: ir.u32(0) };
        let [number, history] = [ir.u64(0), ir.u32(0)].map(Spillable::InRegister);
        let check = FailureCheck::new(block, network, peers, number, history);
        Self { block, check, has_table: false }
    }

    /// Repeats `attempt` until it succeeds. An attempt returns whether it has succeeded, and the
    /// index of the table entry to report if the wait fails.
    #[track_caller]
    pub fn wait(&self, scope: Scope, mut attempt: impl FnMut() -> (Val<'a>, Val<'a>)) {
        let ir = self.block.ir;
        self.wait_with_report(scope, || {
            let (is_over, entry) = attempt();
            (is_over, WaitReport::at_entry(ir, if self.has_table { entry } else { ir.u32(0) }))
        });
    }

    /// Does the same as [`wait`](Self::wait), for an attempt that returns a whole report.
    #[track_caller]
    pub fn wait_with_report(
        &self,
        scope: Scope,
        mut attempt: impl FnMut() -> (Val<'a>, WaitReport<'a>),
    ) {
        let last_report = Cell::new(None);
        let attempt = &mut || {
            let (is_over, report) = attempt();
            last_report.set(Some((report, is_over)));
            is_over
        };
        let give_up = &|has_expired| {
            let (report, is_over) = last_report.get().expect("an attempt comes first");
            self.check.gives_up(report, !is_over, has_expired)
        };
        self.wait_or_give_up(scope, attempt, give_up);
    }

    /// Repeats `attempt` until it succeeds or `give_up` returns true. The closures are described
    /// in [`Wait`].
    #[track_caller]
    pub fn wait_or_give_up(
        &self,
        scope: Scope,
        attempt: &mut dyn FnMut() -> Val<'a>,
        give_up: &dyn Fn(Val<'a>) -> Val<'a>,
    ) {
        let block = self.block;
        let timeout_pauses = &|| {
            let word = work!(block, status) + offset_of!(Status, timeout_pauses) as u64;
            block.atomics().load_word(word, Order::Relaxed).narrow()
        };
        let (timeout_ns, as_warp) = (work!(block, timeout_ns), scope != Scope::Thread);
        let leaves_at_once = scope == Scope::BusyWarp;
        block.backend.wait(Wait {
            attempt,
            give_up,
            timeout_ns,
            timeout_pauses,
            as_warp,
            leaves_at_once,
        });
    }

    /// See [`FailureCheck::gives_up`].
    pub fn gives_up(&self, report: WaitReport<'a>, has_expired: Val<'a>) -> Val<'a> {
        self.check.gives_up(report, self.block.ir.bool(true), has_expired)
    }
}
