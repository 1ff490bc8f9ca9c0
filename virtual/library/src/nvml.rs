//! NVIDIA's management library, NVML. Like the real one, it ignores `CUDA_VISIBLE_DEVICES`.

use std::ffi::c_char;

use hocket_virtual_protocol::{GpuDescription, GpuId, NvlinkEnd};

use crate::arguments::{Out, set, string, write_string};
use crate::session;

/// The values of `nvmlReturn_t` other than success.
#[derive(Clone, Copy)]
enum Failure {
    InvalidArgument = 2,
    NotSupported = 3,
    NotFound = 6,
    DriverNotLoaded = 9,
}

type Outcome<T = ()> = Result<T, Failure>;

/// A handle is the GPU's index on its host, plus one.
type Device = usize;

#[repr(C)]
struct PciInfo {
    short_name: [u8; 16],
    /// The domain, the bus, the device, and the ids of the product and of its subsystem.
    numbers: [u32; 5],
    name: [u8; 32],
}

#[repr(C)]
struct FabricInfo {
    cluster: [u8; 16],
    status: u32,
    clique: u32,
    state: u8,
}

macro_rules! export_nvml {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            let body = || -> Outcome { $body };
            body().map_or_else(|failure| failure as u32, |()| 0)
        }
    )*};
}

fn gpus() -> Outcome<&'static [GpuDescription]> {
    session::host().map(|host| &host.gpus[..]).map_err(|_| Failure::DriverNotLoaded)
}

fn gpu(device: Device) -> Outcome<&'static GpuDescription> {
    gpus()?.get(device.wrapping_sub(1)).ok_or(Failure::InvalidArgument)
}

fn link(device: Device, link: u32) -> Outcome<NvlinkEnd> {
    gpu(device)?.nvlinks.get(link as usize).copied().ok_or(Failure::NotSupported)
}

fn valid<T, E>(outcome: Result<T, E>) -> Outcome<T> {
    outcome.map_err(|_| Failure::InvalidArgument)
}

fn padded<const N: usize>(text: String) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
}

fn pci_info(gpu: GpuId) -> PciInfo {
    const NVIDIA: u32 = 0x10de;
    let (domain, bus) = gpu.pci_address();
    PciInfo {
        short_name: padded(format!("{domain:04X}:{bus:02X}:00.0")),
        numbers: [domain, bus, 0, NVIDIA, NVIDIA],
        name: padded(format!("{domain:08X}:{bus:02X}:00.0")),
    }
}

export_nvml!(
    fn nvmlInit_v2() {
        gpus().map(drop)
    }

    fn nvmlShutdown() {
        Ok(())
    }

    fn nvmlSystemGetDriverVersion(text: *mut c_char, room: u32) {
        // SAFETY: the caller's promise.
        valid(unsafe { write_string(text, room as usize, "virtual") })
    }

    fn nvmlSystemGetCudaDriverVersion_v2(version: Out<u32>) {
        valid(session::host().and_then(|host| set(version, host.driver_version)))
    }

    fn nvmlDeviceGetCount_v2(count: Out<u32>) {
        valid(set(count, gpus()?.len() as u32))
    }

    fn nvmlDeviceGetHandleByIndex_v2(index: u32, device: Out<Device>) {
        gpu(index as usize + 1)?;
        valid(set(device, index as usize + 1))
    }

    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, device: Out<Device>) {
        // SAFETY: the caller's promise.
        let uuid = valid(unsafe { string(uuid) })?;
        let index = gpus()?.iter().position(|gpu| session::uuid_text(gpu) == uuid);
        valid(set(device, index.ok_or(Failure::NotFound)? + 1))
    }

    fn nvmlDeviceGetIndex(device: Device, index: Out<u32>) {
        gpu(device)?;
        valid(set(index, device as u32 - 1))
    }

    fn nvmlDeviceGetName(device: Device, name: *mut c_char, room: u32) {
        // SAFETY: the caller's promise.
        valid(unsafe { write_string(name, room as usize, &gpu(device)?.name) })
    }

    fn nvmlDeviceGetCudaComputeCapability(device: Device, major: Out<u32>, minor: Out<u32>) {
        let capability = gpu(device)?.capability;
        valid(set(major, capability / 10).and(set(minor, capability % 10)))
    }

    fn nvmlDeviceGetPciInfo_v3(device: Device, info: Out<PciInfo>) {
        valid(set(info, pci_info(gpu(device)?.id)))
    }

    fn nvmlDeviceGetTotalEccErrors(_device: Device, _kind: u32, _counter: u32, _count: Out<u64>) {
        Err(Failure::NotSupported)
    }

    fn nvmlDeviceGetNvLinkState(device: Device, number: u32, is_active: Out<u32>) {
        link(device, number)?;
        valid(set(is_active, 1))
    }

    // As in a cloud's virtual machine, the switches are not shown.
    fn nvmlDeviceGetNvLinkRemotePciInfo_v2(device: Device, number: u32, info: Out<PciInfo>) {
        match link(device, number)? {
            NvlinkEnd::Gpu(peer) => valid(set(info, pci_info(peer))),
            NvlinkEnd::Switch => Err(Failure::NotSupported),
        }
    }

    fn nvmlDeviceGetGpuFabricInfo(device: Device, info: Out<FabricInfo>) {
        const COMPLETED: u8 = 3;
        let clique = gpu(device)?.clique.ok_or(Failure::NotSupported)?;
        valid(set(
            info,
            FabricInfo { cluster: *b"virtual cluster.", status: 0, clique, state: COMPLETED },
        ))
    }
);
