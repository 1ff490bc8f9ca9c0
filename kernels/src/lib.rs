//! Generates kernels for NVIDIA GPUs and for the host CPU, with LLVM.
//!
//! A kernel is made in two steps. The *lowering* (`lower`) turns a
//! [`KernelSpec`](hocket_plan::abi::KernelSpec) into LLVM IR, and LLVM's code generator (`codegen`)
//! turns that IR into PTX or an object file.
//!
//! GPUs and the host share one lowering. Everything that differs between them is behind the
//! `Backend` trait: thread indices, ordered memory accesses, barriers, and the way to wait.

#![allow(unsafe_code, reason = "LLVM's JIT has only a C interface")]

mod backend;
mod cache;
mod codegen;
mod error;
mod generate;
mod ir;
mod jit;
mod lower;
mod processor;

pub use backend::switch_reduces;
pub use cache::Cache;
pub use error::Error;
pub use generate::{code, device_function, llvm_ir};
pub use jit::HostKernel;
pub use processor::Processor;
