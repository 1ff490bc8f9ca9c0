//! The processor that a rank runs on, which is either a GPU or the CPU.

mod cpu;
mod cuda;
pub mod host_memory;
mod interface;
mod launch;
mod memory;
mod profile;
mod rank_device;
mod status;

pub use cuda::{
    COMPILER_STACK_BYTES, Caller, Copier, Graph, Stream, Streams, allocate_registrable, gpu_count,
    nvml_index, release_memory, start_driver, stop_compiling,
};
pub use interface::Device;
pub use launch::{Command, Kernel, Launch, LaunchAttributes, NetworkProgress};
pub use memory::{Memory, Owner, Sharing};
pub use profile::{GpuProfile, PciAddress, Profile};
pub use rank_device::RankDevice;
pub use status::SharedStatus;
pub(crate) use status::status_word;
