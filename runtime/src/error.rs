//! What can go wrong.

use thiserror::Error;

/// Why a communicator did not do what it was asked.
#[derive(Clone, Debug, Error)]
#[non_exhaustive]
pub enum Error {
    /// The request makes no sense, or is past a limit. Nothing was done.
    #[error("{0}")]
    Usage(String),
    /// The algorithm is wrong. Nothing was done.
    #[error("{0}")]
    Algorithm(String),
    /// There is not enough memory.
    #[error("{0}")]
    OutOfMemory(String),
    /// The driver, the code generator or the system failed.
    #[error("{0}")]
    System(String),
    /// A call gave up waiting, or the ranks disagreed on it. Every later call gives the same error.
    #[error("{0}")]
    Poisoned(String),
}

pub type Result<T> = std::result::Result<T, Error>;

pub fn usage<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::Usage(message.into()))
}

pub fn out_of_memory(bytes: u64, whose: &str) -> Error {
    Error::OutOfMemory(format!("{} does not fit in {whose} memory", bytesize::ByteSize(bytes)))
}
