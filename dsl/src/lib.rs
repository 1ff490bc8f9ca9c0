//! The language in which algorithms are written. `docs/language.md` is its reference.
//!
//! A [`Program`] is a set of files that have been parsed and whose names have been resolved.
//! *Expanding* one of its algorithms for a target runs the loops and calls, and produces a
//! [`hocket_plan::Trace`], which is the list of copies and reductions that the algorithm makes.

mod algorithm;
mod ast;
mod declarations;
mod diagnostic;
mod expand;
mod format;
mod grammar;
mod habits;
mod loader;
mod names;
mod outline;
mod parse;
mod program;
mod sources;
mod stack;
mod syntax_error;

pub use algorithm::{Algorithm, WrongChunk};
pub use diagnostic::{Diagnostics, Message};
pub use expand::{Exceeded, Limits, Request};
pub use format::format;
pub use loader::LIMIT;
pub use outline::{Outline, Symbol, SymbolKind};
pub use program::Program;
pub use sources::{Location, Position};
