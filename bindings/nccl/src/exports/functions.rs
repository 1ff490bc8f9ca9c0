//! Binds the device functions that `hocket compile --emit device` writes. NCCL has no such call.

use std::ffi::{c_char, c_int, c_uint, c_void};

use hocket_engine::{Algorithm, Call, DataType, Operator, registry};
use hocket_plan::abi::{BoundCall, DIGEST};
use hocket_runtime::interop::Caller;

use super::buffer;
use crate::abi::{Out, place, string};
use crate::comm::{Comm, Handle, Running};
use crate::failure::{Code, Outcome, invalid, misuse};
use crate::reporting::guard;

/// `hocketFunction`.
#[repr(C)]
struct Function {
    abi: *const c_char,
    data_type: *const c_char,
    operator: *const c_char,
    schedule: *const c_char,
    uses_nvls: c_int,
}

impl Function {
    /// # Safety
    /// The structure is from a header that some release has written.
    unsafe fn read(&self) -> Outcome<(Algorithm, DataType, Operator)> {
        // SAFETY: the caller's promise. Every release starts with the version of the kernel ABI.
        let text = |field| unsafe { string(field) }.unwrap_or_default();
        if text(self.abi) != DIGEST {
            return misuse(format!(
                "the device function is from Hocket {}, but the library is {DIGEST}; run `hocket \
                 compile --emit device` again",
                text(self.abi)
            ));
        }
        let (Ok(data_type), Ok(operator)) =
            (text(self.data_type).parse(), text(self.operator).parse())
        else {
            return invalid("the device function's header has been changed");
        };
        let algorithm = Algorithm::parse_schedule("the device function", &text(self.schedule))?;
        Ok((algorithm, data_type, operator))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hocketBind(
    function: Option<&Function>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    blocks: c_uint,
    slice: usize,
    comm: Handle,
    call: Out<BoundCall>,
) -> Code {
    let bind = || {
        let Some(function) = function else { return invalid("function is null") };
        // SAFETY: the caller's promise.
        let (comm, (algorithm, data_type, operator)) =
            unsafe { (Comm::ready(comm)?, function.read()?) };
        comm.check_not_revoked()?;
        let collective = algorithm.fixed_collective().expect("it is a schedule").clone();
        let (call, key, _context) =
            (place(call, "call")?, registry::add(algorithm), Caller::note());
        let side = |start: *const c_void, parts, name| {
            (!start.is_null()).then(|| buffer(start, count, parts, data_type, name)).transpose()
        };
        let buffers = [
            side(input, collective.input_parts(), "input")?,
            side(output, collective.output_parts(), "output")?,
        ];
        let own = Call::algorithm(&key).operator(operator).root(collective.root());
        let bound = comm.with(|Running { communicator, memory, has_functions, .. }| {
            let views = buffers.map(|bytes| Some(memory.plain(bytes?, data_type)));
            let bound = communicator.bind(&own, views, blocks, slice)?;
            *has_functions = true;
            Ok(bound)
        })?;
        if function.uses_nvls != 0 && bound.work.uses_multicast == 0 {
            return misuse("the communicator has no NVLS; compile the function without --nvls");
        }
        Ok(_ = call.write(bound))
    };
    guard("hocketBind", bind).map_or_else(|code| code, Code::from)
}
