//! The native module of the Python package. It loads the library that holds the engine, calls it
//! without Python's lock, and reads DLPack's capsules.

#![allow(unsafe_code, reason = "it calls a C interface")]

mod dlpack;
#[path = "../engine/src/interface.rs"]
mod interface;

use std::ffi::c_void;
use std::path::PathBuf;

use libloading::Library;
use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;

use interface::{Array, Call, Given, Named, Names, Reply, Request, Routed, Run, Text};

/// An array's address, length, device and type.
type Elements<'a> = (u64, usize, i32, &'a str);

/// What Python gives for a name. An `int` is a row stride, and a `float` is a scalar.
#[derive(FromPyObject)]
enum Value {
    RowStride(usize),
    Scalar(f32),
    Elements(u64, usize, i32, String),
    Tensor(u64, usize, i32, String, usize),
    Routing(u64, usize, i32, String, u32, u32, u32, bool, bool, bool),
    Counts((u64, usize, i32, String), usize),
}

fn array((address, len, device, data_type): Elements) -> Array {
    Array { address, len, device, data_type: Text::new(data_type) }
}

fn named((name, value): &(String, Value)) -> Named<'_> {
    let given = match *value {
        Value::RowStride(stride) => Given::RowStride(stride),
        Value::Tensor(address, len, device, ref of, piece) => {
            Given::Tensor(array((address, len, device, of)), piece)
        }
        Value::Routing(
            address,
            len,
            device,
            ref of,
            experts,
            choices,
            capacity,
            each,
            weighted,
            sends,
        ) => {
            let (has_row_for_expert, is_weighted, only_sends) = (each, weighted, sends);
            let routed =
                Routed { experts, choices, capacity, has_row_for_expert, is_weighted, only_sends };
            Given::Routing(array((address, len, device, of)), routed)
        }
        Value::Counts((address, len, device, ref of), capacity) => {
            Given::Counts(array((address, len, device, of)), capacity)
        }
        Value::Scalar(number) => Given::Scalar(number),
        Value::Elements(address, len, device, ref of) => {
            Given::Elements(array((address, len, device, of)))
        }
    };
    Named(Text::new(name), given)
}

/// The library that holds the engine.
#[pyclass(frozen, module = "hocket._native")]
struct Engine {
    request: Request,
    run: Run,
    _library: Library,
}

/// Runs `call`, and returns its answer if it gives one.
fn answer_of(call: impl FnOnce(Reply)) -> Option<String> {
    unsafe extern "C" fn write(answer: *mut c_void, text: Text) {
        // SAFETY: the context is the variable below, which outlives the call.
        unsafe { *answer.cast::<Option<String>>() = Some(text.get().into()) };
    }
    let mut answer: Option<String> = None;
    call(Reply { write, context: (&raw mut answer).cast() });
    answer
}

#[pymethods]
impl Engine {
    #[new]
    fn new(path: PathBuf) -> PyResult<Self> {
        // SAFETY: the package passes its own library, which was built with the same `interface`.
        let open = || unsafe {
            let library = Library::new(&path)?;
            let (request, run) = (*library.get("hocket_request")?, *library.get("hocket_run")?);
            Ok(Self { request, run, _library: library })
        };
        open().map_err(|error: libloading::Error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            PyImportError::new_err(format!("cannot load {}: {cause}", path.display()))
        })
    }

    /// Sends a request as JSON, and returns the answer as JSON.
    fn request(&self, python: Python, request: &str) -> Option<String> {
        // SAFETY: the reply is valid during the call.
        python.detach(|| answer_of(|reply| unsafe { (self.request)(Text::new(request), reply) }))
    }

    /// Makes a call, and returns its error as JSON if it fails.
    #[expect(clippy::too_many_arguments, reason = "Python passes them faster than an object")]
    fn run(
        &self,
        python: Python,
        communicator: u64,
        subject: &str,
        operator: &str,
        root: u32,
        input: Elements,
        output: Elements,
        stream: usize,
        row: usize,
        names: Vec<(String, Value)>,
    ) -> Option<String> {
        let ([input, output], names) =
            ([input, output].map(array), Vec::from_iter(names.iter().map(named)));
        let (subject, operator) = (Text::new(subject), Text::new(operator));
        let call = Call {
            communicator,
            subject,
            operator,
            root,
            input,
            output,
            row,
            named: Names::new(&names),
            stream,
        };
        // SAFETY: the package has checked the arrays, and keeps them alive.
        python.detach(|| answer_of(|reply| unsafe { (self.run)(&call, reply) }))
    }
}

#[pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use super::Engine;
    #[pymodule_export]
    use super::dlpack::{Exported, read_capsule};
}
