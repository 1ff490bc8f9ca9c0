//! The functions of `nccl.h` and `nccl_device.h`, and `hocketBind`. Each checks its arguments.

mod collectives;
mod communicators;
mod device;
mod functions;
mod memory;
mod queries;
mod refused;
mod transfers;

use std::ffi::c_void;

use hocket_engine::DataType;

use crate::bytes::Bytes;
use crate::failure::{Outcome, invalid};

/// A `cudaStream_t`.
type Stream = usize;

/// The largest buffer that is accepted. No machine has more memory than this.
const MAX_BYTES: u64 = 1 << 56;

/// Checks a buffer argument of `parts` times `count` elements, and returns its range of bytes.
fn buffer(
    start: *const c_void,
    count: usize,
    parts: u32,
    data_type: DataType,
    name: &str,
) -> Outcome<Bytes> {
    let (start, size) = (start as u64, data_type.bytes() as u64);
    match (count as u64).saturating_mul(size * u64::from(parts)) {
        0 => Ok(Bytes { start: 0, len: 0 }),
        _ if start == 0 => invalid(format!("{name} is null")),
        _ if !start.is_multiple_of(size) => {
            invalid(format!("{name} is not aligned for {data_type}"))
        }
        len if len > MAX_BYTES || start.checked_add(len).is_none() => {
            invalid(format!("{name} cannot have {count} elements of {data_type}"))
        }
        len => Ok(Bytes { start, len }),
    }
}
