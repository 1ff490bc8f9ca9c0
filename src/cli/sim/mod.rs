//! `hocket sim`.

mod plot;
mod row;

use std::path::{Path, PathBuf};

use clap::Args;
use hocket::{DataType, Direction, Error, Operator, Protocol, Registered};
use hocket_engine::selection::{as_selected, may_pipeline, refused};
use hocket_tuner::{Limits, Model, Usage};
use itertools::Itertools;
use serde_json::json;

use super::files::write_whole;
use super::flags::{Buffers, Instance, named, size};
use super::output::Report;
use super::simulated::Simulated;
use row::{Row, table};

#[derive(Args)]
pub struct Sim {
    /// Algorithms, as built-in names or files
    #[arg(value_name = "ALGO", required = true, value_delimiter = ',')]
    algorithms: Vec<String>,
    /// Sizes of the larger of a rank's two buffers [default: 1KiB to 16GiB, in steps of a factor of
    /// 4]
    #[arg(long = "size", value_delimiter = ',', value_parser = size)]
    sizes: Vec<u64>,
    #[command(flatten)]
    instance: Instance,
    #[command(flatten)]
    simulated: Simulated,
    /// Simulate an ideal machine: links run at their nominal rates, and latencies and thread blocks
    /// take no time
    #[arg(long)]
    ideal: bool,
    /// Whether peers can address the caller's buffers
    #[arg(long, default_value = "plain", value_parser = named::<Buffers>())]
    buffers: Buffers,
    /// Run in place, so that the output buffer overlaps the input buffer
    #[arg(long)]
    in_place: bool,
    /// The type of elements
    #[arg(long = "dtype", default_value = "f32", value_parser = named::<DataType>())]
    data_type: DataType,
    /// How elements are reduced
    #[arg(long = "op", default_value = "sum", value_parser = named::<Operator>())]
    operator: Operator,
    /// The protocol, which determines how a receiver learns that data has arrived [default: bulk]
    #[arg(long, value_parser = named::<Protocol>())]
    protocol: Option<Protocol>,
    /// Whether the sender writes the data of a bulk transfer (push) or the receiver reads it (pull)
    #[arg(long, value_parser = named::<Direction>())]
    direction: Option<Direction>,
    /// Whether the algorithm's phases overlap, each in lanes of its own [default: as selected]
    #[arg(long)]
    pipeline: Option<bool>,
    /// The number of thread blocks for each rank [default: as selected]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=256))]
    blocks: Option<u32>,
    /// The size of the part of a chunk that one block handles in one tile [default: as selected]
    #[arg(long, value_parser = size)]
    slice: Option<u64>,
    /// Write the times to a .csv file, or plot them in an .svg file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Sim {
    pub fn run(&self) -> Result<Report, Error> {
        let render = self.output.as_deref().map(renderer).transpose()?;
        if self.sizes.contains(&0) {
            return Err(Error::Usage("a size is at least one byte".into()));
        }
        let rows: Vec<Row> =
            self.algorithms.iter().map(|name| self.rows(name)).flatten_ok().try_collect()?;
        if let Some((path, render)) = self.output.as_ref().zip(render) {
            write_whole(path, &render(&rows)?)?;
        }
        Ok(match &rows[..] {
            [row] => Report::new(row.sentences(), json!(row)),
            _ => Report::new(table(&rows), json!({ "rows": rows })),
        })
    }

