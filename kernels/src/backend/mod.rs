//! The parts of a kernel that depend on the processor.
//!
//! `interface` declares what the lowering needs from a processor. `gpu` and `host` implement it.

mod gpu;
mod host;
mod interface;

pub use gpu::{FunctionArguments, Gpu, switch_reduces};
pub use host::Host;
pub use interface::{Atomics, Backend, Multimem, Order, Wait};
