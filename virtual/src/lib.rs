//! A virtual machine of many NVIDIA GPUs. It runs Hocket's real PTX under the real runtime, checks
//! every access against PTX's memory model, and refuses what CUDA's documentation forbids.
//!
//! The machine shares no logic with the kernel generator, and knows nothing about collectives.
//!
//! ```text
//! program ─▶ virtual/library (libcuda.so) ─▶ socket ─▶ server ─▶ driver ─▶ executor ─▶ model
//!       └──▶ the runtime's virtual network ──┘                      └────▶ nic ────────┘
//! ```
//!
//! | Module | Job |
//! | --- | --- |
//! | `server` | Serves programs over a socket, from one thread that owns the machine. |
//! | `driver` | Implements the CUDA driver: memory, modules, streams, events and graphs. |
//! | `nic` | Carries one-sided transfers between hosts. |
//! | `executor` | Runs kernels, warp by warp. |
//! | `world` | Holds the scheduler's randomness, the time, and what the host knows. |
//! | `model` | Holds memory, and finds data races. |
//! | `ptx` | Parses and decodes PTX. |
//! | `hardware` | Turns a topology into GPUs, and lists the faults that can be injected. |
//! | `pcie` | Places the GPUs and NICs in PCIe trees, and shows those as Linux does. |

mod driver;
mod executor;
mod handles;
mod hardware;
mod model;
mod nic;
mod pcie;
mod ptx;
mod server;
mod world;

pub use driver::{Driver, Finding, Options, PtxFilter};
pub use hardware::{Fault, Hardware};
pub use server::Machine;
