//! Reads the capsule that an array's `__dlpack__` returns. The capsule is not consumed, so the
//! array's library frees it as usual. The structs are those of `dlpack.h`.

use std::ffi::c_void;

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

/// The flags for an array that must not be written, and for one that is a copy of the real array.
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// `DLTensor`, with which an unversioned capsule's struct starts.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// Null if the array is contiguous.
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// What a capsule says about its array.
#[pyclass(frozen, get_all, module = "hocket._native")]
pub struct Exported {
    address: u64,
    /// The type's code, bits and lanes.
    data_type: (u8, u8, u16),
    shape: Vec<i64>,
    /// Whether the elements follow each other without gaps, with the last index changing fastest.
    is_contiguous: bool,
    is_writable: bool,
}

#[pyfunction]
pub fn read_capsule(capsule: &Bound<PyCapsule>) -> PyResult<Exported> {
    // SAFETY: a capsule's name says which struct it holds, and every version starts with its
    // number. The capsule keeps the struct, the shape and the strides alive.
    unsafe {
        let (tensor, flags) = match capsule.pointer_checked(Some(c"dltensor_versioned")) {
            Ok(pointer) if pointer.cast::<u32>().read() == 1 => {
                let Versioned { tensor, flags, .. } = pointer.cast().as_ref();
                (tensor, *flags)
            }
            Ok(_) => return Err(PyBufferError::new_err("only version 1 of DLPack is known")),
            Err(_) => (capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref(), 0),
        };
        let list = |start: *const i64| match (start.is_null(), usize::try_from(tensor.dimensions)) {
            (false, Ok(len)) => std::slice::from_raw_parts(start, len),
            _ => &[],
        };
        let (shape, strides) = (list(tensor.shape), list(tensor.strides));
        Ok(Exported {
            address: (tensor.data as u64).wrapping_add(tensor.byte_offset),
            data_type: (tensor.code, tensor.bits, tensor.lanes),
            shape: shape.to_vec(),
            is_contiguous: shape.contains(&0) || are_contiguous(shape, strides),
            is_writable: flags & (READ_ONLY | IS_COPIED) == 0,
        })
    }
}

fn are_contiguous(shape: &[i64], strides: &[i64]) -> bool {
    let mut expected: i64 = 1;
    shape.iter().zip(strides).rev().all(|(&len, &stride)| {
        let fits = len == 1 || stride == expected;
        expected = expected.saturating_mul(len);
        fits
    })
}
