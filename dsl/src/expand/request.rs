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
    /// A lower limit than usual on the chunks that the program may use, for a caller that cannot
    /// wait long.
    pub most_chunks: Option<u64>,
}
