//! The calls to tune. They are either all combinations of some flags, or the calls that a job
//! recorded.

use std::num::NonZero;
use std::path::PathBuf;

use clap::Args;
use hocket::{Algorithm, DataType, Error, Hardware, Kind, Library, Rank, Registered, Target};
use hocket_engine::record::{self, Recorded};
use hocket_engine::trial::Trial;
use hocket_plan::Collective;
use hocket_plan::table::BufferKind;
use itertools::{Itertools, iproduct};

use crate::cli::flags::{Buffers, Sweep, size};
use crate::cli::measure::Case;

#[derive(Args)]
pub struct CallFlags {
    /// Tune the calls that a job recorded, instead of those given by --collective, --size, --dtype
    /// and --buffers
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["collectives", "sizes", "data_types", "buffers", "root"])]
    calls: Vec<PathBuf>,
    /// The collectives to tune, which are standard ones or have a signature
    #[arg(long = "collective", default_value = "allreduce,allgather,reduce_scatter,alltoall")]
    #[arg(value_delimiter = ',')]
    collectives: Vec<String>,
    /// The number of elements in a row, for a collective that has rows [default: 4096]
    #[arg(long)]
    pub row: Option<NonZero<usize>>,
    /// Sizes of the larger of a rank's two buffers
    #[arg(long = "size", default_value = "1KiB,8KiB,64KiB,512KiB,4MiB,32MiB")]
    #[arg(value_delimiter = ',', value_parser = size)]
    sizes: Vec<u64>,
}

pub enum Workload<'a> {
    Combinations(&'a CallFlags, &'a Sweep),
    /// The recorded calls whose algorithm a table can choose, and whether `--invariant` was given.
    Record(Vec<Recorded>, bool),
}

impl CallFlags {
    pub fn workload<'a>(
        &'a self,
        sweep: &'a Sweep,
        library: &Library,
    ) -> Result<Workload<'a>, Error> {
        if self.collectives.iter().any(|name| name.parse() == Ok(Kind::Barrier)) {
            return Err(Error::Usage("a barrier moves no data, so it is not tuned".into()));
        }
        if self.calls.is_empty() {
            return Ok(Workload::Combinations(self, sweep));
        }
        let mut calls = record::read(&self.calls)?;
        let has_choice = |it: &Recorded| match &it.algorithm {
            Some(name) => definition(library, name, &Target::new(it.ranks())).is_ok(),
            None => it.collective != Some(Kind::Barrier),
        };
        calls.retain(has_choice);
        match calls.is_empty() {
            true => Err(Error::Usage("the recorded calls leave no algorithm to choose".into())),
            false => Ok(Workload::Record(calls, sweep.invariant)),
        }
    }
}

/// A group of calls that differ only in size, with the name of their collective.
type Series = (Buffers, DataType, String);

fn reduces(call: &Recorded) -> bool {
    call.collective.is_none_or(Kind::reduces)
}

fn name_of(call: &Recorded) -> String {
    call.algorithm.clone().or(call.collective.map(|kind| kind.to_string())).unwrap_or_default()
}

/// Finds the collective with a signature that has this name.
fn definition(library: &Library, name: &str, target: &Target) -> Result<Algorithm, Error> {
    let found = library.algorithm(name).ok().filter(|it| it.stands_for_collective(target));
    found.ok_or_else(|| {
        Error::Usage(format!("`{name}` is neither a standard collective nor one with a signature"))
    })
}

