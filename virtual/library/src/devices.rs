//! Devices and their contexts. Every context of a GPU is its primary one.

use std::ffi::c_char;

use hocket_virtual_protocol::{Code, GpuId, MemoryRequest, Request, StreamRequest};

use crate::arguments::{Out, Outcome, no_flags, set, write_string};
use crate::session::{self, CONTEXT, call, call_for_word, gpu, visible};

/// A context's handle is this plus the number of its GPU.
const FIRST_CONTEXT: u64 = 0x100;

fn gpu_of_context(context: u64) -> Outcome<GpuId> {
    let found = visible()?.iter().find(|gpu| FIRST_CONTEXT + u64::from(gpu.id.0) == context);
    found.map(|gpu| gpu.id).ok_or_else(|| Code::InvalidContext.because("there is no such context"))
}

/// The value of a `CUdevice_attribute`.
fn attribute(number: u32, ordinal: i32) -> Outcome<u32> {
    let gpu = gpu(ordinal)?;
    let (domain, bus) = gpu.id.pci_address();
    Ok(match number {
        16 => gpu.multiprocessors,            // MULTIPROCESSOR_COUNT
        33 => bus,                            // PCI_BUS_ID
        34 => 0,                              // PCI_DEVICE_ID
        50 => domain,                         // PCI_DOMAIN_ID
        75 => gpu.capability / 10,            // COMPUTE_CAPABILITY_MAJOR
        76 => gpu.capability % 10,            // COMPUTE_CAPABILITY_MINOR
        91 => 1,                              // CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        97 => gpu.shared_bytes,               // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        110 | 124 => 1,                       // GPU_DIRECT_RDMA_WITH_CUDA_VMM and DMA_BUF
        128 => (gpu.capability >= 90).into(), // HANDLE_TYPE_FABRIC_SUPPORTED
        132 => gpu.has_multicast.into(),      // MULTICAST_SUPPORTED
        _ => {
            return Err(
                Code::InvalidValue.because("the virtual machine does not have this attribute")
            );
        }
    })
}

export!(
    fn cuInit(flags: u32) {
        no_flags(flags).and_then(|()| session::initialise())
    }

    fn cuDriverGetVersion(version: Out<u32>) {
        set(version, session::host()?.driver_version)
    }

    fn cuDeviceGetCount(count: Out<i32>) {
        set(count, visible()?.len() as i32)
    }

    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        gpu(ordinal).and_then(|_| set(device, ordinal))
    }

    fn cuDeviceGetAttribute(value: Out<u32>, number: u32, device: i32) {
        set(value, attribute(number, device)?)
    }

    fn cuDeviceGetName(name: *mut c_char, room: i32, device: i32) {
        // SAFETY: the caller's promise.
        unsafe { write_string(name, room.max(0) as usize, &gpu(device)?.name) }
    }

    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) {
        set(uuid, session::uuid(gpu(device)?).to_be_bytes())
    }

    fn cuDeviceCanAccessPeer(can_access: Out<i32>, device: i32, peer: i32) {
        let request = MemoryRequest::CanAccessPeer { gpu: gpu(device)?.id, peer: gpu(peer)?.id };
        set(can_access, call_for_word(Request::Memory(request))? as i32)
    }

    fn cuDevicePrimaryCtxRetain(context: Out<u64>, device: i32) {
        set(context, FIRST_CONTEXT + u64::from(gpu(device)?.id.0))
    }

    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        gpu(device).map(drop)
    }

    // The new context is not made current, so popping it changes nothing.
    fn cuCtxCreate_v2(context: Out<u64>, flags: u32, device: i32) {
        no_flags(flags)?;
        set(context, FIRST_CONTEXT + u64::from(gpu(device)?.id.0))
    }

    fn cuCtxPopCurrent_v2(context: Out<u64>) {
        set(context, CONTEXT.get().map_or(0, |gpu| FIRST_CONTEXT + u64::from(gpu.0)))
    }

    fn cuCtxDestroy_v2(context: u64) {
        gpu_of_context(context).map(drop)
    }

    fn cuCtxSetLimit(_limit: u32, _value: u64) {
        visible().map(drop)
    }

    fn cuCtxSetCurrent(context: u64) {
        visible()?;
        CONTEXT.set((context != 0).then(|| gpu_of_context(context)).transpose()?);
        Ok(())
    }

    fn cuCtxGetCurrent(context: Out<u64>) {
        visible()?;
        set(context, CONTEXT.get().map_or(0, |gpu| FIRST_CONTEXT + u64::from(gpu.0)))
    }

    fn cuCtxGetDevice(device: Out<i32>) {
        let ordinal = visible()?.iter().position(|gpu| Some(gpu.id) == CONTEXT.get());
        set(
            device,
            ordinal
                .ok_or_else(|| Code::InvalidContext.because("the thread has no current context"))?
                as i32,
        )
    }

    fn cuCtxSynchronize() {
        call(Request::Stream(StreamRequest::SynchronizeContext)).map(drop)
    }

    fn cuCtxEnablePeerAccess(peer: u64, flags: u32) {
        no_flags(flags)?;
        call(Request::Memory(MemoryRequest::EnablePeerAccess { peer: gpu_of_context(peer)? }))
            .map(drop)
    }
);
