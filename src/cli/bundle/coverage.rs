//! The calls that a bundle covers. They are either all combinations of some flags, or the calls
//! that a job recorded.

use std::path::PathBuf;

use clap::Args;
use hocket::{Algorithm, DataType, Error, Hardware, Kind, Library, Operator, Rank, Site, Tuning};
use hocket_engine::record::{self, Recorded};
use hocket_plan::{Collective, Sizes};
use hocket_runtime::bundle::{Calls, Wanted};
use itertools::{Itertools, chain, iproduct};
use strum::VariantArray;

use super::command_line::{Flags, flag, switch};
use super::hardware::{Processors, place};
use crate::cli::flags::named;

#[derive(Args)]
pub struct Coverage {
    /// Cover the calls that a job recorded, instead of those given by --shapes, --collective,
    /// --dtype, --op and --invariant
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["shapes", "collectives", "data_types", "operators", "invariant"])]
    calls: Vec<PathBuf>,
    /// The shapes of the communicators, as nodes x ranks on each node: 1x8,16x1,2x8+1x4 [default:
    /// the whole topology]
    #[arg(long, value_delimiter = ',')]
    shapes: Vec<Sizes>,
    /// Collectives. Barriers, sends and receives are always covered [default: all]
    #[arg(long = "collective", value_delimiter = ',', value_parser = named::<Kind>())]
    collectives: Vec<Kind>,
    /// Data types to reduce. Collectives that only copy are covered for all data types
    #[arg(long = "dtype", default_value = "f32,bf16")]
    #[arg(value_delimiter = ',', value_parser = named::<DataType>())]
    data_types: Vec<DataType>,
    /// Reduction operators
    #[arg(long = "op", default_value = "sum")]
    #[arg(value_delimiter = ',', value_parser = named::<Operator>())]
    operators: Vec<Operator>,
    /// Cover the invariant mode too
    #[arg(long)]
    invariant: bool,
}

impl Coverage {
    /// The recorded calls. The list is empty without `--calls`.
    pub fn recorded(&self) -> Result<Vec<Recorded>, Error> {
        record::read(&self.calls)
    }

    pub fn by_flags(
        &self,
        site: &Site,
        processors: &Processors,
        algorithms: &[Algorithm],
    ) -> Result<Vec<Wanted>, Error> {
        let topology = site.topology();
        let placements: Vec<Vec<Rank>> = match &self.shapes[..] {
            [] => vec![(0..topology.ranks()).map(Rank).collect()],
            shapes => shapes.iter().map(|shape| place(shape, topology)).try_collect()?,
        };
        let wanted = |members: &Vec<Rank>| {
            let hardware = processors.hardware(site, members);
            let algorithms = collectives(algorithms, &hardware)?;
            let calls = self.combinations(hardware.ranks, &algorithms);
            Ok::<_, Error>(Wanted { hardware, algorithms, calls })
        };
        let shapes: Vec<Wanted> = placements.iter().unique().map(wanted).try_collect()?;
        let names = shapes.iter().flat_map(|it| &it.algorithms).map(|it| &*it.0).collect_vec();
        match algorithms.iter().map(Algorithm::name).find(|it| !names.contains(it)) {
            Some(name) => Err(Error::Usage(format!("no shape has as many ranks as {name} is for"))),
            None => Ok(shapes),
        }
    }

    fn combinations(&self, ranks: u32, algorithms: &[(String, Collective)]) -> Vec<Calls> {
        let kinds = if self.collectives.is_empty() { Kind::VARIANTS } else { &self.collectives };
        let kinds = kinds.iter().unique().filter(|&&kind| kind != Kind::Barrier);
        let standard = kinds.map(|&kind| (None, Collective::standard(kind, ranks, Rank(0))));
        let named = algorithms.iter().map(|(name, it)| (Some(name.clone()), it.clone()));
        let modes = [false, self.invariant].into_iter().dedup();
        let mut all = Vec::new();
        for (invariant, (algorithm, collective)) in iproduct!(modes, chain(standard, named)) {
            let kind = collective.kind();
            let operators = self.operators.iter().copied().unique();
            let operators = match kind {
                Some(kind) if kind.reduces() => operators.collect(),
                Some(_) if invariant => Vec::new(),
                Some(_) => vec![Operator::Sum],
                None => operators.collect(),
            };
            let elements = iproduct!(self.data_types.iter().unique(), operators);
            let is_possible = |&(data_type, operator): &(&DataType, Operator)| {
                kind.is_some() || operator != Operator::Avg || data_type.is_float()
            };
            all.extend(elements.filter(is_possible).map(|(&data_type, operator)| Calls {
                algorithm: algorithm.clone(),
                collective: collective.clone(),
                data_type,
                operator,
                buffers: None,
                invariant,
                tuning: Tuning::default(),
            }));
        }
        all
    }

