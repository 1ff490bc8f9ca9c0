//! Compiling and loading kernels.
//!
//! Loading a module waits for every kernel that the process is running on the GPU, and no thread
//! can launch in the meantime. If one of those kernels is a call that waits for a peer, the job may
//! deadlock. So the general kernel is loaded when a GPU's first communicator is created. The
//! general kernel then runs in place of each specialised kernel, until a moment when all calls have
//! ended and the specialised kernel can be loaded safely.
//!
//! Unloading a module never frees all the memory that the driver took to load it. So the process's
//! communicators share the loaded modules, which stay until the last communicator is gone.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{CUfunction_attribute::*, CUjitInputType};
use hocket_plan::abi::{KernelKind, KernelSpec, Posting, TMA_SHARED_BYTES, entry_point};
use rustc_hash::FxHashMap;
use strum::EnumCount;

use super::background;
use super::call_streams::CallStreams;
use super::driver::{Cleanup, Context, cuda, output, report, with_relaxed_capture};
use super::tracker::CallTracker;
use crate::device::memory::Owner;
use crate::error::{Error, Result, usage};
use crate::programs::{Kernels, Programs};

const LONGEST_WAIT_TO_LOAD: Duration = Duration::from_secs(600);

/// All the modules that the ranks of a process have requested on one GPU.
pub struct Modules {
    tracker: Arc<CallTracker>,
    by_spec: Mutex<FxHashMap<KernelSpec, Arc<Module>>>,
    /// The general kernel for each [`Posting`].
    general: [OnceLock<Entries>; Posting::COUNT],
    /// The modules that have been compiled but not yet loaded. `has_compiled` says whether there
    /// are any, without taking the lock.
    compiled: Mutex<Vec<Arc<Module>>>,
    has_compiled: AtomicBool,
}

struct Module {
    spec: KernelSpec,
    context: Arc<Context>,
    /// The lock is held while the module is being compiled.
    stage: Mutex<Stage>,
    entries: OnceLock<Entries>,
}

enum Stage {
    Wanted,
    Compiled(Vec<u8>),
    Loaded { _owner: Cleanup },
}

/// The entry points of a loaded module.
#[derive(Clone, Copy)]
pub struct Entries {
    /// The `CUfunction` for any call, and the `CUfunction` for aligned calls.
    pub functions: [usize; 2],
    /// The bytes of dynamic shared memory that the function for aligned calls needs.
    pub shared_bytes: u32,
    /// The bytes of parameters that the driver reads.
    pub parameter_bytes: u32,
}

/// A kernel that can be launched. Until its module is loaded, the general kernel runs in its place.
pub struct Kernel {
    module: Arc<Module>,
    programs: Arc<dyn Programs>,
    _owner: Owner,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Module {
    /// Compiles the module, unless that has been done. Returns whether this call compiled it.
    fn compile(&self, programs: &dyn Programs) -> Result<bool> {
        let mut stage = lock(&self.stage);
        if !matches!(*stage, Stage::Wanted) {
            return Ok(false);
        }
        let ptx = programs.gpu_kernel(&self.spec, self.context.capability)?;
        self.context.bind()?;
        *stage = Stage::Compiled(with_relaxed_capture(|| assemble(ptx))?);
        Ok(true)
    }

    fn load(&self) -> Result<Entries> {
        let mut stage = lock(&self.stage);
        let Stage::Compiled(image) = &*stage else {
            return Ok(*self.entries.get().expect("it was compiled, so it has been loaded"));
        };
        let (context, uses_tma) = (self.context.clone(), self.spec.uses_tma);
        let shared_bytes = if uses_tma { TMA_SHARED_BYTES } else { 0 };
        context.bind()?;
        // SAFETY: the driver made the image, and the module is unloaded once, when its last user is
        // gone.
        unsafe {
            let module =
                output(|module| cuda!(cuModuleLoadData(module, image.as_ptr().cast())))? as usize;
            let unload = move || context.bind().and_then(|()| cuda!(cuModuleUnload(module as _)));
            let owner = Cleanup::new(unload);
            let function = |is_aligned| {
                let name =
                    CString::new(entry_point(is_aligned)).expect("the name has no zero byte");
                let function = output(|function| {
                    cuda!(cuModuleGetFunction(function, module as _, name.as_ptr()))
                })?;
                let limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                cuda!(cuFuncSetAttribute(function, limit, shared_bytes as i32))?;
                // Querying an attribute completes CUDA's lazy loading of the function, which would
                // otherwise happen at the first launch.
                let registers = CU_FUNC_ATTRIBUTE_NUM_REGS;
                let registers =
                    output(|count| cuda!(cuFuncGetAttribute(count, registers, function)))?;
                tracing::debug!(kind = ?self.spec.kind, registers, is_aligned, "loaded a kernel");
                Ok::<_, Error>(function as usize)
            };
            let entries = Entries {
                functions: [function(false)?, function(true)?],
                shared_bytes,
                parameter_bytes: self.spec.parameter_bytes(),
            };
            *stage = Stage::Loaded { _owner: owner };
            Ok(*self.entries.get_or_init(|| entries))
        }
    }
}

/// Compiles PTX to machine code for the GPU of the current context. Unlike loading a module, this
/// does not wait for any kernel.
fn assemble(ptx: Vec<u8>) -> Result<Vec<u8>> {
    let ptx = CString::new(ptx).map_err(|_| Error::System("a kernel's PTX is not text".into()))?;
    let (text, kind) = (ptx.as_bytes_with_nul(), CUjitInputType::CU_JIT_INPUT_PTX);
    // SAFETY: the driver only reads the text, and the image is copied before the linker is
    // destroyed.
    unsafe {
        let linker = output(|it| cuda!(cuLinkCreate_v2(0, null_mut(), null_mut(), it)))? as usize;
        let _owner = Cleanup::new(move || cuda!(cuLinkDestroy(linker as _)));
        let (start, bytes, name) = (text.as_ptr() as _, text.len(), c"hocket".as_ptr());
        cuda!(cuLinkAddData_v2(linker as _, kind, start, bytes, name, 0, null_mut(), null_mut()))?;
        let (mut image, mut bytes) = (null_mut(), 0);
        cuda!(cuLinkComplete(linker as _, &mut image, &mut bytes))?;
        Ok(std::slice::from_raw_parts(image.cast::<u8>(), bytes).to_vec())
    }
}

impl Modules {
    pub fn new(tracker: Arc<CallTracker>) -> Self {
        let (by_spec, general, compiled, has_compiled) = Default::default();
        Self { tracker, by_spec, general, compiled, has_compiled }
    }

