//! The crate's error type.

/// The reason why a problem cannot be solved.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);
