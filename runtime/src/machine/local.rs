//! Detects this machine's topology. The GPUs and their NVLinks come from NVML, and the NICs and the
//! PCIe tree come from sysfs.

use std::fs::File;
use std::io::{self, Read};
use std::sync::OnceLock;

use hocket_plan::Capability;
use hocket_topology::{Card, Gpu, Host, Peer, Topology};
use itertools::Itertools;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::PciInfo;
use nvml_wrapper_sys::bindings::NVML_NVLINK_MAX_LINKS;

use super::sysfs::Sysfs;
use crate::device::PciAddress;
use crate::error::Error;

const NVSWITCH_CLASS: &str = "0x068000";

/// Loads the topology that `argument` names. The argument is a preset (`dgx-h100:4`), a family
/// (`torus:4x4`), the path of a file, or `local` for this machine.
pub fn load_topology(argument: &str) -> Result<Topology, Error> {
    // The name `local` is treated as a file that describes this machine, so that `local:4` and
    // `topology.conf:local` work too.
    let open = |name: &str| -> io::Result<Box<dyn Read>> {
        match name {
            "local" => Ok(Box::new(io::Cursor::new(detect()?.to_ron()))),
            path => Ok(Box::new(File::open(path)?)),
        }
    };
    hocket_topology::load(argument, open).map_err(|error| Error::Usage(error.to_string()))
}

fn detect() -> io::Result<Topology> {
    let sysfs = Sysfs::system();
    let gpus = nvlinks().as_ref().map_err(|why| io::Error::other(why.clone()))?;
    let gpus = gpus.iter().map(|(address, gpu)| sysfs.gpu(address, gpu.clone()));
    let ports = sysfs.nics(sysfs.active_ports()).into_iter().map(|(_, card)| card);
    Host { cards: gpus.chain(ports).collect(), notes: Vec::new() }
        .topology()
        .map_err(io::Error::other)
}

/// Describes the GPU at an address, or returns `None` if NVML does not know it.
pub fn gpu_card(address: PciAddress, sysfs: &Sysfs) -> Option<Card> {
    let gpus = nvlinks().as_ref().inspect_err(|why| tracing::info!("no links are known: {why}"));
    let (address, gpu) = gpus.ok()?.iter().find(|(own, _)| *own == address.to_string())?;
    Some(sysfs.gpu(address, gpu.clone()))
}

/// The address and the links of each GPU of the host. Asking NVML is slow, so it is asked once.
fn nvlinks() -> &'static Result<Vec<(String, Gpu)>, String> {
    static GPUS: OnceLock<Result<Vec<(String, Gpu)>, String>> = OnceLock::new();
    GPUS.get_or_init(|| match Nvml::init().and_then(|nvml| gpus(&nvml, &Sysfs::system())) {
        Ok(gpus) if gpus.is_empty() => Err("this machine has no GPU".into()),
        Err(NvmlError::LibloadingError(_)) => Err("NVIDIA's driver is not installed".into()),
        gpus => gpus.map_err(|error| format!("NVML failed: {error}")),
    })
}

fn gpus(nvml: &Nvml, sysfs: &Sysfs) -> Result<Vec<(String, Gpu)>, NvmlError> {
    // A container may be forbidden to open some of the GPUs that NVML counts.
    let devices = (0..nvml.device_count()?).flat_map(|n| nvml.device_by_index(n)).collect_vec();
    let buses: Vec<String> =
        devices.iter().map(|device| device.pci_info().map(bus)).try_collect()?;
    let mut gpus = Vec::new();
    for (device, own) in devices.iter().zip(&buses) {
        let capability = device.cuda_compute_capability()?;
        let mut gpu =
            Gpu::nvidia(Capability::new(capability.major as u32, capability.minor as u32));
        for link in (0..NVML_NVLINK_MAX_LINKS).map(|link| device.link_wrapper_for(link)) {
            if link.is_active().unwrap_or(false) {
                // The device at the far end is taken to be an NVSwitch unless it is known to be
                // something else. A virtual machine cannot see the switches, and a compute tray
                // cannot see the switches of its rack.
                let is_gpu = |far: &String| {
                    let class = sysfs.class(far);
                    buses.contains(far) || !class.is_empty() && class != NVSWITCH_CLASS
                };
                let far = link.remote_pci_info().map(bus).ok().filter(is_gpu);
                gpu.peers.push((far.map_or(Peer::Switch, Peer::Gpu), 1));
            }
        }
        gpus.push((own.clone(), gpu));
    }
    Ok(gpus)
}

fn bus(PciInfo { domain, bus, device, .. }: PciInfo) -> String {
    PciAddress { domain, bus, device }.to_string()
}
