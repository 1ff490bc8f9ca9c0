//! Selection tables, which override the default choice of how to run a call. A table's rows match
//! calls by communicator, collective, size, data type and kind of buffer.
//!
//! `docs/formats.md` gives the format in full.

use std::collections::BTreeMap;

use ron::extensions::Extensions;
use serde::{Deserialize, Serialize};
use thiserror::Error;

use crate::defaults::is_default;
use crate::{DataType, Direction, Engine, Protocol, Registered, Sizes};

/// The version of the stored format that this release writes.
pub const VERSION: u32 = 1;

/// A selection table, whose choices take the place of the default ones.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    /// The version of the format, which is [`VERSION`].
    pub version: u32,
    /// The rows for each kind of communicator.
    pub sections: Vec<Section>,
}

/// The rows for one shape of communicator on one kind of hardware.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Section {
    /// The sizes of the nodes.
    pub shape: Sizes,
    /// The sizes of the domains, if the domains differ from the nodes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub domains: Option<Sizes>,
    /// The number of GPUs in use, which is zero on the CPU.
    pub gpus: u32,
    /// The name of the processor. If it is left out, the section applies to every processor.
    #[serde(default, skip_serializing_if = "is_default")]
    pub processor: Option<String>,
    /// The rows. The first row that matches a call decides how the call runs.
    pub rows: Vec<Row>,
}

/// A set of calls, with the way to run them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Row {
    /// The calls that the row matches.
    pub when: Calls,
    /// How to run the matching calls.
    pub run: Pick,
}

/// Whether peers address any of the caller's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BufferKind {
    /// Peers address neither the input nor the output.
    Plain,
    /// Peers address the input, the output or both.
    Registered,
}

impl From<Registered> for BufferKind {
    fn from(registered: Registered) -> Self {
        if registered == Registered::NEITHER { Self::Plain } else { Self::Registered }
    }
}

/// The conditions that a call has to meet to match a row. A condition that is left out always
/// holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Calls {
    /// The name of a collective, or of the algorithm that the call asks for.
    pub call: String,
    /// The call's size in bytes, rounded up to a power of two, must be more than this.
    #[serde(default, skip_serializing_if = "is_default")]
    pub above: u64,
    /// The call's size in bytes, rounded up to a power of two, must be at most this.
    #[serde(default, skip_serializing_if = "is_default")]
    pub up_to: Option<u64>,
    /// The type of the call's elements.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dtype: Option<DataType>,
    /// The kind of the call's buffers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub buffers: Option<BufferKind>,
    /// Whether the call is a reduction in the invariant mode. If this is left out, it must not be
    /// one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub invariant: bool,
}

/// How to run a call. A choice that is left out is made by the default selection.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pick {
    /// The algorithm.
    #[serde(skip_serializing_if = "is_default")]
    pub algorithm: Option<String>,
    /// Values for the algorithm's parameters.
    #[serde(skip_serializing_if = "is_default")]
    pub set: BTreeMap<String, String>,
    /// The protocol.
    #[serde(skip_serializing_if = "is_default")]
    pub protocol: Option<Protocol>,
    /// The direction of bulk transfers.
    #[serde(skip_serializing_if = "is_default")]
    pub direction: Option<Direction>,
    /// Whether the algorithm's phases overlap.
    #[serde(skip_serializing_if = "is_default")]
    pub pipeline: Option<bool>,
    /// The hardware that moves the data of copies.
    #[serde(skip_serializing_if = "is_default")]
    pub engine: Option<Engine>,
    /// The number of thread blocks.
    #[serde(skip_serializing_if = "is_default")]
    pub blocks: Option<u32>,
    /// The number of threads in a block.
    #[serde(skip_serializing_if = "is_default")]
    pub threads: Option<u32>,
    /// The most bytes of a chunk that a block takes in one tile.
    #[serde(skip_serializing_if = "is_default")]
    pub slice: Option<u64>,
}

/// Why a stored table cannot be read.
#[derive(Debug, Error)]
pub enum TableError {
    /// The text is not a table in RON.
    #[error("not a selection table: {0}")]
    Syntax(#[from] Box<ron::error::SpannedError>),
    /// The table has a format version that this release cannot read.
    #[error("this table has format version {0}, and this Hocket reads {VERSION}")]
    Version(u32),
    /// A row matches no call, or asks for something impossible.
    #[error("row {row} for {shape} {fault}")]
    Row {
        /// The shape of the row's section.
        shape: Sizes,
        /// The row's position in its section, counted from 1.
        row: usize,
        /// What is wrong with the row.
        fault: &'static str,
    },
}

fn format() -> ron::Options {
    ron::Options::default().with_default_extension(Extensions::IMPLICIT_SOME)
}

impl Table {
    /// Returns the table as RON text. Each row has one line for its calls and one for its choices.
    pub fn to_ron(&self) -> String {
        let style = ron::ser::PrettyConfig::new().depth_limit(5).indentor("  ");
        format().to_string_pretty(self, style).expect("a table is plain data") + "\n"
    }

    /// Parses a table from RON text, and checks that each row can be followed.
    pub fn from_ron(text: &str) -> Result<Self, TableError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        if let Ok(Versioned { version }) = format().from_str(text)
            && version != VERSION
        {
            return Err(TableError::Version(version));
        }
        let table: Self = format().from_str(text).map_err(Box::new)?;
        for Section { shape, rows, .. } in &table.sections {
            if let Some((fault, row)) =
                rows.iter().zip(1..).find_map(|(it, n)| it.fault().zip(Some(n)))
            {
                return Err(TableError::Row { shape: shape.clone(), row, fault });
            }
        }
        Ok(table)
    }
}

impl Calls {
    /// Whether a size is in the row's range. `bytes` must already be rounded up to a power of two.
    pub fn has_size(&self, bytes: u64) -> bool {
        bytes > self.above && self.up_to.is_none_or(|most| bytes <= most)
    }
}

impl Row {
    fn fault(&self) -> Option<&'static str> {
        let Self { when, run } = self;
        let has_flags = run.protocol.is_some_and(|protocol| protocol != Protocol::Bulk);
        match () {
            _ if when.up_to.is_some_and(|most| most <= when.above) => Some("fits no size"),
            _ if !run.set.is_empty() && run.algorithm.is_none() => {
                Some("sets parameters, but names no algorithm")
            }
            _ if run.direction == Some(Direction::Pull) && has_flags => {
                Some("pulls packets or lines, which are always pushed")
            }
            _ if run.engine.is_some_and(|engine| engine != Engine::Threads) && has_flags => {
                Some("has packets or lines, which only a kernel's threads can move")
            }
            _ if run.blocks == Some(0) => Some("has no blocks"),
            _ if !run.threads.is_none_or(crate::abi::is_block_size) => {
                Some("has a number of threads that no block can have")
            }
            _ => None,
        }
    }
}
