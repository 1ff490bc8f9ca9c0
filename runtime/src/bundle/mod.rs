//! Bundles. A bundle is one file that holds the choices, schedules and kernels for a cluster.
//!
//! [`Bundle`] implements [`Programs`](crate::Programs) without compiling anything. It reads each
//! piece of the file when a call first needs that piece.
//!
//! A schedule is stored as a *preamble*, which every rank needs, and one *part* for each
//! representative of its symmetry, which holds that rank's lanes. The schedule's *directory* says
//! where the parts are in the file. A rank reads only its representative's part.

mod assembly;
mod choices;
mod command;
mod container;
mod contents;
mod coverage;
mod index;
mod lookup;
mod order;
mod programs;

use std::fmt::Display;
use std::path::Path;
use std::sync::OnceLock;

use hocket_plan::table::Table;
use hocket_plan::{Lengths, Part, Preamble, Rank, Verified, verify};
use serde::de::DeserializeOwned;

pub use command::Command;
pub use contents::{CallSummary, ChoiceSummary, Contents, ScheduleSummary, ShapeSummary};
pub use coverage::{Calls, Compiler, Wanted};
pub use index::Platform;
pub use order::Order;

use crate::error::Result;
use container::{Reader, Span};
use index::{KernelIndex, Manifest, Section, StoredSchedule};

/// An open bundle. A bundle contains executable code, so trust it only as much as you would trust a
/// program from the same source.
#[derive(Debug)]
pub struct Bundle {
    file: Reader,
    manifest: Manifest,
    shapes: Vec<Lazy<Section>>,
    kernels: Vec<Lazy<KernelIndex>>,
}

/// A piece of the file that is read and decoded once, when it is first needed.
#[derive(Debug)]
struct Lazy<T> {
    name: String,
    span: Span,
    value: OnceLock<Result<T>>,
}

impl<T: DeserializeOwned> Lazy<T> {
    fn each(spans: &[(impl Display, Span)]) -> Vec<Self> {
        let new = |(name, span): &(_, Span)| Self {
            name: format!("{name}"),
            span: *span,
            value: OnceLock::new(),
        };
        spans.iter().map(new).collect()
    }

    fn get(&self, file: &Reader) -> Result<&T> {
        let read = || file.unpack(self.span, &format_args!("the index for {}", self.name));
        self.value.get_or_init(read).as_ref().map_err(Clone::clone)
    }
}

impl Bundle {
    /// Opens a file that `hocket bundle` wrote.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let file = Reader::open(path.as_ref())?;
        let manifest: Manifest = file.unpack(file.manifest, &"its manifest")?;
        Ok(Self {
            shapes: Lazy::each(&manifest.shapes),
            kernels: Lazy::each(&manifest.kernels.platforms),
            manifest,
            file,
        })
    }

    /// Returns the selection table with which the bundle was made, if there was one.
    pub fn table(&self) -> Result<Option<Table>> {
        let read = |span| {
            let text: String = self.file.unpack(span, &"its table")?;
            Table::from_ron(&text).map_err(|error| self.file.corrupt("in its table,", error))
        };
        self.manifest.table.map(read).transpose()
    }

    fn name(&self) -> impl Display {
        self.file.path.display()
    }

    fn has_current_abi(&self) -> bool {
        self.manifest.kernels.abi == hocket_plan::abi::DIGEST
    }

    fn preamble(&self, schedule: &StoredSchedule) -> Result<Preamble> {
        let what = format_args!("the preamble of {}", schedule.variant.algorithm);
        self.file.unpack(schedule.preamble, &what)
    }

    /// Reads a schedule's directory, which gives the position of each part in the file.
    fn directory(&self, schedule: &StoredSchedule) -> Result<Vec<Span>> {
        let what = format_args!("the directory of {}", schedule.variant.algorithm);
        let bytes = self.file.raw(schedule.directory, &what)?;
        Ok(bytes.as_chunks().0.iter().map(Span::from_bytes).collect())
    }

    fn part(&self, schedule: &StoredSchedule, directory: &[Span], position: usize) -> Result<Part> {
        let (what, span) = (part_name(schedule, position), directory.get(position));
        self.file.unpack(*span.ok_or_else(|| self.file.corrupt(&what, "is missing"))?, &what)
    }

    fn verified(&self, stored: &StoredSchedule) -> Result<Verified> {
        let (directory, name) = (self.directory(stored)?, &stored.variant.algorithm);
        let parts = (0..directory.len()).map(|position| self.part(stored, &directory, position));
        let schedule = self.preamble(stored)?.join(parts.collect::<Result<_>>()?);
        verify(schedule).map_err(|why| self.file.corrupt(name, format!("is wrong: {why}")))
    }

    /// Reads a schedule's preamble and one rank's part.
    ///
    /// No stored part has the facts that uneven calls need, and version 1 of the format stored
    /// fewer still. This reads and verifies the whole schedule in order to compute any missing
    /// facts.
    fn complete_part(
        &self,
        schedule: &StoredSchedule,
        rank: Rank,
        lengths: Lengths,
    ) -> Result<(Preamble, Part)> {
        let (preamble, directory) = (self.preamble(schedule)?, self.directory(schedule)?);
        let part = self.part(schedule, &directory, preamble.symmetry().position(rank))?;
        if part.is_complete() && lengths == Lengths::Even {
            let part = preamble.instantiate(part, rank);
            return Ok((preamble, part));
        }
        let part = Part::for_lengths(&self.verified(schedule)?, rank, lengths);
        Ok((preamble, part.map_err(crate::Error::Usage)?))
    }
}

fn part_name(schedule: &StoredSchedule, position: usize) -> String {
    format!("part {position} of {}", schedule.variant.algorithm)
}
