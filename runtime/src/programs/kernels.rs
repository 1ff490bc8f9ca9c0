//! Which kernel a program needs, and when a call gets that kernel.

use hocket_plan::abi::{KernelShape, KernelSpec, RankProgram};
use hocket_plan::{Area, DataType, Engine, Operator};
use strum::{EnumString, VariantNames};

/// When a call gets the kernel that is specialised for it. Until then it runs on the general
/// kernel, whose results have the same bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Kernels {
    /// Its first call waits for the compiler.
    #[default]
    Wait,
    /// On a GPU, another thread compiles it. The process has to stop that thread before it exits.
    Background,
    /// Never.
    General,
}

/// Whether a program has a kernel of its own for [long calls](KernelSpec::is_long).
pub fn has_long_kernel(program: &RankProgram) -> bool {
    program.scratch.slots_of(Area::Scratch) > 0
}

/// What to compile for a program. Copying depends only on the elements' size, so types share
/// kernels.
pub fn kernel_spec(
    shape: &KernelShape,
    data_type: DataType,
    operator: Operator,
    engine: Engine,
    is_multicast: bool,
) -> KernelSpec {
    let moves = shape.moves();
    let is_typed = shape.typing().is_some();
    let computes =
        is_typed || operator == Operator::PreMulSum || moves.iter().any(|shape| shape.reduces());
    let (data_type, operator) = match data_type.bytes() {
        _ if computes => (data_type, operator),
        1 => (DataType::U8, Operator::Sum),
        2 => (DataType::Bf16, Operator::Sum),
        _ => (DataType::F32, Operator::Sum),
    };
    KernelSpec {
        // The length of scaled blocks is no multiple of what the TMA copies.
        uses_tma: engine == Engine::Tma && !is_typed,
        uses_multicast: is_multicast && moves.iter().any(|it| it.multicast.from || it.multicast.to),
        ..KernelSpec::new(shape.clone(), data_type, operator)
    }
}
