//! What a rank tells the others about its device at set-up.

use std::fmt;

use hocket_plan::Capability;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Profile {
    pub name: String,
    pub gpu: Option<GpuProfile>,
    /// The UUIDs of the visible GPUs whose memory the driver does not let this GPU address.
    pub unreachable: Vec<u128>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct GpuProfile {
    pub uuid: u128,
    pub address: PciAddress,
    pub capability: Capability,
    /// The number of multiprocessors that this rank could use before this communicator was set up.
    pub share: u32,
    pub multiprocessors: u32,
    pub has_multicast: bool,
    /// The cluster UUID and the clique id of the GPU's NVLink domain, if the domain can span hosts.
    pub fabric: Option<(u128, u32)>,
}

/// A GPU's address on the PCI bus. It is printed in the format that sysfs uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PciAddress {
    pub domain: u32,
    pub bus: u32,
    pub device: u32,
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.0", self.domain, self.bus, self.device)
    }
}
