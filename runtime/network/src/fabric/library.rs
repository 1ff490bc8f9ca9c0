//! Loads libfabric and wraps its C interface. The library exports only a few functions. All the
//! others are reached through tables of function pointers in its objects.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use crate::{Error, Result};

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks, reason = "generated")]
pub mod sys {
    pub use libc::iovec;
    include!(concat!(env!("OUT_DIR"), "/libfabric.rs"));
}

use sys::{fi_fabric_attr, fi_info, fid_fabric};

/// The range of API versions that Hocket asks for. It uses the newest that the library has, because
/// before 1.18 the early EFA devices only emulate RDMA, and before 1.20 there is no dma-buf.
const OLDEST_API: u32 = 1 << 16 | 17;
const NEWEST_API: u32 = 1 << 16 | 20;

type Text = *const c_char;

pub struct Library {
    pub api_version: u32,
    pub getinfo:
        unsafe extern "C" fn(u32, Text, Text, u64, *const fi_info, *mut *mut fi_info) -> c_int,
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> Text,
    _loaded: libloading::Library,
}

impl Library {
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: LazyLock<Result<Library>> = LazyLock::new(|| {
            allow_forks();
            keeping_signal_handlers(Library::load).map_err(|error| {
                let cause = std::error::Error::source(&error).unwrap_or(&error);
                Error::Absent(format!("cannot load libfabric (install 1.17 or later): {cause}"))
            })
        });
        LIBRARY.as_ref().map_err(Clone::clone)
    }

    fn load() -> std::result::Result<Self, libloading::Error> {
        // SAFETY: the types are those in fabric.h, and the library stays loaded beside them.
        unsafe {
            let loaded = libloading::Library::new("libfabric.so.1")?;
            let version: unsafe extern "C" fn() -> u32 = *loaded.get("fi_version")?;
            Ok(Self {
                api_version: version().clamp(OLDEST_API, NEWEST_API),
                getinfo: *loaded.get("fi_getinfo")?,
                dupinfo: *loaded.get("fi_dupinfo")?,
                freeinfo: *loaded.get("fi_freeinfo")?,
                fabric: *loaded.get("fi_fabric")?,
                strerror: *loaded.get("fi_strerror")?,
                _loaded: loaded,
            })
        }
    }

    pub fn takes_dma_bufs(&self) -> bool {
        self.api_version == NEWEST_API
    }

    pub fn describe(&self, code: c_int) -> String {
        // SAFETY: `fi_strerror` returns a static string for every code.
        unsafe { text((self.strerror)(code.saturating_abs())) }
    }

    /// Turns a negative status into an error that says what could not be done.
    pub fn check(&self, doing: &str, status: c_int) -> Result<()> {
        if status < 0 {
            let why = self.describe(status);
            return Err(Error::System(format!("libfabric cannot {doing}: {why}")));
        }
        Ok(())
    }

    /// Calls `open`, which writes a new object through its argument, and takes ownership of it.
    pub fn open<T>(
        &self,
        doing: &str,
        open: impl FnOnce(*mut *mut T) -> c_int,
    ) -> Result<Object<T>> {
        let mut object = null_mut();
        self.check(doing, open(&raw mut object))?;
        Ok(Object(object))
    }
}

/// Makes it safe for the process to fork, as a data loader does.
///
/// Before Linux 5.13 or rdma-core 35, the EFA provider aborts the process at its first fork unless
/// `FI_EFA_FORK_SAFE` was set when the provider started. The provider also aborts if that variable
/// is combined with a request for huge pages, so in that case it is left unset.
fn allow_forks() {
    const FORK_SAFE: &str = "FI_EFA_FORK_SAFE";
    let is_off = |value: &str| ["0", "off", "no", "false"].contains(&&*value.to_lowercase());
    let has_huge_pages = std::env::var("FI_EFA_USE_HUGE_PAGE").is_ok_and(|it| !is_off(&it));
    if std::env::var_os(FORK_SAFE).is_none() && !has_huge_pages {
        // SAFETY: Rust locks its own accesses to the environment. `docs/clusters.md` tells programs
        // whose other threads read the environment from C to set the variable themselves.
        unsafe { std::env::set_var(FORK_SAFE, "1") };
    }
}

/// Runs `load` and then restores the signal handlers. Debian's libfabric loads the PSM library,
/// which installs its own handlers for these signals.
fn keeping_signal_handlers<T>(load: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};
    let saved = [SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM].map(|signal| {
        let mut action = MaybeUninit::zeroed();
        // SAFETY: this only reads the action of a valid signal.
        unsafe { libc::sigaction(signal, null(), action.as_mut_ptr()) };
        (signal, action)
    });
    let loaded = load();
    for (signal, action) in saved {
        // SAFETY: this restores the action that was read for the same signal above.
        unsafe { libc::sigaction(signal, action.as_ptr(), null_mut()) };
    }
    loaded
}

/// # Safety
/// `pointer` is null or a C string.
pub unsafe fn text(pointer: Text) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller guarantees that a non-null pointer is a C string.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
}

/// Calls a function from one of an object's tables, as the inline functions in libfabric's headers
/// do.
macro_rules! call {
    ($object:expr, $table:ident.$entry:ident($($argument:expr),*)) => {{
        let object = $object;
        match (*(*object).$table).$entry {
            Some(entry) => entry(object.cast(), $($argument),*),
            None => -libc::ENOSYS as _,
        }
    }};
}
pub(super) use call;

/// An open libfabric object, which is closed when this is dropped. Every type `T` starts with a
/// `fid`.
pub struct Object<T>(*mut T);

impl<T> Object<T> {
    pub fn raw(&self) -> *mut T {
        self.0
    }

    pub fn fid(&self) -> *mut sys::fid {
        self.0.cast()
    }

    pub fn bind<U>(&self, other: &Object<U>, flags: u32) -> c_int {
        // SAFETY: both objects are open.
        unsafe { call!(self.fid(), ops.bind(other.fid(), flags.into())) }
    }

    pub fn enable(&self) -> c_int {
        // SAFETY: the object is open, and this command takes no argument.
        unsafe { call!(self.fid(), ops.control(sys::FI_ENABLE as c_int, null_mut())) }
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and is not used again.
        let status = unsafe { call!(self.fid(), ops.close()) };
        if status < 0 {
            tracing::warn!(status, "libfabric cannot close a {}", std::any::type_name::<T>());
        }
    }
}
