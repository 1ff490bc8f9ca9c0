//! The shape of a mixture of experts.
//!
//! Each rank has some rows, which are called its *tokens*, and is their *home*. Each token chooses
//! some experts. A *routing* says which ranks a token therefore goes to, and in which rows those
//! ranks keep it.

use serde::{Deserialize, Serialize};

/// The most experts that a token can choose.
pub const MAX_CHOICES: u32 = 32;

/// The most ranks that can address each other's routed operands. Each of them has to number the
/// rows of all the others. No NVLink domain is larger.
pub const MAX_DIRECTLY_ROUTED_RANKS: u32 = 72;

/// What a rank that gets a token has a row for.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum RowFor {
    /// The rank has one row for the token. The rows are ordered by home, and then by token.
    Rank,
    /// The rank has a row for each of the token's choices among its experts. Each expert has room
    /// for all ranks' tokens, and its rows come first in that room, ordered as for [`Self::Rank`].
    Expert,
}

/// What all ranks have to agree on in order to route their tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Experts {
    /// The number of experts. Each rank has equally many, with consecutive numbers.
    pub count: u32,
    /// The number of experts that a token chooses.
    pub choices: u32,
    /// The most tokens that a rank may have.
    pub capacity: u32,
    /// What a rank that gets a token has a row for.
    pub row_for: RowFor,
}
