//! The C interface between the native module and the engine. Both crates compile this file, and are
//! always shipped together.

use std::ffi::c_void;
use std::marker::PhantomData;

/// A `&str`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Text<'a> {
    start: *const u8,
    len: usize,
    borrowed: PhantomData<&'a str>,
}

// SAFETY: it is a `&str`.
unsafe impl Sync for Text<'_> {}

impl<'a> Text<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { start: text.as_ptr(), len: text.len(), borrowed: PhantomData }
    }

    pub fn get(self) -> &'a str {
        // SAFETY: the fields are those of a `&'a str`.
        unsafe { str::from_utf8_unchecked(std::slice::from_raw_parts(self.start, self.len)) }
    }
}

/// Consecutive elements in the program's memory.
#[repr(C)]
pub struct Array<'a> {
    pub address: u64,
    pub len: usize,
    /// The ordinal of the GPU that has the memory, or -1 for the host.
    pub device: i32,
    pub data_type: Text<'a>,
}

/// What a call gives for a name in the header of its collective.
#[repr(C)]
#[allow(dead_code, reason = "one crate only writes it, and the other only reads it")]
pub enum Given<'a> {
    Elements(Array<'a>),
    /// One tensor of a list, with its elements in each part. The name is repeated for each tensor.
    Tensor(Array<'a>, usize),
    Scalar(f32),
    RowStride(usize),
    Routing(Array<'a>, Routed),
    /// The counts of an uneven call's input, with the capacity. The name `received` has the array
    /// for the counts of the output.
    Counts(Array<'a>, usize),
}

/// Describes the routing that an array holds.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Routed {
    pub experts: u32,
    pub choices: u32,
    pub capacity: u32,
    pub has_row_for_expert: bool,
    pub is_weighted: bool,
    /// Whether the call only sends. The communicator's next call then first does the receiving.
    pub only_sends: bool,
}

#[repr(C)]
pub struct Named<'a>(pub Text<'a>, pub Given<'a>);

/// A `&[Named]`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Names<'a> {
    start: *const Named<'a>,
    len: usize,
}

// SAFETY: it is a shared slice.
unsafe impl Sync for Names<'_> {}

#[allow(dead_code, reason = "each of the two crates uses one method")]
impl<'a> Names<'a> {
    pub fn new(all: &'a [Named<'a>]) -> Self {
        Self { start: all.as_ptr(), len: all.len() }
    }

    pub fn get(self) -> &'a [Named<'a>] {
        // SAFETY: the fields are those of a `&'a [Named]`.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

/// One call of a collective.
#[repr(C)]
pub struct Call<'a> {
    pub communicator: u64,
    /// A collective, or the name or the key of an algorithm. Without one, the call makes the
    /// routing that it names from the choices in its input, or weighs it if it is weighted. Without
    /// a routing either, it only does any receiving that has been put off.
    pub subject: Text<'a>,
    pub operator: Text<'a>,
    pub root: u32,
    /// The input and the output have no type if they are lists.
    pub input: Array<'a>,
    pub output: Array<'a>,
    /// The number of elements in a row, or zero.
    pub row: usize,
    pub named: Names<'a>,
    /// A `CUstream`, which the CPU ignores.
    pub stream: usize,
}

/// Takes an answer, which is a `Result` as JSON. `write` is called with `context`.
#[repr(C)]
pub struct Reply {
    pub write: unsafe extern "C" fn(*mut c_void, Text),
    pub context: *mut c_void,
}

/// `hocket_request`, which answers a request that is given as JSON.
pub type Request = unsafe extern "C" fn(Text, Reply);

/// `hocket_run`, which answers only if the call fails.
pub type Run = unsafe extern "C" fn(&Call, Reply);
