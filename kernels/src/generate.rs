//! Runs the steps that turn a specification into a kernel: check, lower, optimise and emit.

use hocket_plan::Capability;
use hocket_plan::abi::{Format, KernelKind, KernelSpec};
use inkwell::context::Context;
use inkwell::module::Module;

use crate::codegen::CodeGenerator;
use crate::error::Error;
use crate::ir::Ir;
use crate::lower::{lower, lower_function};
use crate::processor::Processor;

/// Generates a kernel, and returns its optimised LLVM IR as text.
pub fn llvm_ir(spec: &KernelSpec, processor: Processor) -> Result<String, Error> {
    with_module(
        spec,
        processor,
        |ir| lower(ir, spec, processor),
        |_, module| Ok(module.print_to_string().to_string()),
    )
}

/// Generates a kernel's code, which is PTX for a GPU and an object file for the host.
pub fn code(spec: &KernelSpec, processor: Processor) -> Result<Vec<u8>, Error> {
    with_module(spec, processor, |ir| lower(ir, spec, processor), CodeGenerator::emit)
}

/// Generates the PTX of a device function. `longest_table` is the number of entries in the
/// longest table that it has to run.
pub fn device_function(
    spec: &KernelSpec,
    name: &str,
    longest_table: usize,
    capability: Capability,
) -> Result<Vec<u8>, Error> {
    let lower = |ir: &Ir| lower_function(ir, spec, name, longest_table, capability);
    with_module(spec, Processor::Gpu(capability), lower, CodeGenerator::emit)
}

fn with_module<T>(
    spec: &KernelSpec,
    processor: Processor,
    lower: impl FnOnce(&Ir),
    finish: impl FnOnce(&CodeGenerator, &Module) -> Result<T, Error>,
) -> Result<T, Error> {
    let _span = tracing::debug_span!("generate", ?processor).entered();
    // The general kernel and the transfer kernel omit the features that the processor lacks.
    if spec.kind == KernelKind::Specialised {
        check_support(spec, processor)?;
    }
    let generator = CodeGenerator::new(processor)?;
    let context = Context::create();
    let builder = context.create_builder();
    let ir = Ir::new(&context, &builder, generator.new_module(&context));
    lower(&ir);
    generator.optimise(&ir.module)?;
    finish(&generator, &ir.module)
}

fn check_support(spec: &KernelSpec, processor: Processor) -> Result<(), Error> {
    let uses_lines = spec.shape.moves().iter().any(|shape| shape.format == Format::Lines);
    if uses_lines && processor == Processor::Host {
        return Err(Error::Unsupported(
            "the lines protocol needs a GPU, as a CPU may split a 128-byte store",
        ));
    }
    if !spec.shape.takes(spec.data_type) {
        return Err(Error::Unsupported("a program with types or formulas needs bf16, f16 or f32"));
    }
    let is_hopper = matches!(processor, Processor::Gpu(own) if own >= Capability::HOPPER);
    if (spec.uses_tma || spec.uses_multicast) && !is_hopper {
        return Err(Error::Unsupported(
            "TMA and NVLS need a GPU of compute capability 9.0 or later",
        ));
    }
    Ok(())
}
