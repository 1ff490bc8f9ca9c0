//! The properties that Hocket must have for any input, in a form that a fuzzer can check.
//!
//! `tools/fuzz` searches for inputs that break a property. The tests run the inputs in `inputs/`,
//! which holds the fuzzer's starting points and the minimised form of each failure that it found.

mod bundles;
mod files;
mod programs;
mod symmetric;
mod wire;

pub use programs::{RandomProgram, random_target};
pub use symmetric::{SymmetricProgram, expands_alike, symmetric_target};

/// A check of one input. It panics if Hocket mishandles the input, and returns `None` if Hocket
/// refuses the input.
pub type Property = fn(&[u8]) -> Option<()>;

/// All properties, each with the name of its folder of inputs.
pub const PROPERTIES: [(&str, Property); 10] = [
    ("language", files::language),
    ("msccl", files::msccl),
    ("topology", files::topology),
    ("schedule", files::schedule),
    ("tables", files::tables),
    ("bundle", bundles::bundle),
    ("bootstrap", wire::bootstrap),
    ("network", wire::network),
    ("compiler", programs::compiler),
    ("cpu", programs::cpu),
];
