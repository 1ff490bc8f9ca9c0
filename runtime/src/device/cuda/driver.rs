//! The CUDA driver, loaded at run time, and the contexts of its GPUs.

use hocket_plan::Capability;
use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard, Weak};

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::{DriverError, sys};

use crate::device::profile::PciAddress;
use crate::error::{Error, Result, usage};

/// The oldest version of CUDA that has all the functions that Hocket calls, in the format of
/// `cuDriverGetVersion`.
const OLDEST_VERSION: i32 = 12_030;

/// Calls a function of the driver. If the call fails, the error names the function.
macro_rules! cuda {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::device::cuda::driver::check(
            stringify!($function),
            cudarc::driver::sys::$function($($argument),*),
        )
    };
}
pub(super) use cuda;

pub fn check(function: &str, result: sys::CUresult) -> Result<()> {
    result.result().map_err(|error: DriverError| {
        let cause = error.error_string().map_or("an unknown error".into(), CStr::to_string_lossy);
        match result {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Error::OutOfMemory(format!("the GPU is out of memory, in {function}"))
            }
            _ => Error::System(format!("{function} failed: {cause}")),
        }
    })
}

/// Returns the value that a driver function writes through an output pointer.
///
/// # Safety
/// If `call` succeeds, it has initialised the value behind the pointer that it was given.
pub unsafe fn output<T>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    call(value.as_mut_ptr())?;
    // SAFETY: the caller's promise.
    Ok(unsafe { value.assume_init() })
}

/// The number of visible GPUs, which is never zero.
pub fn gpu_count() -> Result<u32> {
    start_driver(false)
}

/// Starts the driver, if that has not been done, and counts the GPUs.
pub fn start_driver(is_only_rank: bool) -> Result<u32> {
    // With CUDA's default of 8 hardware queues, the streams of two ranks can share a queue and wait
    // for each other forever. But MPS has only about a hundred queues for all its processes, so a
    // process with one rank keeps the default.
    start(Some(if is_only_rank { "8" } else { "32" }))
}

/// Starts the driver, if that has not been done, and counts the GPUs. `queues` is the number of
/// hardware queues to ask for, unless the environment already sets that number.
pub fn start(queues: Option<&str>) -> Result<u32> {
    const QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
    static COUNT: OnceLock<Result<u32>> = OnceLock::new();
    // SAFETY: the driver is called only after its library has been found. Rust serialises its own
    // uses of the environment. `docs/runtime.md` tells programs that read the environment in other
    // ways to set the variable themselves.
    let start = || unsafe {
        if !sys::is_culib_present() {
            return Err(Error::Usage("there is no GPU: NVIDIA's driver is not installed".into()));
        }
        if let Some(queues) = queues.filter(|_| std::env::var_os(QUEUES).is_none()) {
            std::env::set_var(QUEUES, queues);
        }
        cuda!(cuInit(0)).map_err(|error| Error::Usage(format!("there is no GPU: {error}")))?;
        Ok(output(|count| cuda!(cuDeviceGetCount(count)))? as u32)
    };
    COUNT.get_or_init(start).clone()
}

fn check_version(version: i32) -> Result<()> {
    if version >= OLDEST_VERSION {
        return Ok(());
    }
    let [found, needed] =
        [version, OLDEST_VERSION].map(|it| format!("{}.{}", it / 1000, it % 1000 / 10));
    usage(format!(
        "NVIDIA's driver is for CUDA {found}, and Hocket needs one for CUDA {needed} or later \
         (version 545)"
    ))
}

/// A GPU's primary context, which is the one that the CUDA runtime and PyTorch use, or its
/// [separate](Self::separate) one.
#[derive(Debug)]
pub struct Context {
    pub device: sys::CUdevice,
    pub ordinal: u32,
    pub capability: Capability,
    /// A thread holds the read lock while it queues a call. Taking the write lock therefore blocks
    /// all launches on this GPU.
    pub launches: RwLock<()>,
    raw: sys::CUcontext,
    is_primary: bool,
    separate: Mutex<Weak<Self>>,
}

