//! Ranks on NVIDIA GPUs.

mod arenas;
mod background;
mod call_streams;
mod caller;
mod commands;
mod copier;
mod driver;
mod frees;
mod gpu;
mod handles;
mod launch;
mod memory;
mod modules;
mod multicast;
mod nvml;
mod process;
mod ranges;
mod stream;
mod tracker;
mod windows;

pub use background::{COMPILER_STACK_BYTES, stop_compiling};
pub use call_streams::{CallStreams, Streams};
pub use caller::Caller;
pub use copier::Copier;
pub use driver::{gpu_count, start_driver};
pub use gpu::{Gpu, allocate_registrable, nvml_index};
pub use process::release_memory;
pub use stream::{Graph, Stream};