    /// The flags that would reproduce this coverage.
    pub fn flags(&self, shapes: &[Wanted]) -> Flags {
        if !self.calls.is_empty() {
            return self.calls.iter().filter_map(|it| flag("--calls", [it.display()])).collect();
        }
        let flags = [
            flag("--shapes", shapes.iter().map(|it| it.hardware.shape().node_sizes())),
            flag("--collective", &self.collectives),
            flag("--dtype", &self.data_types),
            flag("--op", &self.operators),
            switch("--invariant", self.invariant),
        ];
        flags.into_iter().flatten().collect()
    }
}

/// The name of each algorithm with the collective that it computes. An algorithm whose file is
/// fixed to another number of ranks is left out.
fn collectives(
    algorithms: &[Algorithm],
    hardware: &Hardware,
) -> Result<Vec<(String, Collective)>, Error> {
    let named = |algorithm: &Algorithm| {
        let collective = match algorithm.fixed_collective() {
            Some(own) => Ok((own.ranks == hardware.ranks).then(|| own.clone())?),
            None => algorithm.collective(&hardware.target()),
        };
        Some(collective.map(|collective| (algorithm.name().into(), collective)))
    };
    algorithms.iter().filter_map(named).collect()
}

/// What a bundle must cover for the recorded calls. `recorded` must be in the order that
/// [`record::read`] gives, in which the calls of each shape are adjacent.
pub fn of_record(
    recorded: &[Recorded],
    site: &Site,
    processors: &Processors,
    library: &Library,
) -> Result<Vec<Wanted>, Error> {
    let wanted = |recorded: &[Recorded]| {
        let shape = &recorded[0].shape;
        let mut hardware = processors.hardware(site, &place(shape, site.topology())?);
        let domains = hocket_engine::table::section_for(&hardware).domains;
        if let Some(other) = recorded.iter().find(|it| it.domains != domains) {
            let [theirs, ours] = [&other.domains, &domains].map(|it| it.as_ref().unwrap_or(shape));
            return Err(Error::Usage(format!(
                "the recorded ranks of {shape} shared memory as {theirs}, and the topology's do as \
                 {ours}"
            )));
        }
        let most_blocks = recorded.iter().map(|it| it.max_blocks).max();
        hardware.blocks = hardware.blocks.min(most_blocks.unwrap_or(u32::MAX));

        // Calls that force nothing are listed first. At run time, such a call takes the first of
        // the bundle's cases that match it equally well.
        let forces = |it: &&Recorded| {
            (it.protocol, it.direction, it.pipeline, it.engine) != Default::default()
        };
        let mut calls = Vec::new();
        for call in recorded.iter().sorted_by_key(forces) {
            let own = calls_like(call, &hardware, library)?;
            calls.extend(Some(own).filter(|own| !calls.contains(own)));
        }
        let named = |it: &Calls| Some((it.algorithm.clone()?, it.collective.clone()));
        let algorithms = calls.iter().filter_map(named).unique_by(|it| it.0.clone()).collect();
        Ok(Wanted { hardware, algorithms, calls })
    };
    recorded.chunk_by(|a, b| a.shape == b.shape).map(wanted).collect()
}

fn calls_like(call: &Recorded, hardware: &Hardware, library: &Library) -> Result<Calls, Error> {
    let collective = match (&call.algorithm, call.collective) {
        (Some(name), _) => {
            library.programs().collective(name, hardware, Rank(call.root)).map_err(|error| {
                Error::Usage(format!("a recorded call names {name}, but {error}; give its file"))
            })?
        }
        (None, kind) => {
            Collective::standard(kind.expect("a line has one of them"), hardware.ranks, Rank(0))
        }
    };
    let mut tuning = Tuning::default();
    tuning.max_blocks = Some(call.max_blocks).filter(|&own| own < hardware.blocks);
    (tuning.protocol, tuning.direction, tuning.engine) =
        (call.protocol, call.direction, call.engine);
    tuning.pipeline = call.pipeline;
    Ok(Calls {
        algorithm: call.algorithm.clone(),
        collective,
        data_type: call.dtype,
        operator: call.op,
        buffers: Some(call.buffers),
        invariant: call.invariant,
        tuning,
    })
}
