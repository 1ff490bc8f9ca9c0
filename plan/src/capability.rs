//! Generations of NVIDIA GPUs, and the features that Hocket uses of each.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A GPU's compute capability. Capability 9.0 is parsed and stored as `90`, as in NVIDIA's name
/// `sm_90`, and is displayed as `9.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Capability(u32);

impl Capability {
    /// The capability of the V100, which is the oldest GPU that Hocket's kernels run on.
    pub const VOLTA: Self = Self::new(7, 0);
    /// The capability of the A100.
    pub const AMPERE: Self = Self::new(8, 0);
    /// The capability of the H100.
    pub const HOPPER: Self = Self::new(9, 0);
    /// The capability of the B200.
    pub const BLACKWELL: Self = Self::new(10, 0);

    /// The capability `major.minor`.
    pub const fn new(major: u32, minor: u32) -> Self {
        Self(10 * major + minor)
    }

    /// Returns the number in the architecture's name, such as the 90 of `sm_90`.
    pub const fn number(self) -> u32 {
        self.0
    }

    /// Whether an access can tell the L2 cache to evict its data first.
    pub fn has_cache_policies(self) -> bool {
        self >= Self::AMPERE
    }

    /// Whether thread blocks can form clusters.
    pub fn has_clusters(self) -> bool {
        self >= Self::HOPPER
    }

    /// Whether a kernel can start while the previous one in its stream is still running.
    pub fn has_dependent_launch(self) -> bool {
        self >= Self::HOPPER
    }

    /// Whether a kernel's remote writes can be kept from slowing down other kernels' fences.
    pub fn has_sync_domains(self) -> bool {
        self >= Self::HOPPER
    }

    /// Whether the GPU has the `multimem` instructions, by which kernels use NVLS.
    pub fn has_multimem(self) -> bool {
        self >= Self::HOPPER
    }

    /// Whether a kernel sees a NIC's writes to the GPU's memory in order, without a flush.
    pub fn orders_nic_writes(self) -> bool {
        self >= Self::HOPPER
    }

    /// Whether the GPU has TMA copies, and gives a block enough shared memory for Hocket's use of
    /// them. GPUs of capability 12 give too little.
    pub fn has_tma(self) -> bool {
        (Self::HOPPER..Self::new(12, 0)).contains(&self)
    }
}

impl From<u32> for Capability {
    /// The capability with this [number](Self::number).
    fn from(number: u32) -> Self {
        Self(number)
    }
}

impl FromStr for Capability {
    type Err = ParseIntError;

    fn from_str(number: &str) -> Result<Self, Self::Err> {
        number.parse().map(Self)
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 / 10, self.0 % 10)
    }
}
