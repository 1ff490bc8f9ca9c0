//! The types of `nccl.h`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;

use hocket_engine::{DataType, Operator};

use crate::failure::{Outcome, invalid};

/// The NCCL release whose interface this library implements, which is 2.32.7.
pub const VERSION: c_int = 23207;
pub const MAGIC: u32 = 0xcafe_beef;
pub const SIMULATION_MAGIC: u32 = 0x7468_5283;

pub const NO_COLOUR: c_int = -1;
pub const SHRINK_ABORT: c_int = 1;
pub const SUSPEND_MEMORY: c_int = 1;
pub const SYMMETRIC_WINDOW: c_int = 1;
pub const ZERO_BLOCKS_POLICY: c_int = 2;
pub const SCALAR_ON_DEVICE: c_int = 0;
pub const SCALAR_ON_HOST: c_int = 1;
/// `cudaStreamPerThread`.
pub const STREAM_OF_THREAD: usize = 2;

/// The built-in values of `ncclRedOp_t`, in order. The operators that a program creates get the
/// numbers that follow.
pub const OPERATORS: [Operator; 5] =
    [Operator::Sum, Operator::Prod, Operator::Max, Operator::Min, Operator::Avg];

/// Converts an `ncclDataType_t`.
pub fn data_type(number: c_int) -> Outcome<DataType> {
    let found = DataType::OF_NCCL.get(number as usize).copied();
    found.map_or_else(|| invalid(format!("there is no data type {number}")), Ok)
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// An `int` that may be `NCCL_CONFIG_UNDEF_INT`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Optional(c_int);

impl Optional {
    const UNSET: Self = Self(c_int::MIN);

    pub fn get(self) -> Option<c_int> {
        (self.0 != c_int::MIN).then_some(self.0)
    }
}

/// The first fields of every NCCL structure that gains fields from release to release.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Header {
    pub size: usize,
    magic: u32,
    pub version: u32,
}

impl Header {
    const NONE: Self = Self { size: 0, magic: 0, version: 0 };

    /// Returns the size of the caller's structure. This fails if the structure was not initialised
    /// with the macro called `name`.
    ///
    /// # Safety
    /// `start` points to a header.
    pub unsafe fn size_at<T>(start: *const T, magic: u32, name: &str) -> Outcome<usize> {
        // SAFETY: the caller's promise.
        match unsafe { start.cast::<Self>().as_ref() } {
            Some(header) if header.magic == magic && header.size >= size_of::<Self>() => {
                Ok(header.size)
            }
            _ => invalid(format!("the structure was not set to {name}")),
        }
    }
}

/// Copies the caller's structure. If the caller was built for an older release of NCCL, the fields
/// that its structure lacks are taken from `unset`.
///
/// # Safety
/// `given` is null, or points to as many bytes as its header says. Any bytes make a valid `T`.
unsafe fn read<T: Copy>(given: *const T, unset: T, name: &str) -> Outcome<Option<T>> {
    if given.is_null() {
        return Ok(None);
    }
    let mut own = MaybeUninit::new(unset);
    // SAFETY: the caller's promise.
    unsafe {
        let size = Header::size_at(given, MAGIC, name)?.min(size_of::<T>());
        own.as_mut_ptr().cast::<u8>().copy_from(given.cast(), size);
        Ok(Some(own.assume_init()))
    }
}

/// `ncclConfig_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Config {
    header: Header,
    pub blocking: Optional,
    pub cluster: Optional,
    pub min_blocks: Optional,
    pub max_blocks: Optional,
    pub network: *const c_char,
    split_share: Optional,
    pub traffic_class: Optional,
    pub name: *const c_char,
    collnet: Optional,
    pub policy: Optional,
    from_shrink_share: [Optional; 4],
    pub graph_usage: Optional,
    pub signal_contexts: Optional,
    from_transfer_peers: [Optional; 3],
    pub signals: Optional,
    from_eager_signals: [Optional; 2],
    pub nvls_mode: Optional,
}

