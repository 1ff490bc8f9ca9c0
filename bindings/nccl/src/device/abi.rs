//! The types of `nccl_device.h`. NCCL calls the ranks that a kernel reaches with loads and stores
//! its *LSA team*.

use std::ffi::c_int;

use bytemuck::{Pod, Zeroable};

use crate::abi::Team;

/// `NCCL_GIN_TYPE_PROXY`.
pub const PROXY: u8 = 2;
/// The values of `ncclGinConnectionType_t`.
pub const NO_CONNECTION: c_int = 0;
pub const FULL_CONNECTION: c_int = 1;
pub const RAIL_CONNECTION: c_int = 2;
pub const STRIDED_CONNECTION: c_int = 3;
pub const LISTED_CONNECTION: c_int = 4;
/// The unit of a resource's handle.
pub const RESOURCE_UNIT: u64 = 128;

/// `ncclWindow_vidmem`, to which an `ncclWindow_t` points.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Window {
    pub of_host: u64,
    /// The address of the copy of the LSA team's first rank.
    pub first: u64,
    pub lsa_rank: c_int,
    pub rank: c_int,
    /// The distance between two copies, in units of 4 GiB.
    pub stride: u32,
    /// The distance of the multicast address from the communicator's base, in units of 4 KiB.
    pub multicast_offset: u32,
    pub proxy_offset: u32,
    pub flags: u32,
    /// What a request to the proxy calls the window, for each connection.
    pub numbers: [u64; 4],
    pub segments: u64,
    pub segment_count: c_int,
    pub endpoints: [u32; 3],
    /// The address of each rank's distance from `first`, in units of 4 GiB.
    pub distances: u64,
}

/// `ncclDevCommWindowTable`, in which a kernel finds the window of an address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct WindowTable {
    /// The start, the length and the handle of each window.
    pub entries: [[u64; 3]; WindowTable::ENTRIES],
    pub next: u64,
}

impl WindowTable {
    pub const ENTRIES: usize = 32;
}

/// `ncclLsaBarrierHandle_t`, `ncclGinBarrierHandle_t` and `ncclLLA2AHandle_t`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ResourceHandle {
    /// The resource's buffer, or its first signal.
    pub start: u32,
    pub count: u32,
}

/// The fields of `ncclDevComm` that every release has in this order.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct CommonFields {
    pub rank: c_int,
    pub ranks: Divisor,
    pub lsa_rank: c_int,
    pub lsa_ranks: Divisor,
    pub window_table: u64,
    pub resource_window: u64,
}

/// A number, with the reciprocal by which kernels divide by it.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Divisor(pub c_int, pub u32);

impl Divisor {
    pub fn new(number: c_int) -> Self {
        let own = number as u32;
        Self(number, (u32::MAX / own).wrapping_add(own.is_power_of_two().into()))
    }
}

/// `ncclDevComm` since NCCL 2.31.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct DevComm {
    pub magic: u32,
    pub version: u32,
    pub common: CommonFields,
    /// Copies of three fields of the resource window.
    pub first: u64,
    pub stride: u32,
    pub multicast_offset: u32,
    pub dense_barriers: ResourceHandle,
    pub multicast_base: u64,
    pub lsa_barriers: ResourceHandle,
    pub rail_barriers: ResourceHandle,
    pub connections: u8,
    pub backend: u8,
    pub connection_types: [u8; 6],
    /// For each connection, the address of its [`ProxyContext`]s.
    pub contexts: [u64; 4],
    pub signals: u32,
    pub counters: u32,
    pub shadows: u64,
    pub context_count: u32,
    pub connection_stride: c_int,
    pub context_stride: c_int,
    pub has_strong_signals: [u8; 4],
    pub abort_flag: u64,
    pub hybrid_lsa_barriers: ResourceHandle,
    pub hybrid_rail_barriers: ResourceHandle,
    pub world_barriers: ResourceHandle,
    pub connection_stride_reciprocal: u32,
    pub fabric_rank: c_int,
    pub fabric_ranks: c_int,
    pub fabric_multicast_rank: c_int,
    pub fabric_multicast_ranks: Divisor,
    pub fabric_endpoints: [u32; 2],
    pub fabric_barriers: [ResourceHandle; 2],
}

/// The start of `ncclDevComm` in NCCL 2.28.7 to 2.29. In 2.30, a magic number and a version come
/// before it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct OldDevComm {
    pub common: CommonFields,
    /// The start of the resource window's [`Window`].
    pub window: [u64; 9],
    pub multicast_base: u64,
    pub lsa_barriers: ResourceHandle,
}

/// `ncclGinProxyGpuCtx_t`, whose fields are mostly addresses of arrays with an element for each
/// rank.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ProxyContext {
    pub ranks: u32,
    pub depth: u32,
    pub queues: u64,
    /// The numbers of posted requests, followed by the kernels' copies of `retired`.
    pub posted: u64,
    pub retired: u64,
    pub counters: u64,
    pub signals: u64,
    /// The value that each signal had when it was last reset.
    pub signal_offsets: u64,
    pub last_get: u64,
    pub last_visible_get: u64,
    pub signals_flush_all_puts: u64,
}

/// `ncclDevResourceRequirements_t`.
#[repr(C)]
pub struct Resource {
    pub next: *const Self,
    pub bytes: u64,
    pub alignment: u64,
    pub buffer: *mut u32,
    pub signals: c_int,
    pub counters: c_int,
    pub first_signal: *mut u32,
    pub first_counter: *mut u32,
}

/// `ncclTeamRequirements_t`.
#[repr(C)]
pub struct TeamRequirement {
    pub next: *const Self,
    pub team: Team,
    pub needs_multicast: u8,
    pub multicast_base: *mut u64,
}

/// The fields of `ncclDevCommRequirements_t` that follow its header, which NCCL 2.28 lacks. A field
/// that a release lacks is zero.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Requirements {
    pub resources: *const Resource,
    pub teams: *const TeamRequirement,
    pub needs_multicast: u8,
    pub barriers: c_int,
    pub lsa_barriers: c_int,
    pub rail_barriers: c_int,
    unused: [c_int; 2],
    pub forces_gin: u8,
    pub contexts: c_int,
    pub signals: c_int,
    pub counters: c_int,
    /// The first field that NCCL 2.28 lacks.
    pub connection: c_int,
    hints: [c_int; 3],
    pub world_barriers: c_int,
    kinds_of_signal: [u8; 2],
    pub stride: c_int,
    pub gin_type: c_int,
    pub takes_library_version: u8,
    pub fabric_features: c_int,
    pub fabric_barriers: c_int,
}

impl Resource {
    pub const NONE: Self = Self {
        next: std::ptr::null(),
        bytes: 0,
        alignment: 0,
        buffer: std::ptr::null_mut(),
        signals: 0,
        counters: 0,
        first_signal: std::ptr::null_mut(),
        first_counter: std::ptr::null_mut(),
    };
}
