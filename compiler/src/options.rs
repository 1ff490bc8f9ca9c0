//! The choices that turn one program into different schedules.

use hocket_plan::{Area, MAX_LANES, Registered};
use strum::{Display, EnumString, VariantArray, VariantNames};

/// How a rank learns that data has arrived.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Display,
    EnumString,
    VariantArray,
    VariantNames,
)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Protocol {
    /// Bare data, then a fence and a signal. The most bandwidth.
    #[default]
    Bulk,
    /// A flag beside every 4 bytes. The least latency, at twice the traffic.
    Packets,
    /// A flag in every 128 bytes. Only for GPUs whose links keep such stores whole.
    Lines,
}

impl Protocol {
    /// Where data that is sent to a peer's scratch lands.
    pub(crate) fn area(self) -> Area {
        match self {
            Self::Bulk => Area::Scratch,
            Self::Packets => Area::Packets,
            Self::Lines => Area::Lines,
        }
    }
}

/// Which end of a bulk transfer does the work. Flagged data is always pushed.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, VariantArray, VariantNames,
)]
#[strum(serialize_all = "lowercase")]
pub enum Direction {
    /// The sender writes the receiver's memory.
    Push,
    /// The receiver reads the sender's memory.
    Pull,
}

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