impl Config {
    /// # Safety
    /// `given` is null or an `ncclConfig_t` of any release.
    pub unsafe fn read(given: *const Self) -> Outcome<Option<Self>> {
        let unset = Self {
            header: Header::NONE,
            blocking: Optional::UNSET,
            cluster: Optional::UNSET,
            min_blocks: Optional::UNSET,
            max_blocks: Optional::UNSET,
            network: std::ptr::null(),
            split_share: Optional::UNSET,
            traffic_class: Optional::UNSET,
            name: std::ptr::null(),
            collnet: Optional::UNSET,
            policy: Optional::UNSET,
            from_shrink_share: [Optional::UNSET; 4],
            graph_usage: Optional::UNSET,
            signal_contexts: Optional::UNSET,
            from_transfer_peers: [Optional::UNSET; 3],
            signals: Optional::UNSET,
            from_eager_signals: [Optional::UNSET; 2],
            nvls_mode: Optional::UNSET,
        };
        // SAFETY: the caller's promise.
        let config = unsafe { read(given, unset, "NCCL_CONFIG_INITIALIZER") }?;
        // Before NCCL 2.25, the bytes that now hold the traffic class were padding at the end of
        // the structure.
        let lacks_class = |config: &Self| config.header.version < 22500;
        Ok(config.map(|it| {
            if lacks_class(&it) { Self { traffic_class: Optional::UNSET, ..it } } else { it }
        }))
    }
}

/// `ncclCollConfig_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CallConfig {
    header: Header,
    extensions: *const c_void,
    pub min_blocks: Optional,
    pub max_blocks: Optional,
    nvls_blocks: Optional,
    pub cluster: Optional,
    pub algorithm: *const c_char,
    pub forces_algorithm: c_int,
    pub policy: Optional,
    pub tag: u64,
    pub launched: usize,
}

impl CallConfig {
    /// # Safety
    /// `given` is null or an `ncclCollConfig_t` of any release.
    pub unsafe fn read(given: *const Self) -> Outcome<Option<Self>> {
        let unset = Self {
            header: Header::NONE,
            extensions: std::ptr::null(),
            min_blocks: Optional::UNSET,
            max_blocks: Optional::UNSET,
            nvls_blocks: Optional::UNSET,
            cluster: Optional::UNSET,
            algorithm: std::ptr::null(),
            forces_algorithm: 1,
            policy: Optional::UNSET,
            tag: 0,
            launched: 0,
        };
        // SAFETY: the caller's promise.
        unsafe { read(given, unset, "NCCL_COLLCONFIG_INITIALIZER") }
    }
}

/// `ncclSimInfo_t`.
#[repr(C)]
pub struct Simulation {
    header: Header,
    pub microseconds: f32,
}

/// The fields of `ncclCommProperties_t` that follow its header, up to the last field that this
/// library sets.
#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
pub struct Properties {
    pub rank: c_int,
    pub ranks: c_int,
    pub gpu: c_int,
    pub nvml_gpu: c_int,
    pub has_device_api: u8,
    /// Each of these arrays has its field first, and then padding.
    pub has_multicast: [u8; 3],
    pub gin_type: c_int,
    pub teams: c_int,
    pub has_puts: [u8; 4],
    pub rail_gin_type: [c_int; 2],
    pub id: u64,
    pub least_stride: c_int,
    pub connection: c_int,
    pub gin_types: [u8; 64],
    pub device_comm_bytes: u64,
}

/// `ncclTeam_t`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Team {
    pub ranks: c_int,
    pub rank: c_int,
    pub stride: c_int,
}

/// `ncclWaitSignalDesc_t`.
#[repr(C)]
pub struct SignalWait {
    pub count: c_int,
    pub peer: c_int,
    pub index: c_int,
    pub context: c_int,
}

/// Copies a C string. Returns `None` if the string is null or empty.
///
/// # Safety
/// `text` is null, or points to a string that ends in a zero byte.
pub unsafe fn string(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })?;
    (!text.is_empty()).then(|| text.to_string_lossy().into())
}

/// The elements of an array argument.
///
/// # Safety
/// `start` is null or points to `len` elements.
pub unsafe fn array<'a, T>(start: *const T, len: c_int, name: &str) -> Outcome<&'a [T]> {
    match usize::try_from(len) {
        Err(_) => invalid(format!("{name} cannot have {len} elements")),
        Ok(0) => Ok(&[]),
        Ok(_) if start.is_null() => invalid(format!("{name} is null")),
        // SAFETY: the caller's promise.
        Ok(len) => Ok(unsafe { std::slice::from_raw_parts(start, len) }),
    }
}

/// A pointer argument through which a function stores a result.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub fn place<'a, T>(out: Out<'a, T>, name: &str) -> Outcome<&'a mut MaybeUninit<T>> {
    out.map_or_else(|| invalid(format!("{name} is null")), Ok)
}
