//! The stored form of a schedule, and the migration from its earlier version.
//!
//! Version 2 added the symmetry. It also lists the caller's buffers by name, each with its type and
//! the source of its length, and names the function that a move applies. More kinds of buffer and
//! of function can so be added without changing the meaning of any file.

use std::borrow::Cow;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;
use thiserror::Error;

use crate::defaults::is_default;
use crate::{
    AxisSet, Collective, Formula, Function, Fused, Lane, Links, Move, NicReach, Origin, OriginId,
    Partition, Place, Registered, Schedule, Scratch, Sides, Symmetry,
};

/// The version of the format that this release writes.
const VERSION: u32 = 2;

/// Why a stored schedule cannot be read.
#[derive(Debug, Error)]
pub enum FormatError {
    /// The text is not a schedule in RON.
    #[error("not a schedule: {0}")]
    Syntax(#[from] Box<ron::error::SpannedError>),
    /// The schedule has a format version that this release cannot read.
    #[error("this schedule has format version {0}, and this Hocket reads 1 to {VERSION}")]
    Version(u32),
}

/// The type of a buffer's elements.
#[derive(Serialize, Deserialize)]
enum Element {
    /// The type that the call names, except in the operands to which a signature gives another.
    OfCall,
}

/// Where the length of a buffer's parts comes from.
#[derive(Serialize, Deserialize)]
enum Length {
    /// The number of elements that the call names, which is the same on all ranks.
    Count,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Buffer {
    name: String,
    element: Element,
    length: Length,
    registered: bool,
}

const BUFFERS: [&str; 2] = ["input", "output"];

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename = "Schedule")]
struct StoredSchedule<'a> {
    version: u32,
    name: String,
    collective: Collective,
    links: Links,
    #[serde(default, skip_serializing_if = "is_default")]
    domains: Partition,
    #[serde(default, skip_serializing_if = "is_default")]
    nic_reach: NicReach,
    pieces: u32,
    #[serde(default)]
    buffers: Vec<Buffer>,
    /// Version 1 had this in place of `buffers`.
    #[serde(default, skip_serializing, deserialize_with = "present")]
    registered: Option<Registered>,
    in_place: bool,
    scratch: Scratch,
    #[serde(default, skip_serializing_if = "is_default")]
    formulas: Vec<Formula>,
    #[serde(default, skip_serializing_if = "is_default")]
    is_lossy: bool,
    origins: Vec<Origin>,
    #[serde(default, skip_serializing_if = "is_default")]
    symmetry: Symmetry,
    ranks: Cow<'a, [Vec<Lane>]>,
}

fn present<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Registered>, D::Error> {
    Registered::deserialize(from).map(Some)
}

impl Serialize for Schedule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { name, collective, links, domains, origins, symmetry, .. } = self.without_lanes();
        let buffer = |(name, registered): (&str, bool)| Buffer {
            name: name.into(),
            element: Element::OfCall,
            length: Length::Count,
            registered,
        };
        let buffers = BUFFERS.into_iter().zip([self.registered.input, self.registered.output]);
        let stored = StoredSchedule {
            version: VERSION,
            name,
            collective,
            links,
            domains,
            nic_reach: self.nic_reach,
            pieces: self.pieces,
            buffers: buffers.map(buffer).collect(),
            registered: None,
            in_place: self.in_place,
            scratch: self.scratch,
            formulas: self.formulas.clone(),
            is_lossy: self.is_lossy,
            origins,
            symmetry,
            ranks: Cow::Borrowed(&self.ranks),
        };
        stored.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Schedule {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        StoredSchedule::deserialize(from)?.try_into().map_err(serde::de::Error::custom)
    }
}

impl TryFrom<StoredSchedule<'_>> for Schedule {
    type Error = String;

    fn try_from(stored: StoredSchedule) -> Result<Self, String> {
        let registered = match (stored.version, stored.registered, &stored.buffers[..]) {
            (1, Some(registered), []) => registered,
            (1, ..) => return Err("version 1 needs `registered`, and has no `buffers`".into()),
            (VERSION, None, [input, output]) if [&input.name, &output.name] == BUFFERS => {
                Registered { input: input.registered, output: output.registered }
            }
            (VERSION, ..) => return Err("`buffers` must list `input` and then `output`".into()),
            (version, ..) => return Err(FormatError::Version(version).to_string()),
        };
        Ok(Self {
            name: stored.name,
            collective: stored.collective,
            links: stored.links,
            domains: stored.domains,
            nic_reach: stored.nic_reach,
            pieces: stored.pieces,
            registered,
            in_place: stored.in_place,
            scratch: stored.scratch,
            formulas: stored.formulas,
            is_lossy: stored.is_lossy,
            origins: stored.origins,
            symmetry: stored.symmetry,
            ranks: stored.ranks.into_owned(),
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename = "Move")]
struct StoredMove {
    from: SmallVec<[Place; 2]>,
    to: SmallVec<[Place; 2]>,
    piece: u32,
    #[serde(default)]
    applies: Function,
    /// Version 1 had this in place of `applies: Finish`.
    #[serde(default)]
    completes: bool,
    #[serde(default)]
    multicast: Sides,
    #[serde(default)]
    keeps_order: AxisSet,
    origin: OriginId,
    #[serde(default)]
    fused: Option<Box<Fused>>,
}

impl<'de> Deserialize<'de> for Move {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = StoredMove::deserialize(deserializer)?;
        let StoredMove { from, to, piece, multicast, keeps_order, origin, fused, .. } = stored;
        let applies = if stored.completes { Function::Finish } else { stored.applies };
        Ok(Self { from, to, piece, applies, multicast, keeps_order, origin, fused })
    }
}

impl Schedule {
    /// Returns the schedule as RON text, with a line for each move.
    pub fn to_ron(&self) -> String {
        let style = ron::ser::PrettyConfig::new().depth_limit(7).indentor("  ");
        ron::ser::to_string_pretty(self, style).expect("a schedule is plain data") + "\n"
    }

    /// Parses a schedule from RON text, without verifying it.
    pub fn from_ron(text: &str) -> Result<Self, FormatError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        ron::from_str(text).map_err(|error| match ron::from_str(text) {
            Ok(Versioned { version }) if !(1..=VERSION).contains(&version) => {
                FormatError::Version(version)
            }
            _ => Box::new(error).into(),
        })
    }
}
