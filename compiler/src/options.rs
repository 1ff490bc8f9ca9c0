//! The choices that turn one program into different schedules.

use hocket_plan::{Direction, MAX_LANES, Protocol, Registered};

/// What to compile for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Options {
    /// The buffers that peers can address.
    pub registered: Registered,
    /// Whether any rank may call the schedule in place.
    pub in_place: bool,
    /// The protocol.
    pub protocol: Protocol,
    /// The direction of transfers without a hint. By default, whichever moves fewer bytes.
    pub direction: Option<Direction>,
    /// The most lanes a rank, as each needs a block. Lanes beyond that are merged.
    pub lanes: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            registered: Registered::NEITHER,
            in_place: true,
            protocol: Protocol::Bulk,
            direction: None,
            lanes: MAX_LANES,
        }
    }
}
