//! Exports a verified schedule as an MSCCL file.
//!
//! 1. [`sequence`] puts all the schedule's moves in one order.
//! 2. [`lowering`] translates them to MSCCL's steps.
//! 3. [`blocks`] distributes the steps among thread blocks, keeping their order, and adds a wait
//!    wherever two blocks use the same memory.
//!
//! The last two stages are tried with one [`strategy`] after another, until the file fits the
//! runtime's limits and cannot hang.

mod blocks;
mod connections;
mod emitter;
mod lowering;
mod sequence;
mod strategy;

use hocket_plan::{Area, Protocol, Schedule, Verified};

use super::error::Error;
use super::matching::Matching;
use super::program::{Gpu, Program, Proto};
use super::runtimes::limits;
use super::runtimes::{self, Runtime, fifo};
use super::{import, xml};
use strategy::STRATEGIES;

/// The largest call that an exported file serves. Both runtimes count tiles in 16 bits, and RCCL's
/// smallest tile is 16 KiB.
const LARGEST_CALL: u64 = 1 << 30;
/// The longest name that, even with every character escaped, fits in the 255 bytes that the
/// runtimes allow for an attribute's value.
const MAX_NAME_CHARS: usize = 42;

/// The options of an export.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The runtime whose limits and names of collectives the file must respect.
    pub runtime: Runtime,
    /// The protocol. Bulk is exported as `Simple`, packets as `LL` and lines as `LL128`.
    pub protocol: Protocol,
    /// Whether the file also serves in-place calls.
    pub in_place: bool,
}

/// An exported file for MSCCL or RCCL.
#[derive(Debug)]
pub struct Export {
    /// The file's text.
    pub xml: String,
    /// The limits that the file exceeds in the runtime for which it was not exported.
    pub warnings: Vec<String>,
}

/// Exports a schedule as an MSCCL file. The file is first verified in the same way as an imported
/// one.
pub fn export(verified: &Verified, options: Options) -> Result<Export, Error> {
    let (schedule, runtime) = (verified.schedule(), options.runtime);
    let refused = |why| Error::Refused(format!("cannot export {}: {why}", schedule.name));
    if schedule.is_typed() {
        return Err(refused("MSCCL has neither types nor formulas".into()));
    }
    let collective = runtime.word_for(schedule.collective.kind()).ok_or_else(|| {
        refused(format!("{} has no {}", runtime.title(), schedule.collective.name()))
    })?;
    if !schedule.symmetry.is_trivial() {
        return Err(refused("a file lists every rank, so compile it without symmetry".into()));
    }
    if options.in_place && !schedule.in_place {
        return Err(refused("this schedule cannot be called in place".into()));
    }
    let (program, matching) = first_that_fits(schedule, options).map_err(refused)?;
    import::verify_program(&program, &matching)?;
    Ok(Export {
        xml: xml::write(&program, collective),
        warnings: runtimes::warnings(&program, &matching),
    })
}

/// Builds the file with the fastest strategy that cannot hang and is within the runtime's limits. A
/// file that both runtimes can load is preferred to one that only the chosen runtime can. If no
/// strategy fits, the error lists the limits that the fastest one exceeds.
fn first_that_fits(schedule: &Schedule, options: Options) -> Result<(Program, Matching), String> {
    let sequence = sequence::of(schedule);
    let (mut for_runtime_alone, mut first_excess) = (None, None);
    for strategy in STRATEGIES {
        let gpus = blocks::assign(
            schedule,
            options.in_place,
            lowering::lower(schedule, &sequence, strategy),
        );
        let mut program = program(schedule, options, gpus);
        let exceeded = limits::exceeded(&program, options.runtime);
        if !exceeded.is_empty() {
            first_excess.get_or_insert(exceeded.join("; "));
            continue;
        }
        let matching = Matching::of(&program).map_err(|error| error.to_string())?;
        if fifo::hang(&program, &matching).is_some() {
            continue;
        }
        // Set the size limit only after the check for hangs. The file is then free of hangs at
        // every size, so the user can safely raise the limit by hand.
        program.max_bytes = Some(LARGEST_CALL);
        let mut both = [Runtime::Msccl, Runtime::Rccl].into_iter();
        if both.all(|runtime| limits::exceeded(&program, runtime).is_empty()) {
            return Ok((program, matching));
        }
        for_runtime_alone.get_or_insert((program, matching));
    }
    for_runtime_alone.ok_or_else(|| first_excess.expect("the last strategy cannot hang"))
}

fn program(schedule: &Schedule, options: Options, gpus: Vec<Gpu>) -> Program {
    let characters = schedule.name.chars().filter(|character| !character.is_control());
    Program {
        file: "the export".into(),
        name: match &*schedule.name {
            // MSCCL ignores a file with this name, and runs a built-in routine instead.
            "2D" => "2D_exported".into(),
            _ => characters.take(MAX_NAME_CHARS).collect(),
        },
        kind: schedule.collective.kind(),
        proto: match options.protocol {
            Protocol::Packets => Proto::Ll,
            Protocol::Lines => Proto::Ll128,
            _ => Proto::Simple,
        },
        chunks: schedule.chunks(Area::Input).max(schedule.chunks(Area::Output)) as u32,
        serves_in_place: options.in_place,
        serves_out_of_place: true,
        max_bytes: None,
        gpus,
    }
}
