//! Creates windows in GPU memory with CUDA's virtual memory functions.
//!
//! Each rank has one allocation. Each process maps the allocations of all ranks in its domain next
//! to each other in one range of addresses, or in an arena if the program has allocated them.

use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Arc;

use bytesize::ByteSize;
use cudarc::driver::sys::{self, CUdevice_attribute::*, CUmemAllocationHandleType as HandleType};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::driver::{cuda, output};
use super::handles::{ExportedHandle, Handle, handle_type, send_to_leaders};
use super::memory::{PINNED, sized};
use super::ranges::{Mapper, Range, Ranges};
use crate::device::memory::Memory;
use crate::error::{Result, out_of_memory, usage};
use crate::team::{Team, agree};

/// A rank's part of a window.
#[derive(Clone, Serialize, Deserialize)]
struct Part {
    exported: ExportedHandle,
    device: i32,
    /// The length of the rank's allocation. `offset` is where the window starts in that allocation.
    size: u64,
    offset: u64,
}

/// Where a window's copies are mapped.
#[derive(Clone, Copy)]
enum Addresses<'a> {
    /// Next to each other, in the range that they had before or in a new one.
    Adjacent(Option<&'a Arc<Range>>),
    InArena,
}

impl Mapper {
    fn properties(&self, kind: HandleType) -> sys::CUmemAllocationProp {
        let mut properties = sys::CUmemAllocationProp {
            type_: PINNED,
            requestedHandleTypes: kind,
            location: self.context.location(),
            win32HandleMetaData: std::ptr::null_mut(),
            // SAFETY: these are plain integers.
            allocFlags: unsafe { std::mem::zeroed() },
        };
        let has_rdma =
            self.context.has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
        properties.allocFlags.gpuDirectRDMACapable = has_rdma.into();
        properties
    }

    pub(super) fn granule(&self) -> Result<u64> {
        let recommended =
            sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
        let properties = self.properties(HandleType::CU_MEM_HANDLE_TYPE_NONE);
        // SAFETY: the driver writes the granularity.
        Ok(unsafe {
            output(|size| cuda!(cuMemGetAllocationGranularity(size, &properties, recommended)))
        }? as u64)
    }

    fn create(&self, size: u64, kind: HandleType) -> Result<Handle> {
        self.context.bind()?;
        // SAFETY: the driver makes a new handle.
        unsafe {
            Handle::new(|raw| cuda!(cuMemCreate(raw, size as usize, &self.properties(kind), 0)))
        }
        .map_err(sized(size))
    }

    fn zero(&self, address: u64, bytes: u64) -> Result<()> {
        // SAFETY: the callers have just mapped these bytes.
        unsafe { cuda!(cuMemsetD8Async(address, 0, bytes as usize, self.side_stream.raw()?)) }?;
        self.side_stream.synchronize()
    }

    /// Allocates memory that only this rank maps. Another rank could map it later through a
    /// shareable handle of type `kind`.
    fn unshared(&self, bytes: u64, kind: HandleType, at: Option<&Arc<Range>>) -> Result<Memory> {
        let (granule, device) = (self.granule()?, self.context.device);
        let Some(size) = bytes.checked_next_multiple_of(granule) else {
            return Err(out_of_memory(bytes, "any"));
        };
        let handle = self.create(size, kind)?;
        let own = at.cloned().map_or_else(|| self.reserve(size, granule), Ok)?;
        self.map(&own, &[(&handle, 0, size)], [device].into_iter())?;
        Ok(Memory::new(own.base, size, Arc::new(Ranges { multicast: None, own })))
    }

    /// Allocates zeroed memory that no other rank maps. The memory is mapped in the range `at` that
    /// it had before, or in a new range if `at` is `None`.
    pub(super) fn private(&self, bytes: u64, at: Option<&Arc<Range>>) -> Result<Memory> {
        let memory = self.unshared(bytes, HandleType::CU_MEM_HANDLE_TYPE_NONE, at)?;
        self.zero(memory.address, memory.bytes).map(|()| Memory { bytes, ..memory })
    }

