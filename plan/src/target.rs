//! The choices that turn one program into different schedules.

use crate::{Direction, MAX_LANES, Protocol, Rank, Registered};

/// What an algorithm is compiled for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Target {
    /// The number of ranks.
    pub ranks: u32,
    /// The number of nodes that they fill, in order.
    pub nodes: u32,
    /// The root, for a collective that has one.
    pub root: Rank,
    /// The buffers that peers can address.
    pub registered: Registered,
    /// Whether any rank may call the schedule in place.
    pub in_place: bool,
    /// The protocol.
    pub protocol: Protocol,
    /// The direction of bulk transfers that have no hint. By default, whichever moves fewer bytes.
    pub direction: Option<Direction>,
    /// The most lanes a rank. More are merged.
    pub lanes: u32,
}

impl Target {
    /// One node, with plain buffers, in place or not, and the bulk protocol.
    pub fn new(ranks: u32) -> Self {
        Self {
            ranks,
            nodes: 1,
            root: Rank(0),
            registered: Registered::NEITHER,
            in_place: true,
            protocol: Protocol::Bulk,
            direction: None,
            lanes: MAX_LANES,
        }
    }
}
