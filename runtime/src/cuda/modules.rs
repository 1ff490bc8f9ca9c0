//! Loading kernels. A load waits for every kernel that the process is running on the GPU, and the
//! driver never frees all that it took. So the process's communicators share what has been loaded,
//! until the last is gone.

use std::collections::hash_map::Entry;
use std::ffi::CString;
use std::sync::Mutex;

use cudarc::driver::sys::CUfunction_attribute::*;
use hocket_plan::abi::entry_point;
use rustc_hash::FxHashMap;

use super::Gpu;
use super::driver::{Cleanup, cuda, output};
use crate::device::Kernel;
use crate::error::{Error, Result};

/// A GPU's modules, by the hash of their text.
#[derive(Default)]
pub struct Modules(Mutex<FxHashMap<blake3::Hash, Module>>);

struct Module {
    entries: [usize; 2],
    _owner: Cleanup,
}

impl Gpu {
    pub(super) fn load_module(&self, ptx: Vec<u8>, shared_bytes: u32) -> Result<Kernel> {
        let (name, modules) = (blake3::hash(&ptx), &self.modules.0);
        let mut modules = modules.lock().expect("nothing panics under it");
        let module = match modules.entry(name) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(self.load_anew(ptx, shared_bytes)?),
        };
        Ok(Kernel { entries: module.entries, shared_bytes, _owner: self.graveyard.clone() })
    }

    fn load_anew(&self, ptx: Vec<u8>, shared_bytes: u32) -> Result<Module> {
        let ptx =
            CString::new(ptx).map_err(|_| Error::System("a kernel's PTX is not text".into()))?;
        self.stream.bind()?;
        // SAFETY: the text ends in a zero, and the module is unloaded once, when its last user is
        // gone.
        unsafe {
            let module =
                output(|module| cuda!(cuModuleLoadData(module, ptx.as_ptr().cast())))? as usize;
            let context = self.context.clone();
            let unload = move || context.bind().and_then(|()| cuda!(cuModuleUnload(module as _)));
            let owner = Cleanup::new(unload);
            let entry = |is_aligned| {
                let name =
                    CString::new(entry_point(is_aligned)).expect("the name has no zero byte");
                let function = output(|function| {
                    cuda!(cuModuleGetFunction(function, module as _, name.as_ptr()))
                })?;
                let limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                cuda!(cuFuncSetAttribute(function, limit, shared_bytes as i32))?;
                // Asking this finishes a lazy load, which would otherwise happen at the first
                // launch.
                let registers = CU_FUNC_ATTRIBUTE_NUM_REGS;
                let registers =
                    output(|count| cuda!(cuFuncGetAttribute(count, registers, function)))?;
                tracing::debug!(registers, is_aligned, "loaded a kernel");
                Ok::<_, Error>(function as usize)
            };
            Ok(Module { entries: [entry(false)?, entry(true)?], _owner: owner })
        }
    }
}