// SAFETY: any thread may use a context.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    pub fn open(ordinal: u32) -> Result<Self> {
        // SAFETY: the driver is initialised, and it writes the version, the device and the context.
        let mut context = unsafe {
            check_version(output(|version| cuda!(cuDriverGetVersion(version)))?)?;
            let device = output(|device| cuda!(cuDeviceGet(device, ordinal as i32)))?;
            let raw = output(|raw| cuda!(cuDevicePrimaryCtxRetain(raw, device)))?;
            let (capability, (launches, separate)) = (0.into(), Default::default());
            Self { device, ordinal, capability, launches, raw, is_primary: true, separate }
        };
        context.capability = Capability::new(
            context.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            context.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        );
        Ok(context)
    }

    /// Another context on the same GPU, which has hardware queues of its own. It takes about 260
    /// MiB of the GPU's memory, so all its users share it.
    pub fn separate(&self) -> Result<Arc<Self>> {
        let mut known = self.separate.lock().expect("nothing panics under it");
        if let Some(context) = known.upgrade() {
            return Ok(context);
        }
        // SAFETY: the driver writes the context and makes it current, which popping undoes.
        let context = unsafe {
            let raw = output(|raw| cuda!(cuCtxCreate_v2(raw, 0, self.device)))?;
            let (launches, separate) = Default::default();
            let context = Arc::new(Self { launches, raw, is_primary: false, separate, ..*self });
            // None of the program's kernels runs there, so no thread needs a stack.
            let limited = cuda!(cuCtxSetLimit(sys::CUlimit::CU_LIMIT_STACK_SIZE, 0));
            output(|raw| cuda!(cuCtxPopCurrent_v2(raw))).and(limited).map(|()| context)
        }?;
        *known = Arc::downgrade(&context);
        Ok(context)
    }

    /// Makes this context current on the calling thread.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained.
        unsafe { cuda!(cuCtxSetCurrent(self.raw)) }
    }

    pub fn launch_lock(&self) -> RwLockReadGuard<'_, ()> {
        self.launches.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn attribute(&self, attribute: sys::CUdevice_attribute) -> Result<u32> {
        // SAFETY: the driver writes the value.
        unsafe {
            output(|value| cuda!(cuDeviceGetAttribute(value, attribute, self.device)))
                .map(|value| value as u32)
        }
    }

    /// Whether the GPU has a feature. An attribute that the driver does not know counts as absent.
    pub fn has(&self, attribute: sys::CUdevice_attribute) -> bool {
        self.attribute(attribute).is_ok_and(|value| value != 0)
    }

    pub fn uuid(&self) -> Result<u128> {
        uuid_of(self.device)
    }

    /// The UUIDs of the visible GPUs to which this GPU has no peer access.
    pub fn unreachable(&self) -> Result<Vec<u128>> {
        let mut uuids = Vec::new();
        for ordinal in (0..gpu_count()?).filter(|&other| other != self.ordinal) {
            // SAFETY: the driver writes the device and the answer.
            unsafe {
                let peer = output(|peer| cuda!(cuDeviceGet(peer, ordinal as i32)))?;
                if output(|has| cuda!(cuDeviceCanAccessPeer(has, self.device, peer)))? == 0 {
                    uuids.push(uuid_of(peer)?);
                }
            }
        }
        Ok(uuids)
    }

    pub fn address(&self) -> Result<PciAddress> {
        Ok(PciAddress {
            domain: self.attribute(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
            bus: self.attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
            device: self.attribute(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
        })
    }

    pub fn name(&self) -> Result<String> {
        let mut name = [0_u8; 256];
        // SAFETY: the driver writes no more than the length that it is given.
        unsafe {
            cuda!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, self.device))
        }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    pub fn location(&self) -> sys::CUmemLocation {
        sys::CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: self.device,
        }
    }
}

fn uuid_of(device: sys::CUdevice) -> Result<u128> {
    // SAFETY: the driver writes the UUID.
    let uuid = unsafe { output(|uuid| cuda!(cuDeviceGetUuid_v2(uuid, device))) }?;
    Ok(u128::from_be_bytes(bytemuck::cast(uuid.bytes)))
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this undoes what `open` or `separate` has done.
        report(unsafe {
            match self.is_primary {
                true => cuda!(cuDevicePrimaryCtxRelease_v2(self.device)),
                false => cuda!(cuCtxDestroy_v2(self.raw)),
            }
        });
    }
}

/// Runs `set_up` in the relaxed stream capture mode, so that it may call the driver even while this
/// thread is capturing a graph.
pub fn with_relaxed_capture<T>(set_up: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: this swaps a setting of the thread, and then swaps it back.
    let mut swap = || unsafe { cuda!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
    swap()?;
    let result = set_up();
    swap().and(result)
}

/// Logs a failure to clean up, which no caller could act on.
pub fn report(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!("{error}");
    }
}

/// Runs its action when dropped.
pub struct Cleanup(Option<Box<dyn FnOnce() -> Result<()> + Send + Sync>>);

impl Cleanup {
    pub fn new(action: impl FnOnce() -> Result<()> + Send + Sync + 'static) -> Self {
        Self(Some(Box::new(action)))
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        report(self.0.take().map_or(Ok(()), |action| action()));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_old_driver_is_refused_by_name() {
        let error = super::check_version(12_020).unwrap_err().to_string();
        assert!(error.contains("is for CUDA 12.2, and Hocket needs one for CUDA 12.3"), "{error}");
        assert!(super::check_version(12_030).is_ok());
    }
}