    fn compile(&self, module: &Arc<Module>, programs: &dyn Programs) -> Result<()> {
        if module.compile(programs)? {
            let mut compiled = lock(&self.compiled);
            compiled.push(module.clone());
            self.has_compiled.store(true, Relaxed);
        }
        Ok(())
    }

    /// The entry points to launch for `kernel`. These are the kernel's own if its module is loaded,
    /// and otherwise the general kernel's.
    pub fn entries(&self, kernel: &Kernel) -> Entries {
        let general = &self.general[kernel.module.spec.posting as usize];
        let entries = kernel.module.entries.get().or(general.get());
        *entries.expect("a communicator loads the general kernel when it is made")
    }

    /// Gets a kernel ready to be launched. The kernel keeps `owner` alive.
    pub fn kernel(
        self: &Arc<Self>,
        programs: &Arc<dyn Programs>,
        spec: &KernelSpec,
        when: Kernels,
        owner: Owner,
    ) -> Result<Kernel> {
        let new = || Module {
            spec: spec.clone(),
            context: self.tracker.context().clone(),
            stage: Stage::Wanted.into(),
            entries: OnceLock::new(),
        };
        let (modules, programs) = (self, programs.clone());
        let module =
            lock(&modules.by_spec).entry(spec.clone()).or_insert_with(|| new().into()).clone();
        if spec.kind != KernelKind::Specialised && !spec.is_awaited() {
            module.compile(&*programs)?;
            let entries = with_relaxed_capture(|| module.load())?;
            if spec.kind == KernelKind::General {
                modules.general[spec.posting as usize].get_or_init(|| entries);
            }
        } else if when != Kernels::Background || spec.is_awaited() {
            modules.compile(&module, &*programs)?;
        } else if module.entries.get().is_none() {
            let (modules, module, programs) =
                (Arc::downgrade(modules), Arc::downgrade(&module), programs.clone());
            background::add(move || {
                if let Some((modules, module)) = modules.upgrade().zip(module.upgrade()) {
                    report(modules.compile(&module, &*programs));
                }
            });
        }
        Ok(Kernel { module, programs, _owner: owner })
    }

    /// Tries to load the kernel's module before a launch, so that the general kernel is not needed.
    pub fn prepare_launch(&self, kernel: &Kernel, caller: &CallStreams) -> Result<()> {
        // A graph replays the kernel that it captured, so during a capture it is worth waiting for
        // the specialised kernel to be compiled.
        if kernel.module.entries.get().is_none() && caller.is_borrowed_capture() {
            report(self.compile(&kernel.module, &*kernel.programs));
        }
        self.load_if_idle(caller);
        // If the general kernel is no substitute, the first call waits for earlier calls.
        let mut start = None;
        while kernel.module.spec.is_awaited() && kernel.module.entries.get().is_none() {
            if start.get_or_insert_with(Instant::now).elapsed() > LONGEST_WAIT_TO_LOAD {
                return usage(
                    "the first call of a collective with types, formulas or a routing has to \
                     wait until this process's \
                     earlier calls on the GPU have ended, and they do not end",
                );
            }
            std::thread::sleep(Duration::from_micros(100));
            self.load_if_idle(caller);
        }
        Ok(())
    }

    pub fn ranks(&self) -> u32 {
        self.tracker.ranks()
    }

    /// Loads the modules that have been compiled, but only if this process has no unfinished call
    /// on the GPU.
    pub fn load_if_idle(&self, caller: &CallStreams) {
        if !self.has_compiled.load(Relaxed) {
            return;
        }
        let Some(_no_launches) = self.tracker.block_launches(Some(caller)) else {
            return;
        };
        let mut compiled = lock(&self.compiled);
        self.has_compiled.store(false, Relaxed);
        for module in compiled.drain(..) {
            report(with_relaxed_capture(|| module.load().map(drop)));
        }
    }
}
