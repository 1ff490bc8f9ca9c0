//! Checks a call against what a typed program demands, and completes the kernel's parameters.

use hocket_plan::abi::{
    CollectiveLaunch, Demands, Granule, MAX_REDUCED_ROW, RankProgram, RoutingWork, SPAN_ELEMENTS,
    SPAN_TOTAL_BYTES, Slicing, VECTOR_BYTES, Workspace,
};
use hocket_plan::{Area, Registered};

use super::operands::Operands;
use crate::digest::digest;
use crate::error::{Result, usage};

pub fn granule(demands: Demands, operands: &Operands, is_on_gpu: bool) -> Result<Granule> {
    let (row, size) = (operands.row as u64, operands.data_type.bytes() as u64);
    let granule = |elements| Granule { elements, element_bytes: size, is_on_gpu };
    let count = operands.part_bytes / size;
    match row {
        0 if demands.has_rows => usage("this collective needs the length of a row"),
        0 => Ok(granule(SPAN_ELEMENTS.into())),
        _ if !count.is_multiple_of(row) => {
            usage(format!("a part of {count} elements would cut a row of {row} in two"))
        }
        _ if demands.reduces_rows && row > MAX_REDUCED_ROW => usage(format!(
            "a row that is reduced has at most {MAX_REDUCED_ROW} elements, not {row}"
        )),
        _ if demands.has_blocks && !row.is_multiple_of(SPAN_ELEMENTS.into()) => usage(format!(
            "scaled blocks need rows that are a multiple of {SPAN_ELEMENTS} elements"
        )),
        _ => Ok(granule(row)),
    }
}

/// The launch must have its [`Work`](hocket_plan::abi::Work), and any operands of a signature.
pub fn complete(
    launch: &mut CollectiveLaunch,
    program: &RankProgram,
    operands: &Operands,
    (slicing, granule): (&Slicing, Granule),
    layout: &Workspace,
) {
    let CollectiveLaunch { work, typed } = launch;
    let (slice_bytes, granule_bytes) = (u64::from(slicing.slice_bytes), granule.bytes());
    let slice_granules = slice_bytes.div_ceil(granule_bytes);
    typed.row = operands.row as u32;
    typed.chunk_granules = slicing.chunk_bytes / granule_bytes;
    typed.slice_granules = slice_granules as u32;
    typed.granules_bytes = (slice_granules * granule_bytes) as u32;
    typed.slice_columns = (slice_bytes / granule.element_bytes).min(granule.elements) as u32;
    typed.slice_spans_log = typed.slice_columns.div_ceil(SPAN_ELEMENTS).next_power_of_two().ilog2();
    typed.sharing = slicing.sharers.ilog2();
    if slicing.sharers > 1 {
        let totals = typed.row.div_ceil(SPAN_ELEMENTS) * program.row_reductions;
        typed.row_totals_bytes = totals * SPAN_TOTAL_BYTES as u32;
        typed.span_totals =
            (layout.area_offset(Area::Packets) + slicing.span_totals(program)) as u32;
    }

    // Chunks of one-byte elements have to be whole vectors too.
    let vector = VECTOR_BYTES * operands.data_type.bytes() as u64;
    let are_buffers_aligned = match program.collective.signature() {
        Some(_) => typed.is_aligned != 0,
        None => (work.input | work.output).is_multiple_of(VECTOR_BYTES),
    };
    typed.is_aligned =
        (are_buffers_aligned && (work.part_bytes | granule_bytes).is_multiple_of(vector)).into();
    work.uses_multicast &= typed.is_aligned;

    // Ranks that pass different scalars would end with different results.
    let scalars = std::array::from_fn::<_, { hocket_plan::MAX_ARGUMENTS }, _>(|at| {
        typed.arguments[at] * u64::from(typed.by_value >> at & 1)
    });
    let RoutingWork { choice_count, own_experts, row_width, is_weighted, operand_rows, .. } =
        typed.routing;
    // A rank that addresses a peer's rows takes their number to be the same as its own.
    let shared_rows = if program.registered == Registered::NEITHER { 0 } else { operand_rows };
    let experts = [choice_count, own_experts, row_width, is_weighted, shared_rows];
    work.fingerprint = (digest((work.fingerprint, typed.row, scalars, experts)) >> 32) as u32;
}
