//! Tells each job's peer about the step that the job has just taken.
//!
//! For a peer in this domain, the thread writes to the peer's mailbox directly. For any other peer,
//! it posts the step's put and the words for the mailbox to the ring.

use hocket_plan::abi::{Descriptor, Request};

use super::steps::{Row, StepEntries, notify_flags};
use crate::ir::Val;
use crate::lower::block::ThreadBlock;
use crate::lower::network::Network;
use crate::lower::ring::{Holds, RequestRing};
use crate::lower::wait::Waiter;

/// A job that posts anything in a round fills this many slots of the ring. The first slot has a put
/// or a grant, and the second has a header or a credit.
pub const DESCRIPTORS_PER_JOB: u64 = 2;

/// Sends the notifications that the page describes for its first `jobs` jobs.
pub fn notify_peers<'a>(
    block: ThreadBlock<'_, 'a>,
    network: Network<'_, 'a>,
    (ring, waiter): (&RequestRing<'_, 'a>, &Waiter<'_, 'a>),
    jobs: Val<'a>,
) {
    let (ir, atomics) = (block.ir, block.atomics());
    block.distribute(jobs, |index| {
        let entries = StepEntries::of_job(block, index);
        let ([signal, grant], [from, to]) = (entries.get(Row::Words), entries.get(Row::Put));
        let post = || {
            let (slot, puts) = (descriptors_before(block, index), from.value.is_not(0));
            let other = ring.request_if(grant.value.is_not(0), Request::Signal);
            let fields = [
                puts.select(from.address, grant.value),
                puts.select(to.address, grant.address),
                from.value | u64::from(Descriptor::WORKSPACE) << 32,
            ];
            ring.fill_slot(slot, puts.select(ir.u32(Request::Put as u32), other), fields);
            let is_wanted = signal.value.is_not(0);
            ring.post_word(slot + 1, Request::Signal, is_wanted, signal.address, signal.value);
        };
        ir.if_else(to.value.has(notify_flags::POSTS), post, || {
            ir.when(to.value.has(notify_flags::FENCES), || atomics.fence());
            for word in [signal, grant] {
                ir.when(word.value.is_not(0), || atomics.store_word(word.address, word.value));
            }
        });
    });
    network.when_present(|| {
        ring.submit(descriptors_before(block, jobs), Holds::Signals, waiter);
        // Every thread must have finished counting before the next round overwrites the page.
        block.backend.barrier();
    });
}

/// The number of slots that the page's jobs before job `index` fill.
fn descriptors_before<'a>(block: ThreadBlock<'_, 'a>, index: Val<'a>) -> Val<'a> {
    let ir = block.ir;
    let posts =
        |job| StepEntries::of_job(block, job).get(Row::Put)[1].value.has(notify_flags::POSTS);
    let count = ir.var(ir.u32(0));
    ir.for_each(index, |job| {
        count.set(count.get() + posts(job).select(ir.u32(DESCRIPTORS_PER_JOB as u32), 0));
    });
    count.get()
}
