//! The functions that query the library and its communicators.

use std::ffi::{c_char, c_int};

use hocket_runtime::interop::{Caller, nvml_index};

use crate::abi::{self, Header, Out, Properties, Team, place};
use crate::comm::{Comm, Handle, Place};
use crate::device::Layout;
use crate::device::abi::{DevComm, FULL_CONNECTION, NO_CONNECTION, PROXY};
use crate::failure::{Code, Outcome};
use crate::reporting::{last_error, report};

/// # Safety
/// As for [`Comm::of`].
unsafe fn world(comm: Handle) -> Outcome<Team> {
    // SAFETY: the caller's promise.
    Ok(unsafe { Comm::of(comm) }?.place()?.teams.world)
}

/// What `ncclCommQueryProperties` tells a program that was compiled with this version of NCCL.
fn properties_of(comm: &Comm, version: u32) -> Outcome<Properties> {
    let Place { id, teams, .. } = comm.place()?;
    let (gpu, layout) = (comm.settings.config.gpu, Layout::of(version).ok());
    let has_gin = teams.reach.has_proxy && layout == Some(Layout::Current);
    let gin_type = if has_gin { PROXY.into() } else { 0 };
    Ok(Properties {
        rank: teams.world.rank,
        ranks: teams.world.ranks,
        gpu: gpu.map_or(-1, |gpu| gpu as c_int),
        nvml_gpu: gpu.and_then(nvml_index).map_or(-1, |index| index as c_int),
        has_device_api: (teams.reach.has_windows && layout.is_some()).into(),
        has_multicast: [teams.multicast_base().is_some().into(), 0, 0],
        gin_type,
        teams: teams.rail().ranks,
        has_puts: [teams.reach.has_proxy.into(), 0, 0, 0],
        rail_gin_type: [gin_type, 0],
        id: *id as u64,
        least_stride: 1,
        connection: if has_gin { FULL_CONNECTION } else { NO_CONNECTION },
        gin_types: std::array::from_fn(|it| (has_gin && it == usize::from(PROXY)).into()),
        device_comm_bytes: size_of::<DevComm>() as u64,
    })
}

export!(
    fn ncclGetVersion(version: Out<c_int>) {
        place(version, "version").map(|version| _ = version.write(abi::VERSION))
    }

    fn ncclCommCount(comm: Handle, count: Out<c_int>) {
        // SAFETY: the caller's promise.
        place(count, "count")?.write(unsafe { world(comm) }?.ranks);
        Ok(())
    }

    fn ncclCommUserRank(comm: Handle, rank: Out<c_int>) {
        // SAFETY: the caller's promise.
        place(rank, "rank")?.write(unsafe { world(comm) }?.rank);
        Ok(())
    }

    fn ncclCommCuDevice(comm: Handle, device: Out<c_int>) {
        // SAFETY: the caller's promise.
        let gpu = unsafe { Comm::of(comm) }?.settings.config.gpu;
        place(device, "device")?.write(gpu.map_or(-1, |gpu| gpu as c_int));
        Ok(())
    }

    fn ncclCommGetAsyncError(comm: Handle, state: Out<Code>) {
        // SAFETY: the caller's promise.
        let (comm, state) = (unsafe { Comm::of(comm) }?, place(state, "asyncError")?);
        let _context = Caller::note();
        state.write(comm.state().unwrap_or_else(|failure| report(&failure, "an earlier call")));
        Ok(())
    }

    fn ncclCommQueryProperties(comm: Handle, properties: *mut Header) {
        let name = "NCCL_COMM_PROPERTIES_INITIALIZER";
        // SAFETY: the caller's promise.
        let (comm, size, version) = unsafe {
            (Comm::of(comm)?, Header::size_at(properties, abi::MAGIC, name)?, (*properties).version)
        };
        let _context = Caller::note();
        let own = properties_of(&comm, version)?;
        let (own, room) = (bytemuck::bytes_of(&own), size - size_of::<Header>());
        // SAFETY: the structure is as large as its header says. The fields that are left at zero
        // report that their features are absent.
        unsafe {
            let fields = properties.add(1).cast::<u8>();
            fields.write_bytes(0, room);
            fields.copy_from(own.as_ptr(), own.len().min(room));
        }
        Ok(())
    }
);

export!(
    #[on_failure(c"".as_ptr())]
    fn ncclGetErrorString(code: c_int) -> *const c_char {
        let texts = [
            c"no error",
            c"a CUDA error (ncclGetLastError gives the cause)",
            c"a system error (ncclGetLastError gives the cause)",
            c"a bug in Hocket (ncclGetLastError gives the cause)",
            c"an invalid argument (ncclGetLastError gives the cause)",
            c"invalid usage (ncclGetLastError gives the cause)",
            c"a rank died, aborted, timed out or made another call (ncclGetLastError says which)",
            c"the operation is in progress",
            c"a timeout",
        ];
        Ok(texts.get(code as usize).unwrap_or(&c"an unknown result code").as_ptr())
    }

    #[on_failure(c"".as_ptr())]
    fn ncclGetLastError(_comm: Handle) -> *const c_char {
        Ok(last_error())
    }
);
