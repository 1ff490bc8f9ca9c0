//! Checks a call against what a typed program demands, and completes the kernel's parameters.

use hocket_plan::abi::{
    CollectiveLaunch, Demands, MAX_REDUCED_ROW, RankProgram, SPAN_ELEMENTS, VECTOR_BYTES,
};

use super::operands::Operands;
use crate::digest::digest;
use crate::error::{Result, usage};

/// Returns the nominal bytes that no chunk and no slice of the call may cut.
pub fn granule_bytes(demands: Demands, operands: &Operands) -> Result<u64> {
    let (row, size) = (operands.row as u64, operands.data_type.bytes() as u64);
    let count = operands.part_bytes / size;
    match row {
        0 if demands.has_rows => usage("this collective needs the length of a row"),
        0 => Ok(u64::from(SPAN_ELEMENTS) * size),
        _ if !count.is_multiple_of(row) => {
            usage(format!("a part of {count} elements would cut a row of {row} in two"))
        }
        _ if demands.reduces_rows && row > MAX_REDUCED_ROW => usage(format!(
            "a row that is reduced has at most {MAX_REDUCED_ROW} elements, not {row}"
        )),
        _ if demands.has_blocks && !row.is_multiple_of(SPAN_ELEMENTS.into()) => usage(format!(
            "scaled blocks need rows that are a multiple of {SPAN_ELEMENTS} elements"
        )),
        _ => Ok(row * size),
    }
}

/// The launch must have its [`Work`](hocket_plan::abi::Work), and any operands of a signature.
pub fn complete(
    launch: &mut CollectiveLaunch,
    program: &RankProgram,
    operands: &Operands,
    granule: u64,
) {
    let CollectiveLaunch { work, typed } = launch;
    typed.row = operands.row as u32;
    typed.chunk_granules = work.chunk_bytes / granule;
    typed.slice_granules = (u64::from(work.slice_bytes) / granule) as u32;

    // Chunks of one-byte elements have to be whole vectors too.
    let vector = VECTOR_BYTES * operands.data_type.bytes() as u64;
    let are_buffers_aligned = match program.collective.signature() {
        Some(_) => typed.is_aligned != 0,
        None => (work.input | work.output).is_multiple_of(VECTOR_BYTES),
    };
    typed.is_aligned =
        (are_buffers_aligned && (work.part_bytes | granule).is_multiple_of(vector)).into();
    work.uses_multicast &= typed.is_aligned;

    // Ranks that pass different scalars would end with different results.
    let scalars = std::array::from_fn::<_, { hocket_plan::MAX_ARGUMENTS }, _>(|at| {
        typed.arguments[at] * u64::from(typed.by_value >> at & 1)
    });
    work.fingerprint = (digest((work.fingerprint, typed.row, scalars)) >> 32) as u32;
}
