//! Limits on the sizes of collectives and kernel launches.

/// The most ranks in a collective.
pub const MAX_RANKS: u32 = 1 << 18;

/// The most lanes of one rank, which is also the most thread blocks in one launch.
pub const MAX_LANES: u32 = 256;

/// The most terms that an average can have.
pub const MAX_AVERAGED_TERMS: u32 = 1 << 20;
