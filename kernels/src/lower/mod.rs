//! Turns a kernel's specification into LLVM IR. The same code serves every backend.
//!
//! There are seven kinds of entry point. `schedule` emits one that runs a rank's part of a
//! schedule, either specialised or general, and `function` one that does so inside a user's kernel.
//! `transfers` emits one that runs sends and receives, `signals` one for one-sided operations,
//! `probe` one that tries the links at set-up, `routing` one that routes tokens to experts, and
//! `uneven` one that checks the counts of an uneven call. They are put together from the parts
//! below. A part keeps its state private, and is given the other parts that it needs.
//!
//! | Module | What it is for |
//! | --- | --- |
//! | `block` | Numbering the block's threads, and dividing work among them |
//! | `variant` | What is known about the entry point at compile time |
//! | `parameters`, `workspace` | Reading launch parameters, and addressing the workspace |
//! | `table`, `resolve`, `page` | Reading the table, and turning its entries into addresses |
//! | `segments` | Finding the block's call among those of a fused launch |
//! | `call_state`, `sync_words` | The call's number, clock and history, and words made of them |
//! | `prologue` | Synchronising with the peers at the start of a call |
//! | `wait`, `failure` | Waiting, and giving up |
//! | `moves`, `multicast` | Moving data |
//! | `formulas` | Moving data to which a formula is applied, or which is not dense |
//! | `routing` | Finding the tokens that a place of a routed program holds |
//! | `split` | Sending and receiving in separate launches |
//! | `uneven` | Finding the slice of a place in an uneven call |
//! | `scan` | Combining a number from each thread |
//! | `arithmetic` | Reducing data |
//! | `network`, `ring` | Reaching peers in other domains, through a proxy or directly |
//! | `timer` | Recording when each stage ran |
//!
//! The comments use these terms, besides those of the manual's glossary:
//!
//! - A rank's *table* describes its part of a schedule as a list of 16-byte *entries*. An entry's
//!   first word is its *tag*, which holds the entry's kind and flags.
//! - A *stage* is a piece of a step: some waits, then moves of one shape, then some signals.
//! - A *place* is a source or a destination of a move. A place is *flagged* if it holds packets or
//!   lines, whose data is interleaved with flags. Otherwise it is *bare*.
//!
//! The order in which instructions are emitted affects the generated code and its use of registers.
//! Most methods here emit instructions, so reordering calls can change a kernel's speed.

mod arithmetic;
mod block;
mod call_state;
mod failure;
mod formulas;
mod function;
mod moves;
mod multicast;
mod network;
mod page;
mod parameters;
mod probe;
mod prologue;
mod resolve;
mod ring;
mod routing;
mod scan;
mod schedule;
mod segments;
mod signals;
mod spill;
mod split;
mod sync_words;
mod table;
mod timer;
mod transfers;
mod uneven;
mod variant;
mod wait;
mod workspace;

use hocket_plan::Capability;
use hocket_plan::abi::{KernelKind, KernelSpec, PAGE_ENTRIES, Stage, Walk, entry_point};

use crate::backend::{Backend, Gpu, Host};
use crate::ir::Ir;
use crate::processor::Processor;
use block::ThreadBlock;
use variant::Variant;

/// Emits a kernel's entry points. The host has one. A GPU has one for aligned calls and one for any
/// call.
pub fn lower(ir: &Ir, spec: &KernelSpec, processor: Processor) {
    match processor {
        Processor::Host => emit(ir, &Host::begin(ir, entry_point(false)), spec, false),
        Processor::Gpu(capability) => {
            let entries = match spec.shape.walk() {
                Walk::Unrolled(lane) => {
                    lane.stages.iter().map(Stage::entries).sum::<u32>() << u32::from(spec.is_long)
                }
                Walk::Looped(_) => PAGE_ENTRIES as u32,
            };
            for is_aligned in [true, false] {
                let name = entry_point(is_aligned);
                let gpu = Gpu::begin(ir, name, capability, spec.parameter_bytes(), entries);
                let gpu = if is_aligned && spec.uses_tma { gpu.with_tma() } else { gpu };
                let is_for_short_calls = is_aligned && !spec.is_long && spec.shape.is_unrolled();
                let gpu = if is_for_short_calls { gpu.with_page_in_register() } else { gpu };
                emit(ir, &gpu, spec, is_aligned);
            }
        }
    }
}

/// Emits a device function with this name, for tables of at most so many entries.
pub fn lower_function(ir: &Ir, spec: &KernelSpec, name: &str, entries: usize, own: Capability) {
    let (gpu, arguments) = Gpu::begin_function(ir, name, own, entries.min(PAGE_ENTRIES) as u32);
    function::emit(ThreadBlock::new(ir, &gpu), Variant::new(spec, true), arguments);
    gpu.finish();
}

fn emit<'a>(ir: &Ir<'a>, backend: &dyn Backend<'a>, spec: &KernelSpec, is_aligned: bool) {
    let (block, variant) = (ThreadBlock::new(ir, backend), Variant::new(spec, is_aligned));
    match spec.kind {
        KernelKind::Specialised | KernelKind::General => schedule::emit(block, variant),
        KernelKind::Transfers => transfers::emit(block, variant),
        KernelKind::Probe => probe::emit(block),
        KernelKind::Routing => routing::emit(block, variant),
        KernelKind::Counts => uneven::emit(block),
        KernelKind::Signals => signals::emit(block, variant),
    }
    backend.finish();
}
