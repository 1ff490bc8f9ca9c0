//! The ways in which evaluation can stop early, and helpers that make the common errors.

use super::request::Exceeded;
use super::value::Value;
use crate::diagnostic::Diagnostic;
use crate::sources::Span;

/// Why evaluation stopped early.
pub enum Stop {
    Error(Box<Diagnostic>),
    /// An error after which no further statement may be run.
    Fatal(Box<Diagnostic>),
    /// Expansion must restart with every chunk cut into this many times as many pieces.
    Subdivide(u64, Span),
    /// The code at this place could not be shown to have the symmetry that is being tried.
    Asymmetric(Span),
    /// The program needs more chunks than it may use.
    TooLarge(Span),
    /// The program exceeds a limit that the caller has set.
    Exceeded(Exceeded),
    /// A dry run has counted as many assignments as it may.
    DryRunEnded,
    Return(Value),
}

pub type Outcome<T> = Result<T, Stop>;

impl From<Diagnostic> for Stop {
    fn from(error: Diagnostic) -> Self {
        Self::Error(Box::new(Diagnostic { is_algorithms_fault: true, ..error }))
    }
}

impl Stop {
    pub fn fatal(error: Diagnostic) -> Self {
        Self::Fatal(Box::new(Diagnostic { is_algorithms_fault: true, ..error }))
    }

    /// An error which says that the algorithm does not suit the request, though it may be correct.
    pub fn unsuitable(error: Diagnostic) -> Self {
        Self::Fatal(Box::new(error))
    }
}

pub fn fail<T>(span: Span, message: impl Into<String>, hint: &str) -> Outcome<T> {
    let hint = (!hint.is_empty()).then(|| hint.to_string());
    Err(Diagnostic::new(span, message).hint(hint).into())
}

pub fn mismatch<T>(span: Span, expected: &str, found: &Value) -> Outcome<T> {
    match found {
        Value::Varying(_) => Err(Stop::Asymmetric(span)),
        _ => fail(span, format!("expected {expected}, found {}", found.describe()), ""),
    }
}
