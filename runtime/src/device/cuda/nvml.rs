//! Queries that only NVML, NVIDIA's management library, can answer.

use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{NVML_GPU_FABRIC_STATE_COMPLETED, nvmlGpuFabricInfo_t};

fn device(nvml: &Nvml, uuid: u128) -> Option<Device<'_>> {
    let digits = format!("{uuid:032x}");
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &digits[range]);
    nvml.device_by_uuid(format!("GPU-{}", groups.join("-"))).ok()
}

/// A GPU's position among all GPUs of its host, visible or not.
pub fn index(uuid: u128) -> Option<u32> {
    device(&Nvml::init().ok()?, uuid)?.index().ok()
}

/// The cluster UUID and the clique id of a GPU that is part of a multi-node NVLink domain.
pub fn fabric(uuid: u128) -> Option<(u128, u32)> {
    let nvml = Nvml::init().ok()?;
    let device = device(&nvml, uuid)?;
    let query = nvml.lib().nvmlDeviceGetGpuFabricInfo.as_ref().ok()?;
    // SAFETY: the structure is plain data, which the library fills in for a live handle.
    let info = unsafe {
        let mut info: nvmlGpuFabricInfo_t = std::mem::zeroed();
        (query(device.handle(), &mut info) == 0).then_some(info)?
    };
    let cluster = u128::from_be_bytes(bytemuck::cast(info.clusterUuid));
    let is_ready = u32::from(info.state) == NVML_GPU_FABRIC_STATE_COMPLETED && info.status == 0;
    (is_ready && cluster != 0).then_some((cluster, info.cliqueId))
}