impl Workload<'_> {
    pub fn has(&self, collective: &str) -> bool {
        match self {
            Self::Combinations(flags, _) => flags.collectives.iter().any(|it| it == collective),
            Self::Record(calls, _) => calls.iter().any(|it| name_of(it) == collective),
        }
    }

    /// The numbers of ranks of the recorded communicators that had this number of nodes.
    pub fn ranks(&self, nodes: u32) -> Vec<u32> {
        let Self::Record(calls, _) = self else { return Vec::new() };
        let fitting = calls.iter().filter(|it| it.shape.each().len() == nodes as usize);
        fitting.map(Recorded::ranks).sorted().dedup().collect()
    }

    /// The indices of the recorded calls that can be tuned on this hardware.
    pub fn recorded_for(&self, hardware: &Hardware) -> Vec<usize> {
        let Self::Record(calls, is_invariant) = self else { return Vec::new() };
        let suits = |it: &Recorded| it.invariant == (*is_invariant && reduces(it));
        calls.iter().positions(|it| it.is_for(hardware) && suits(it)).collect()
    }

    /// Describes the communicators of the recorded calls whose indices are not in `done`.
    pub fn untuned(&self, done: &[usize]) -> Vec<String> {
        let Self::Record(calls, is_invariant) = self else { return Vec::new() };
        let in_words = |(_, it): (_, &Recorded)| {
            let domains = it.domains.as_ref().map(|sizes| format!(" in the domains {sizes}"));
            let mode = match (it.invariant, *is_invariant && reduces(it)) {
                (true, false) => " with --invariant",
                (false, true) => " without --invariant",
                _ => "",
            };
            let backend = if it.gpus > 0 { "GPUs" } else { "the CPU" };
            format!("{}{} on {backend}{mode}", it.shape, domains.unwrap_or_default())
        };
        let left = calls.iter().enumerate().filter(|(at, _)| !done.contains(at));
        left.map(in_words).unique().collect()
    }

    /// The largest block limit among the calls recorded for this hardware. It is `None` unless that
    /// limit is below the hardware's own.
    pub fn max_blocks(&self, hardware: &Hardware) -> Option<u32> {
        let Self::Record(calls, _) = self else { return None };
        let most = self.recorded_for(hardware).into_iter().map(|at| calls[at].max_blocks).max();
        most.filter(|&most| most < hardware.blocks)
    }

    /// The calls to time. Calls that differ only in size are adjacent, in order of increasing size.
    pub fn cases(
        &self,
        library: &Library,
        hardware: &Hardware,
        (root, row): (Rank, Option<usize>),
    ) -> Result<Vec<Case>, Error> {
        let all: Vec<(Series, u64, Rank)> = match self {
            Self::Combinations(CallFlags { collectives, sizes, .. }, sweep) => {
                iproduct!(&sweep.buffers, &sweep.data_types, collectives, sizes)
                    .map(|(&buffers, &dtype, name, &bytes)| {
                        ((buffers, dtype, name.clone()), bytes, root)
                    })
                    .collect()
            }
            Self::Record(calls, _) => {
                let one = |it: &Recorded| {
                    let is_plain = it.buffers == BufferKind::Plain;
                    let buffers = if is_plain { Buffers::Plain } else { Buffers::Registered };
                    ((buffers, it.dtype, name_of(it)), it.bytes, Rank(it.root))
                };
                self.recorded_for(hardware).into_iter().map(|at| one(&calls[at])).collect()
            }
        };
        let possible = all.iter().map(|it| &it.0).unique().filter(|(buffers, _, name)| {
            let has_windows = |kind| Registered::all_of(Some(kind)) != Registered::NEITHER;
            *buffers == Buffers::Plain || name.parse().is_ok_and(has_windows)
        });
        let target = hardware.target();
        let case = |&((buffers, data_type, ref name), bytes, root): &(Series, u64, Rank)| {
            let trial = match name.parse() {
                Ok(kind) => Trial::new(
                    Collective::standard(kind, target.ranks, root),
                    data_type,
                    bytes.max(1),
                ),
                Err(_) => {
                    let definition = definition(library, name, &target)?;
                    Trial::of_algorithm(&definition, &target, data_type, bytes.max(1), row)?
                }
            };
            let is_algorithm = trial.collective.kind().is_none();
            Ok::<_, Error>(Case { subject: name.clone(), is_algorithm, buffers, root, trial })
        };
        let mut cases = Vec::new();
        for series in possible {
            let own = all.iter().filter(|it| it.0 == *series).sorted_by_key(|it| it.1);
            let own: Vec<Case> = own.map(case).try_collect()?;
            cases.extend(own.into_iter().unique_by(|case| case.bytes().next_power_of_two()));
        }
        Ok(cases)
    }
}
