//! What the tools for authors need to know about a program: what it prints, which of its chunks is
//! wrong, and its errors as data.

use std::sync::Arc;

pub use hocket_dsl::{
    Algorithm as Definition, Diagnostics, LIMIT, Location, Message, Outline, Position, Program,
    Symbol, SymbolKind, WrongChunk,
};
use hocket_dsl::{Limits, Request};
use hocket_plan::{Target, Verified, verify};

pub use crate::algorithm::written_out;
use crate::algorithm::{BUILT_IN, diagnosed, verified};
use crate::rejections::explain;
use crate::{Algorithm, Error};

/// The built-in algorithms, to which a program's files are added.
pub fn library() -> &'static Program {
    &BUILT_IN
}

/// Returns the text of one of the library's files.
pub fn library_file(name: &std::path::Path) -> Option<&'static str> {
    hocket_algorithms::files().find(|(own, _)| name.as_os_str() == *own).map(|(_, text)| text)
}

/// Formats a program. Messages call the text `path`.
pub fn format(path: &std::path::Path, text: &str) -> Result<String, Error> {
    hocket_dsl::format(path, text).map_err(diagnosed)
}

/// Returns the lines that a program prints when it is expanded for `target`.
pub fn printed(algorithm: &Algorithm, target: &Target) -> Vec<String> {
    let program = algorithm.program(target.root).filter(|_| target.check().is_ok());
    program.map(|(program, request)| program.printed(target, &request)).unwrap_or_default()
}

/// Compiles and verifies a definition with its default parameters. Returns false, without a
/// verdict, if it reads and writes more than `most_chunks` chunks.
pub fn check_within(
    definition: &Definition,
    target: &Target,
    most_chunks: u64,
) -> Result<bool, Diagnostics> {
    let (request, limits) =
        (Request::default(), Limits { chunks: Some(most_chunks), ..Limits::default() });
    let Ok(trace) = definition.expand_within(target, &request, limits)? else { return Ok(false) };
    match verify(hocket_compiler::compile(trace, target)) {
        Ok(_) => Ok(true),
        Err(rejection) => Err(explain(definition, &request, target, &rejection)),
    }
}

/// Compiles a program that has a wrong output as if its outputs were the required ones, so that it
/// can be simulated and shown. The schedule must not be run in place of the program's collective.
pub fn compile_as_written(
    algorithm: &Algorithm,
    target: &Target,
) -> Option<(Arc<Verified>, WrongChunk)> {
    let (program, request) = algorithm.program(target.root)?;
    let wrong = program.wrong_chunk(target, &request)?;
    let mut target = target.clone();
    // Only a standard collective says where its buffers lie when it is called in place.
    (target.uses_symmetry, target.in_place) = (false, false);
    let trace = algorithm.expand(&target).ok()?.into_own_collective().ok()?;
    Some((verified(hocket_compiler::compile(trace, &target)).ok()?, wrong))
}
