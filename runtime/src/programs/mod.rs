//! The source from which the runtime gets its choices, schedules and kernels.

mod files;
mod kernels;
mod query;
mod source;
mod suitability;

pub use files::{StoredFile, check_same_files};
pub use kernels::{Kernels, has_long_kernel, kernel_spec};
pub use query::{Choice, Query, Recipe};
pub use source::Programs;
pub use suitability::{Objection, Unsuitable};
