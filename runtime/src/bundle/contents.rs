//! Summarises the contents of a bundle, for `hocket bundle --list`.

use hocket_plan::{DataType, Direction, Engine, Operator, Protocol, Rank, Registered};
use serde::Serialize;

use super::index::{Case, Launch, Section, StoredSchedule};
use super::{Bundle, Lazy, part_name};
use crate::error::{Error, Result};

/// A summary of a bundle.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Contents {
    /// The command that makes this bundle.
    pub command: String,
    /// The size of the file.
    pub bytes: u64,
    /// The checksum that ranks compare to confirm that they have the same bundle.
    pub checksum: String,
    /// The number of rows in the bundle's selection table.
    pub table_rows: usize,
    /// The kernel ABI for which the bundle was made.
    pub abi: String,
    /// Each platform that the bundle has kernels for, with the number of those kernels.
    pub kernels: Vec<(String, usize)>,
    /// The communicator shapes that the bundle covers.
    pub shapes: Vec<ShapeSummary>,
}

/// What a bundle holds for one shape of communicator.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct ShapeSummary {
    /// The sizes of the nodes.
    pub shape: String,
    /// The schedules that are stored for this shape.
    pub schedules: Vec<ScheduleSummary>,
    /// The kinds of call for which choices are stored.
    pub calls: Vec<CallSummary>,
}

/// How a bundle runs the calls that differ only in size.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct CallSummary {
    /// The algorithm that the calls name, or else their collective.
    pub subject: String,
    /// The type and the operator, unless the calls only copy and so may have any type.
    pub reduction: Option<(DataType, Operator)>,
    /// The buffers that lie in windows.
    pub registered: Registered,
    /// Whether the input and the output may overlap.
    pub in_place: bool,
    /// Whether the calls are reductions in the invariant mode.
    pub invariant: bool,
    /// The root for which the choices were made, if the collective has one.
    pub root: Option<Rank>,
    /// The choices, in ascending order of size.
    pub choices: Vec<ChoiceSummary>,
}

/// What runs for one range of sizes.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct ChoiceSummary {
    /// The size of the largest call in the range. The last range has no end.
    pub up_to: Option<u64>,
    /// The name of the algorithm.
    pub algorithm: String,
    /// The protocol.
    pub protocol: Protocol,
    /// The direction of all bulk transfers, unless the compiler chose one for each.
    pub direction: Option<Direction>,
    /// Whether the algorithm's phases overlap.
    pub is_pipelined: bool,
    /// What moves the copies.
    pub engine: Engine,
    /// The number of thread blocks.
    pub blocks: u32,
    /// The threads in a block.
    pub threads: u32,
    /// The most bytes of a chunk that a block takes in one tile.
    pub slice_bytes: u64,
}

/// One schedule of a bundle.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct ScheduleSummary {
    /// The name of the schedule's algorithm.
    pub algorithm: String,
    /// The schedule's protocol.
    pub protocol: Protocol,
    /// The buffers that must lie in windows.
    pub registered: Registered,
    /// Whether the input and the output may overlap.
    pub in_place: bool,
    /// The schedule's root, if its collective has one.
    pub root: Option<Rank>,
    /// Whether the schedule can be renumbered for a communicator that orders its ranks differently.
    pub renumbers: bool,
    /// The compressed size of the largest part that any rank has.
    pub part_bytes: u64,
}

impl Bundle {
    /// Summarises the bundle. This reads the whole file and checks every checksum.
    pub fn contents(&self) -> Result<Contents> {
        let mut kernels = Vec::new();
        for platform in &self.kernels {
            let index = platform.get(&self.file)?;
            index.values().try_for_each(|&span| self.file.raw(span, &"a kernel").map(drop))?;
            kernels.push((platform.name.clone(), index.len()));
        }
        let sections = self.table()?.into_iter().flat_map(|table| table.sections);
        Ok(Contents {
            command: self.manifest.command.line(&self.file.path),
            bytes: self.file.bytes,
            checksum: format!("{:032x}", self.file.manifest.checksum),
            table_rows: sections.map(|section| section.rows.len()).sum(),
            abi: self.manifest.kernels.abi.clone(),
            kernels,
            shapes: self.shapes.iter().map(|it| self.summarise(it)).collect::<Result<_>>()?,
        })
    }

    fn summarise(&self, stored: &Lazy<Section>) -> Result<ShapeSummary> {
        let section = stored.get(&self.file)?;
        let summarise = |schedule: &StoredSchedule| {
            self.preamble(schedule)?;
            let directory = self.directory(schedule)?;
            for (position, &span) in directory.iter().enumerate() {
                self.file.raw(span, &part_name(schedule, position))?;
            }
            Ok(ScheduleSummary {
                algorithm: schedule.variant.algorithm.clone(),
                protocol: schedule.variant.protocol,
                registered: schedule.variant.registered,
                in_place: schedule.variant.in_place,
                root: schedule.root,
                renumbers: !schedule.is_tied,
                part_bytes: directory.iter().map(|span| span.bytes).max().unwrap_or(0),
            })
        };
        let schedules = section.schedules.iter().map(summarise).collect::<Result<_>>()?;
        let calls: Option<_> =
            section.cases.iter().map(|case| call_summary(section, case)).collect();
        let damage = || Error::Damaged(format!("a choice for {} has no schedule", stored.name));
        Ok(ShapeSummary { shape: stored.name.clone(), schedules, calls: calls.ok_or_else(damage)? })
    }
}

fn call_summary(section: &Section, Case { key, root, launches }: &Case) -> Option<CallSummary> {
    // Sizes are rounded up to a power of two, so a range ends at half the start of the next.
    let ends = launches.iter().skip(1).map(|(least, _)| Some(least / 2)).chain([None]);
    let choice = |(&(_, Launch { schedule, engine, blocks, threads, slice_bytes }), up_to)| {
        let variant = &section.schedules.get(schedule.0)?.variant;
        Some(ChoiceSummary {
            up_to,
            algorithm: variant.algorithm.clone(),
            protocol: variant.protocol,
            direction: variant.direction,
            is_pipelined: variant.is_pipelined,
            engine,
            blocks,
            threads,
            slice_bytes,
        })
    };
    Some(CallSummary {
        subject: key
            .algorithm
            .clone()
            .or(key.kind.map(|kind| kind.to_string()))
            .unwrap_or_default(),
        reduction: (!key.only_copies()).then_some((key.data_type, key.operator)),
        registered: key.registered,
        in_place: key.in_place,
        invariant: key.invariant,
        root: *root,
        choices: launches.iter().zip(ends).map(choice).collect::<Option<_>>()?,
    })
}
