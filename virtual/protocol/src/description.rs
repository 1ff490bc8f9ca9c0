//! What a machine tells programs about its GPUs and its work.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A GPU's number in the whole machine, which is its rank in the machine's topology.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GpuId(pub u32);

impl GpuId {
    /// The number as an index.
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// The GPU's PCI domain and bus. No real device has this domain.
    pub fn pci_address(self) -> (u32, u32) {
        (0xfffe, self.0)
    }
}

impl fmt::Display for GpuId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The operating system's number for a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessId(pub u32);

/// A machine's driver and GPUs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    /// The version of CUDA, where 12,080 stands for 12.8.
    pub driver_version: u32,
    /// The GPUs of all hosts, in order.
    pub gpus: Vec<GpuDescription>,
}

/// One GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuDescription {
    /// Its number.
    pub id: GpuId,
    /// The number of its host.
    pub host: u32,
    /// Its model, which always says that it is virtual.
    pub name: String,
    /// Its compute capability, where 90 stands for 9.0.
    pub capability: u32,
    /// The number of its multiprocessors.
    pub multiprocessors: u32,
    /// The size of its memory.
    pub memory_bytes: u64,
    /// The most shared memory that a block can have.
    pub shared_bytes: u32,
    /// Whether it is connected to a switch that can multicast.
    pub has_multicast: bool,
    /// The number of its NVLink domain, if that domain spans hosts.
    pub clique: Option<u32>,
    /// What each of its NVLinks leads to.
    pub nvlinks: Vec<NvlinkEnd>,
}

/// The far end of an NVLink.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NvlinkEnd {
    /// An NVSwitch.
    Switch,
    /// Another GPU.
    Gpu(GpuId),
}

/// How much a machine has done.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Statistics {
    /// The number of instructions that warps have run.
    pub instructions: u64,
    /// The number of pairs of conflicting accesses whose order has been checked.
    pub comparisons: u64,
    /// The number of data races and faults that have been found.
    pub findings: usize,
}