    /// Allocates memory that ranks can later register as a window.
    pub fn registrable(&self, bytes: u64) -> Result<Memory> {
        self.process.try_release(false)?;
        let descriptor = HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        let both = HandleType(descriptor.0 | HandleType::CU_MEM_HANDLE_TYPE_FABRIC.0);
        // A GPU that supports fabric handles still refuses them if no fabric has been set up. The
        // allocation then supports only file descriptors.
        let has_fabric = self.context.has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED);
        let for_fabric = has_fabric.then(|| self.unshared(bytes, both, None).ok()).flatten();
        for_fabric.map_or_else(|| self.unshared(bytes, descriptor, None), Ok)
    }

    pub(super) fn dma_buf(&self, memory: &Memory) -> Option<OwnedFd> {
        self.context.has(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED).then_some(())?;
        self.context.bind().ok()?;
        let page = rustix::param::page_size() as u64;
        let (start, end) =
            (memory.address / page * page, (memory.address + memory.bytes).next_multiple_of(page));
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: memory is mapped in whole units of the allocation granularity, so these pages are
        // mapped. The driver makes a new descriptor.
        unsafe {
            let export = |fd: *mut i32| {
                cuda!(cuMemGetHandleForAddressRange(
                    fd.cast(),
                    start,
                    (end - start) as usize,
                    kind,
                    0
                ))
            };
            output(export).ok().map(|fd| OwnedFd::from_raw_fd(fd))
        }
    }

    /// Creates a zeroed window. Each rank's copy takes up a multiple of `granule` bytes, or of the
    /// driver's allocation granularity if `granule` is `None`.
    pub(super) fn new_window(
        &self,
        team: &Team,
        bytes: u64,
        granule: Option<u64>,
        at: Option<&Arc<Range>>,
    ) -> Result<Memory> {
        let create = || {
            let size = bytes.next_multiple_of(granule.map_or_else(|| self.granule(), Ok)?);
            Ok((self.create(size, handle_type(team))?, size, 0))
        };
        team.share("free its dropped windows", || {
            team.group().pausing_timeouts(|| self.process.release())
        })?;
        let window = self.assemble(team, bytes, create(), granule, Addresses::Adjacent(at))?;
        agree(team.group(), "clear a window", self.zero(window.address, window.stride))
            .map(|_| window)
    }

    pub(super) fn existing_window(&self, team: &Team, memory: &Memory) -> Result<Memory> {
        let retain = || {
            self.context.bind()?;
            // SAFETY: the driver checks the address, and writes the results.
            let Ok(handle) = (unsafe {
                Handle::new(|raw| cuda!(cuMemRetainAllocationHandle(raw, memory.address as _)))
            }) else {
                return usage(
                    "only memory from cuMemCreate can be registered; make a window instead",
                );
            };
            let (mut base, mut size) = (0, 0);
            // SAFETY: as above.
            unsafe { cuda!(cuMemGetAddressRange_v2(&mut base, &mut size, memory.address)) }?;
            match memory.address + memory.bytes <= base + size as u64 {
                true => Ok((handle, size as u64, memory.address - base)),
                false => usage("memory to be registered must lie in one allocation"),
            }
        };
        self.process.try_release(false)?;
        self.assemble(team, memory.bytes, retain(), None, Addresses::InArena)
    }

    /// Makes a window from one allocation of each rank. `own` has the handle of this rank's
    /// allocation, the allocation's size, and the window's offset in the allocation.
    fn assemble(
        &self,
        team: &Team,
        bytes: u64,
        own: Result<(Handle, u64, u64)>,
        granule: Option<u64>,
        addresses: Addresses,
    ) -> Result<Memory> {
        let purpose = format!("make a window of {} ({bytes} bytes)", ByteSize(bytes));
        let own = own.and_then(|(handle, size, offset)| {
            let (exported, descriptor) = handle.export(team)?;
            Ok((Part { exported, device: self.context.device, size, offset }, descriptor, handle))
        });
        let parts = agree(
            team.group(),
            &purpose,
            own.as_ref().map(|own| own.0.clone()).map_err(Clone::clone),
        )?;
        let ((_, descriptor, _handle), granule) =
            (own?, granule.map_or_else(|| self.granule(), Ok)?);
        if !parts.iter().map(|part| part.offset % granule).all_equal() {
            return usage(format!(
                "the ranks' offsets in their allocations must be equal modulo {}",
                ByteSize(granule)
            ));
        }
        send_to_leaders(team, descriptor.as_ref())?;

        // The allocations are placed so that the copies of the window are `stride` bytes apart.
        let own_parts = || team.domain().iter().map(|&rank| (rank, &parts[rank.index()]));
        let before = own_parts().map(|(_, part)| part.offset).max().unwrap_or(0);
        let extent =
            before + own_parts().map(|(_, part)| part.size - part.offset).max().unwrap_or(0);
        let map = || {
            self.context.bind()?;
            let handles: Vec<Result<Handle>> =
                own_parts().map(|(rank, part)| part.exported.import(team, rank)).collect();
            let handles: Vec<Handle> = handles.into_iter().try_collect()?;
            let copies = team.domain().len() as u64;
            let (range, stride) = match addresses {
                Addresses::Adjacent(Some(range)) => (range.clone(), extent),
                Addresses::Adjacent(None) => (self.reserve(copies * extent, granule)?, extent),
                Addresses::InArena => self.reserve_in_arena((copies, extent), granule)?,
            };
            let place = |((local_rank, (_, part)), handle): ((u64, (_, &Part)), _)| {
                (handle, local_rank * stride + before - part.offset, part.size)
            };
            let placed = (0..).zip(own_parts()).zip(&handles).map(place).collect_vec();
            let devices = own_parts()
                .filter(|&(rank, _)| team.is_in_process(rank))
                .map(|(_, part)| part.device);
            self.map(&range, &placed, devices).map(|()| (range, stride))
        };
        let (own, stride) = team.share(&purpose, || team.group().pausing_timeouts(map))?;
        Ok(Memory {
            address: own.base + team.local_rank() * stride + before,
            bytes,
            stride,
            owner: Arc::new(Ranges { multicast: None, own }),
            multicast: 0,
        })
    }
}
