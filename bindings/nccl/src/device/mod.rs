//! NCCL's device API, with which a program's own kernels reach other ranks.
//!
//! All device code of that API is in NCCL's headers, and is compiled into the program. The library
//! only has to fill the structures that this code reads (`abi`): a description for each window
//! (`handles`), a device communicator (`communicator`), and the queues of its proxy (`queues`).

pub mod abi;
mod communicator;
mod handles;
mod queues;
mod requirements;
mod teams;

pub use communicator::DeviceComm;
pub use handles::Handles;
pub use requirements::{Layout, Needs, barrier_bytes, barrier_signals};
pub use teams::Teams;
