//! Finds a plugin's library by NCCL's rules, and its newest table.

use std::ffi::{CStr, c_char};
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::RangeInclusive;

use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

/// Why a plugin cannot be used. The text names the plugin.
#[derive(Clone, Debug)]
pub enum Error {
    /// There is no such library.
    Missing(String),
    /// The library cannot be loaded, has no table that Hocket knows, or has reported an error.
    Failed(String),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Missing(text) | Self::Failed(text)) = self;
        f.write_str(text)
    }
}

/// A library that has been loaded.
pub struct Library {
    /// The name by which it was found.
    pub file: String,
    library: ManuallyDrop<unix::Library>,
}

impl Library {
    /// Loads a plugin of a `kind` such as `net`. The `name` is that of a file, or a short one such
    /// as `ofi` for `libnccl-net-ofi.so`. An empty name stands for `libnccl-net.so`.
    pub fn open(kind: &str, name: &str) -> Result<Self, Error> {
        let is_file = name.contains('/') || name.starts_with("lib") && name.ends_with(".so");
        let files = match name {
            "" => vec![format!("libnccl-{kind}.so")],
            _ if is_file => vec![name.into()],
            _ => vec![name.into(), format!("libnccl-{kind}-{name}.so")],
        };
        let mut error = Error::Missing(format!("{} is not found", files.join(" or ")));
        for file in files {
            // SAFETY: the user or the site has provided this library as a plugin.
            match unsafe { unix::Library::open(Some(&file), RTLD_NOW | RTLD_LOCAL) } {
                Ok(library) => return Ok(Self { file, library: ManuallyDrop::new(library) }),
                Err(why) => {
                    let why = std::error::Error::source(&why).unwrap_or(&why).to_string();
                    // The loader starts its message with the file that it has not found.
                    if !(why.starts_with(&format!("{file}: ")) && why.contains("No such file")) {
                        error = Error::Failed(format!("{file} cannot be loaded: {why}"));
                    }
                }
            }
        }
        Err(error)
    }

    /// Returns the newest table whose symbol is `prefix` and one of the `versions`, with that
    /// version.
    ///
    /// # Safety
    /// Each such symbol starts with a `T`.
    pub(crate) unsafe fn table<T: Copy>(
        &self,
        prefix: &str,
        versions: RangeInclusive<u32>,
    ) -> Result<(T, u32), Error> {
        let find = |version| {
            // SAFETY: only the symbol's address is taken.
            let symbol = unsafe { self.library.get::<*const T>(format!("{prefix}{version}")) };
            symbol.ok().map(|symbol| (*symbol, version))
        };
        let (file, oldest, newest) = (&self.file, *versions.start(), *versions.end());
        // SAFETY: the caller's promise.
        let read = |(address, version): (*const T, u32)| (unsafe { *address }, version);
        versions.rev().find_map(find).map(read).ok_or_else(|| {
            let has = match (1..oldest).rev().chain(newest + 1..newest + 20).find_map(find) {
                Some((_, version)) if version < oldest => {
                    format!("is too old, with version {version}")
                }
                Some((_, version)) => format!("is too new, with version {version}"),
                None => "is not such a plugin".into(),
            };
            Error::Failed(format!(
                "{file} {has}: Hocket needs {prefix}{oldest} to {prefix}{newest}"
            ))
        })
    }
}

/// # Safety
/// `start` is null, or points to a string.
pub unsafe fn text(start: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let given = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) });
    given.unwrap_or_default().to_string_lossy().into()
}
