//! A communicator's settings.

use std::time::Duration;

use strum::{Display, EnumString, VariantNames};

/// What the ranks run on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// GPUs if there are any, and otherwise the CPU.
    #[default]
    Auto,
    /// The threads that make the calls.
    Cpu,
    /// The visible NVIDIA GPUs, dealt out to the ranks in turn.
    Cuda,
}

impl Backend {
    /// `Cpu` or `Cuda`, whichever this means on this machine.
    pub fn resolved(self) -> Self {
        match self {
            Self::Auto if crate::cuda::device_count().is_ok() => Self::Cuda,
            Self::Auto => Self::Cpu,
            chosen => chosen,
        }
    }
}

/// Settings that hold for all calls.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// What the ranks run on.
    pub backend: Backend,
    /// How long one wait may last before the call fails. Five minutes by default.
    pub timeout: Option<Duration>,
    /// The number of nodes that algorithms are told the ranks make up.
    pub nodes: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self { backend: Backend::Auto, timeout: Some(Duration::from_secs(300)), nodes: 1 }
    }
}
