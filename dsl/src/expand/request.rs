//! What the user asks of an expansion.

use std::collections::BTreeMap;

use hocket_plan::Rank;

/// The user's choices for an expansion, apart from the target.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Request {
    /// The root rank, for a collective that has one.
    pub root: Rank,
    /// Values for the algorithm's parameters, by name. Each is a number, `true`, `false` or the
    /// name of an algorithm.
    pub settings: BTreeMap<String, String>,
    /// Whether only the trace's collective is wanted. A definition is then not run again as an
    /// algorithm, for which its formulas may be too large.
    pub wants_only_collective: bool,
}

/// Limits for a caller that has no use for a large or a slow algorithm, and wants to know soon.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Limits {
    /// The most chunks that the representatives' buffers may have, and that their assignments may
    /// read and write.
    pub chunks: Option<u64>,
    /// The most times that data may pass from one rank to another on its way to an output.
    pub hops: Option<u32>,
    /// The most sources of one reduction.
    pub sources: Option<u64>,
}

/// The one of a request's [`Limits`] that a program has exceeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exceeded {
    /// [`Limits::chunks`].
    Chunks,
    /// [`Limits::hops`].
    Hops,
    /// [`Limits::sources`].
    Sources,
}
