//! Reserved ranges of virtual addresses, and the memory that is currently mapped in them.

use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use itertools::Itertools;

use super::driver::{Cleanup, Context, cuda, output};
use super::handles::Handle;
use super::memory::sized;
use super::process::ProcessGpus;
use super::stream::Stream;
use crate::device::memory::Memory;
use crate::error::Result;

pub struct Range {
    pub base: u64,
    bytes: u64,
    /// The action that undoes each step of mapping the range, in the order of the steps.
    undo: Mutex<Vec<Cleanup>>,
    reservation: Option<Cleanup>,
    process: Arc<ProcessGpus>,
}

/// The address ranges of a [`Memory`] that a [`Mapper`] mapped. This is the memory's `owner`.
#[derive(Clone)]
pub struct Ranges {
    /// The range of the multicast mapping. It is unmapped before `own`.
    pub multicast: Option<Arc<Range>>,
    pub own: Arc<Range>,
}

impl Ranges {
    pub fn of(memory: &Memory) -> &Self {
        memory.owner.downcast_ref().expect("the memory was mapped on a GPU")
    }

    /// Unmaps both ranges immediately, but keeps their addresses reserved.
    pub fn unmap(&self) {
        self.multicast.iter().chain([&self.own]).for_each(|range| drop(range.take_undo()));
    }
}

impl Range {
    /// Registers `undo` to run before the mappings that have been made so far are removed.
    pub fn before_unmapping(&self, undo: Cleanup) {
        self.undo.lock().expect("nothing panics under it").push(undo);
    }

    fn take_undo(&self) -> Vec<Cleanup> {
        self.undo.lock().expect("nothing panics under it").drain(..).rev().collect()
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        self.process.free_later(self.take_undo().into_iter().chain(self.reservation.take()));
    }
}

/// Allocates and maps memory on one GPU with CUDA's virtual memory functions.
pub struct Mapper {
    pub(super) context: Arc<Context>,
    pub(super) side_stream: Stream,
    pub(super) process: Arc<ProcessGpus>,
}

impl Mapper {
    pub(super) fn reserve(&self, bytes: u64, alignment: u64) -> Result<Arc<Range>> {
        let (base, reservation) = self.addresses(bytes, alignment)?;
        Ok(self.range(base, bytes, reservation))
    }

    /// Reserves a range in an [arena](super::arenas), and returns it with its stride.
    pub(super) fn reserve_in_arena(
        &self,
        (copies, bytes): (u64, u64),
        alignment: u64,
    ) -> Result<(Arc<Range>, u64)> {
        let reserve = |bytes| self.addresses(bytes, alignment);
        let room = self.process.arenas.take((copies, bytes), alignment, reserve)?;
        Ok((self.range(room.base, copies * bytes, room.release), room.stride))
    }

    fn addresses(&self, bytes: u64, alignment: u64) -> Result<(u64, Cleanup)> {
        self.context.bind()?;
        let (size, alignment) = (bytes as usize, alignment as usize);
        // SAFETY: the driver writes the base address, and the range is freed once.
        unsafe {
            let base = output(|base| cuda!(cuMemAddressReserve(base, size, alignment, 0, 0)))
                .map_err(sized(bytes))?;
            Ok((base, Cleanup::new(move || cuda!(cuMemAddressFree(base, size)))))
        }
    }

    fn range(&self, base: u64, bytes: u64, reservation: Cleanup) -> Arc<Range> {
        let (reservation, process) = (Some(reservation), self.process.clone());
        Arc::new(Range { base, bytes, undo: Mutex::default(), reservation, process })
    }

    /// Maps handles into a range that has no mappings yet, and gives `devices` access to them. Each
    /// handle comes with its offset in the range and its size.
    pub(super) fn map(
        &self,
        range: &Range,
        handles: &[(&Handle, u64, u64)],
        devices: impl Iterator<Item = i32>,
    ) -> Result<()> {
        let access = |id| sys::CUmemAccessDesc {
            location: sys::CUmemLocation { id, ..self.context.location() },
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let access = devices.unique().map(access).collect_vec();
        self.context.bind()?;
        // SAFETY: this is the driver's sequence for mapping virtual memory, and the range undoes
        // each mapping once.
        let map = |&(handle, offset, size): &(&Handle, u64, u64)| unsafe {
            let (address, size) = (range.base + offset, size as usize);
            cuda!(cuMemMap(address, size, 0, handle.raw, 0))?;
            range.before_unmapping(Cleanup::new(move || cuda!(cuMemUnmap(address, size))));
            cuda!(cuMemSetAccess(address, size, access.as_ptr(), access.len()))
        };
        let outcome = handles.iter().try_for_each(map).map_err(sized(range.bytes));
        outcome.inspect_err(|_| drop(range.take_undo()))
    }
}
