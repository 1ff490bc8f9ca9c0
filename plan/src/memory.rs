//! The kinds of memory that a schedule uses, and which of them peers and networks can access.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Rank;

/// A kind of memory that every rank has.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub enum Area {
    /// The caller's input.
    Input,
    /// The caller's output.
    Output,
    /// Scratch for data without flags, whose arrival has to be announced by a signal.
    Scratch,
    /// Scratch in which every 4 bytes of data have a flag, as in NCCL's LL protocol. A read waits
    /// until the flags show that the data has arrived.
    Packets,
    /// Scratch in which every 128 bytes include one flag, as in NCCL's LL128 protocol. It needs
    /// links that deliver a 128-byte store in one piece.
    Lines,
    /// Scratch for data without flags that only its own rank and the network can access.
    Network,
}

impl Area {
    /// The areas that belong to the communicator, in the order of [`Scratch::slots`].
    pub const STAGING: [Self; 4] = [Self::Scratch, Self::Packets, Self::Lines, Self::Network];

    /// Returns the area's position in [`Area::STAGING`], or `None` for the caller's buffers.
    pub fn staging_index(self) -> Option<usize> {
        (self as usize).checked_sub(Self::Scratch as usize)
    }

    /// Whether this is one of the caller's buffers.
    pub fn is_callers(self) -> bool {
        self.staging_index().is_none()
    }

    /// Whether data in this area carries flags that show when it has arrived.
    pub fn is_flagged(self) -> bool {
        matches!(self, Self::Packets | Self::Lines)
    }
}

/// One chunk of one rank's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "(Area, Rank, u32)", into = "(Area, Rank, u32)")]
pub struct Place {
    /// The area that holds the chunk.
    pub area: Area,
    /// The rank that owns the memory.
    pub rank: Rank,
    /// The chunk's index in the area.
    pub chunk: u32,
}

impl From<(Area, Rank, u32)> for Place {
    fn from((area, rank, chunk): (Area, Rank, u32)) -> Self {
        Self { area, rank, chunk }
    }
}

impl From<Place> for (Area, Rank, u32) {
    fn from(place: Place) -> Self {
        (place.area, place.rank, place.chunk)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}][{}]", self.area, self.rank, self.chunk)
    }
}

/// Which of the caller's buffers are windows that peers can address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Registered {
    /// Whether peers can address the input.
    pub input: bool,
    /// Whether peers can address the output.
    pub output: bool,
}

impl Registered {
    /// Peers can address neither the input nor the output.
    pub const NEITHER: Self = Self { input: false, output: false };
    /// Peers can address both the input and the output.
    pub const BOTH: Self = Self { input: true, output: true };

    /// Whether peers can address `area`.
    pub fn exposes(self, area: Area) -> bool {
        match area {
            Area::Input => self.input,
            Area::Output => self.output,
            area => area != Area::Network,
        }
    }
}

/// The memory that a network can read and write. Each variant includes the memory of those before
/// it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub enum NicReach {
    /// Only [`Area::Network`].
    #[default]
    Scratch,
    /// The network's scratch and registered buffers.
    Windows,
    /// The network's scratch, registered buffers, and the unregistered buffers of the rank that
    /// makes the put or the get.
    OwnBuffers,
}

impl NicReach {
    /// Whether the network can access `area`. `is_own` says that the area is on the rank that makes
    /// the put or the get, and not on its peer.
    pub fn includes(self, area: Area, registered: Registered, is_own: bool) -> bool {
        let needed = match area {
            Area::Network => Self::Scratch,
            Area::Input | Area::Output if registered.exposes(area) => Self::Windows,
            Area::Input | Area::Output if is_own => Self::OwnBuffers,
            _ => return false,
        };
        self >= needed
    }
}

/// How much scratch one tile needs on each rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scratch {
    /// The number of chunks in each of [`Area::STAGING`].
    pub slots: [u32; 4],
    /// The number of tiles after which the same memory is used again, which is 1, 2 or 4.
    pub depth: u32,
}

impl Scratch {
    /// Returns the number of chunks in `area`, or zero if it is one of the caller's buffers.
    pub fn slots_of(&self, area: Area) -> u32 {
        area.staging_index().map_or(0, |index| self.slots[index])
    }
}
