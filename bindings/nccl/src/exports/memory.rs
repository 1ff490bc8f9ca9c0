//! Allocating and registering memory.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use hocket_engine::DataType;
use hocket_runtime::interop::{Allocation, Caller, Process, release_memory};

use super::buffer;
use crate::abi::{self, Out, place};
use crate::bytes::Bytes;
use crate::comm::{Comm, Handle};
use crate::failure::{invalid, lock};
use crate::group;
use crate::task::{SetUp, Task};
use crate::windows::{Validity, WindowId};

static ALLOCATIONS: Mutex<BTreeMap<u64, Allocated>> = Mutex::new(BTreeMap::new());

struct Allocated {
    memory: Allocation,
    bytes: Bytes,
    process: Process,
}

/// Makes every communicator drop the windows and the registered buffers that overlap `bytes`. This
/// is needed when the physical pages at those addresses are freed or replaced.
fn forget_windows(bytes: Bytes) {
    for comm in Comm::all() {
        let had_buffer =
            comm.send_buffers().is_some_and(|all| all.forget(bytes.start..bytes.end()));
        if comm.windows.demote(bytes, Validity::Freed) || had_buffer {
            comm.drop_windows();
        }
    }
}

fn is_from_mem_alloc(bytes: Bytes) -> bool {
    let all = lock(&ALLOCATIONS);
    all.range(..=bytes.start).next_back().is_some_and(|(_, own)| bytes.end() <= own.bytes.end())
}

export!(
    fn ncclMemAlloc(start: Out<u64>, bytes: usize) {
        let (start, caller) = (place(start, "ptr")?.write(0), Caller::note());
        if bytes > 0 {
            let memory = Allocation::new(caller.gpu()?, bytes as u64)?;
            *start = memory.address();
            let bytes = Bytes { start: *start, len: memory.bytes() };
            // Another allocator may have owned these addresses, and freed them without
            // deregistering their windows.
            forget_windows(bytes);
            let allocated = Allocated { memory, bytes, process: Process::current() };
            lock(&ALLOCATIONS).insert(*start, allocated);
        }
        Ok(())
    }

    fn ncclMemFree(start: u64) {
        let (_context, allocation) = (Caller::note(), lock(&ALLOCATIONS).remove(&start));
        match allocation {
            Some(Allocated { memory, bytes, process }) if process.is_current() => {
                forget_windows(bytes);
                drop(memory);
                Ok(release_memory()?)
            }
            // A forked child cannot use its parent's GPU, even to free memory.
            Some(inherited) => {
                std::mem::forget(inherited);
                Ok(())
            }
            None if start == 0 => Ok(()),
            None => invalid("the pointer is not from ncclMemAlloc"),
        }
    }

    // This call is local to one rank. The peers never learn of the buffer and cannot access it, but
    // the rank's own NICs can send from it.
    fn ncclCommRegister(comm: Handle, start: u64, bytes: usize, handle: Out<u64>) {
        // SAFETY: the caller's promise.
        let comm = unsafe { Comm::of(comm) }?;
        place(handle, "handle")?.write(start);
        comm.send_buffers().inspect(|all| all.add(start..start.saturating_add(bytes as u64)));
        Ok(())
    }

    fn ncclCommDeregister(comm: Handle, handle: u64) {
        // SAFETY: the caller's promise.
        let comm = unsafe { Comm::of(comm) }?;
        if comm.send_buffers().is_some_and(|all| all.remove(handle)) {
            let _context = Caller::note();
            comm.drop_windows();
        }
        Ok(())
    }

    fn ncclCommWindowRegister(
        comm: Handle,
        start: *const c_void,
        bytes: usize,
        handle: Out<WindowId>,
        flags: c_int,
    ) {
        group::member(|| {
            let handle = place(handle, "win")?.write(WindowId(0));
            // SAFETY: the caller's promise.
            let comm = unsafe { Comm::ready(comm) }?;
            if bytes == 0 {
                return invalid("a window cannot be empty");
            }
            let bytes = buffer(start, bytes, 1, DataType::U8, "buff")?;
            // Only for memory from `ncclMemAlloc` does the library know that the addresses still
            // have the same pages. For other memory, older windows at these addresses may be stale.
            if !is_from_mem_alloc(bytes) {
                comm.windows.demote(bytes, Validity::Superseded);
            }
            let _context = Caller::note();
            *handle = comm.with(|it| Ok(it.memory.add_window(&it.communicator, bytes)?))?;
            let is_symmetric = flags & abi::SYMMETRIC_WINDOW != 0;
            group::add(comm, Task::SetUp(SetUp::Register { window: *handle, bytes, is_symmetric }));
            Ok(())
        })
    }

    // PyTorch calls this before it aborts a communicator, while another thread may be stuck in a
    // call. So this function must not wait for any call.
    fn ncclCommWindowDeregister(comm: Handle, window: WindowId) {
        // SAFETY: the caller's promise.
        let comm = unsafe { Comm::of(comm) }?;
        if window != WindowId(0) && !comm.is_inherited() {
            let _context = Caller::note();
            comm.windows.remove(window)?;
            comm.drop_windows();
        }
        Ok(())
    }

    fn ncclCommSuspend(comm: Handle, flags: c_int) {
        group::member(|| {
            // SAFETY: the caller's promise.
            let comm = unsafe { Comm::ready(comm) }?;
            if flags & abi::SUSPEND_MEMORY != 0 {
                group::add(comm, Task::SetUp(SetUp::Suspend));
            }
            Ok(())
        })
    }

    fn ncclCommResume(comm: Handle) {
        group::member(|| {
            // SAFETY: the caller's promise.
            group::add(unsafe { Comm::ready(comm) }?, Task::SetUp(SetUp::Resume));
            Ok(())
        })
    }

    fn ncclCommMemStats(comm: Handle, stat: c_int, value: Out<u64>) {
        // SAFETY: the caller's promise.
        let (comm, value) = (unsafe { Comm::ready(comm) }?, place(value, "value")?);
        let _context = Caller::note();
        let used = comm.with(|running| Ok(running.communicator.memory_use()))?;
        // The statistics are in the order of `ncclCommMemStat_t`.
        let total = used.suspendable + used.persistent;
        let stats = [used.suspendable, used.is_suspended.into(), used.persistent, total];
        match stats.get(stat as usize) {
            Some(&own) => Ok(_ = value.write(own)),
            None => invalid(format!("{stat} is not an ncclCommMemStat_t")),
        }
    }

    fn ncclWinGetUserPtr(comm: Handle, window: WindowId, start: Out<u64>) {
        // SAFETY: the caller's promise.
        let (comm, start) = (unsafe { Comm::of(comm) }?, place(start, "outUserPtr")?);
        start.write(comm.windows.start_of(window)?);
        Ok(())
    }
);