    fn rows(&self, name: &str) -> Result<Vec<Row>, Error> {
        let algorithm = self.instance.load(name)?;
        algorithm.check_choices(self.protocol, self.direction)?;
        let mut target = self.instance.target(Some(&algorithm), self.simulated.ranks)?;
        let machine = self.simulated.machine(&self.instance, &target)?;
        let machine = if self.ideal { machine.ideal() } else { machine };
        let limits = Limits {
            blocks: self.blocks,
            slice_bytes: self.slice,
            ..Limits::up_to(machine.hardware().blocks)
        };
        if self.buffers == Buffers::Registered {
            target.registered = Registered::all_of(algorithm.kind());
        }
        target.in_place = self.in_place || target.registered != Registered::BOTH;
        target.nic_reach = machine.hardware().nic_reach;
        (target.protocol, target.direction) = (self.protocol.unwrap_or_default(), self.direction);
        target.direction = target.direction.or(machine.hardware().target().direction);
        target.lanes = self.blocks.unwrap_or(limits.max_blocks);

        // `send_receive` is simulated as a point-to-point transfer, which pushes its data through a
        // channel. If the flags ask for something that transfers cannot do, it is simulated as a
        // collective.
        let is_transfer = name == "send_receive"
            && self.buffers == Buffers::Plain
            && self.direction != Some(Direction::Pull)
            && self.protocol != Some(Protocol::Lines);
        if is_transfer {
            target.direction = Some(Direction::Push);
        }

        let switching = hocket_engine::selection::switching(self.data_type, self.operator);
        let model = |is_pipelined| {
            let mut target = target.clone();
            target.is_pipelined = is_pipelined;
            Model::new(&*algorithm.compile(&target)?, &machine, switching).map_err(refused)
        };
        let sizes = match self.sizes.is_empty() {
            true => (10..=34).step_by(2).map(|power| 1 << power).collect(),
            false => self.sizes.clone(),
        };
        let has_choice = self.pipeline.is_none() && !is_transfer && !self.ideal;
        let may_pipeline = |bytes: u64| has_choice && may_pipeline(machine.hardware(), bytes);
        let first = model(self.pipeline == Some(true))?;
        let pipelined =
            sizes.iter().any(|&it| may_pipeline(it)).then(|| model(true)).transpose()?;
        let (collective, bound) = (&first.program().collective, first.bound());
        let row = |bytes: u64| {
            let pipelined = pipelined.as_ref().filter(|_| may_pipeline(bytes));
            let (model, estimate) = match is_transfer {
                true => (&first, first.transfer(bytes, limits)),
                false => as_selected(&first, pipelined, bytes, limits)?,
            };
            let (bottleneck, bottleneck_us) = model.bottleneck(&estimate);
            let (time_us, slicing) = (estimate.time_us, estimate.slicing);
            // An ideal machine needs no time for a collective of one rank.
            let over_time = |amount: f64| if time_us > 0.0 { amount / time_us } else { 0.0 };
            let describe = |usage: Usage| model.machine().name(usage.resource);
            Ok(Row {
                algorithm: algorithm.name().into(),
                ranks: collective.ranks,
                bytes,
                time_us,
                algbw_gbps: over_time(bytes as f64 / 1e3),
                busbw_gbps: over_time(bytes as f64 / 1e3) * collective.bus_factor(),
                bound_us: bound.as_ref().map(|bound| bound(bytes)),
                blocks: estimate.blocks,
                slice_bytes: slicing.slice_bytes,
                tiles: slicing.tiles,
                is_pipelined: self.pipeline.unwrap_or(!std::ptr::eq(model, &first)),
                bottleneck: bottleneck.name(model.machine()),
                bottleneck_busy: over_time(bottleneck_us),
                ignores_failures: model.ignores_failures(),
                busiest_link: estimate.busiest_link.map(describe),
                busiest_link_busy: estimate.busiest_link.map(|link| over_time(link.busy_us)),
            })
        };
        sizes.iter().copied().map(row).collect()
    }
}

type Renderer = fn(&[Row]) -> Result<Vec<u8>, Error>;

fn renderer(path: &Path) -> Result<Renderer, Error> {
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("csv") => Ok(csv),
        Some("svg") => Ok(plot::svg),
        _ => Err(Error::Usage(format!("{} is neither a .csv nor an .svg file", path.display()))),
    }
}

fn csv(rows: &[Row]) -> Result<Vec<u8>, Error> {
    let mut text = Vec::new();
    let mut writer = csv::Writer::from_writer(&mut text);
    let written = rows.iter().try_for_each(|row| writer.serialize(row));
    drop(writer);
    written.map(|()| text).map_err(|error| Error::System(error.to_string()))
}
