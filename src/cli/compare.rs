//! `hocket compare`.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::Args;
use hocket::{Algorithm, DataType, Direction, Error, Kind, Library};
use hocket_engine::selection::{Verdict, refused};
use hocket_runtime::Query;
use hocket_tuner::{Estimate, Limits, Model, SimulatedMachine, Switching};
use itertools::Itertools;
use serde::Serialize;
use serde_json::json;

use super::output::{self, Report};
use super::published::{BLOCKS, Published, read_folder, send_to_next};

#[derive(Args)]
pub struct Compare {
    /// A folder of output files from nccl-tests, which are listed in its index.tsv
    #[arg(value_name = "FOLDER")]
    folder: PathBuf,
}

/// One size of one published table.
#[derive(Serialize)]
struct Row {
    file: String,
    bytes: u64,
    algorithm: String,
    blocks: u32,
    /// The simulated time of Hocket's default choice.
    time_us: f64,
    /// The time that NCCL was measured to take.
    published_us: f64,
    /// The simulated time of NCCL's schedule.
    nccl_schedule_us: f64,
}

/// How NCCL runs one of its algorithms.
struct NcclSchedule {
    algorithm: Algorithm,
    is_pipelined: bool,
}

/// The algorithms among which NCCL chooses for a long call. Its rings and chains run in one lane
/// each. With NVLS and with sends and receives, separate warps run the phases at the same time.
fn nccl_schedules(kind: Kind, machine: &SimulatedMachine) -> Result<Vec<NcclSchedule>, Error> {
    let hardware = machine.hardware();
    let names: &[_] = match kind {
        Kind::Broadcast | Kind::Reduce => &[("chain", false)],
        Kind::AllToAll => &[("direct", true)],
        Kind::AllReduce if hardware.has_multicast && hardware.domains.is_whole() => {
            &[("rings", false), ("nvls", true)]
        }
        Kind::AllReduce if hardware.has_multicast => &[("rings", false), ("nvls_tree", true)],
        _ => &[("rings", false)],
    };
    let load = |&(name, is_pipelined)| {
        Ok(NcclSchedule { algorithm: Algorithm::load(&format!("{kind}_{name}"))?, is_pipelined })
    };
    names.iter().map(load).collect()
}

impl NcclSchedule {
    fn model(&self, machine: &SimulatedMachine) -> Result<Model, Error> {
        let mut target = machine.hardware().target();
        (target.direction, target.lanes) = (Some(Direction::Push), BLOCKS);
        target.is_pipelined = self.is_pipelined;
        Model::new(&*self.algorithm.compile(&target)?, machine, Switching::Reduces).map_err(refused)
    }
}

fn row(
    published: &Published,
    (bytes, published_us): (u64, f64),
    own: (String, Estimate),
    nccl_schedule_us: f64,
) -> Row {
    let (file, (algorithm, Estimate { time_us, blocks, .. })) = (published.file.clone(), own);
    Row { file, bytes, algorithm, blocks, time_us, published_us, nccl_schedule_us }
}

/// Compares a table of `sendrecv`. Hocket has no choice to make for it, and NCCL's schedule is the
/// same as Hocket's.
fn transfer_rows(published: &Published, machine: &SimulatedMachine) -> Result<Vec<Row>, Error> {
    let model = NcclSchedule { algorithm: send_to_next()?, is_pipelined: true }.model(machine)?;
    let compare = |&time: &(u64, f64)| {
        let estimate = model.transfer(time.0, Limits::up_to(BLOCKS));
        row(published, time, ("sends".into(), estimate), estimate.time_us)
    };
    Ok(published.times.iter().map(compare).collect())
}

fn rows(published: &Published, library: &Library) -> Result<Vec<Row>, Error> {
    let machine = SimulatedMachine::of(published.hardware.clone()).map_err(refused)?;
    let kind: Kind = match &*published.collective {
        "sendrecv" => return transfer_rows(published, &machine),
        name => name
            .replace("all_", "all")
            .parse()
            .map_err(|_| Error::Usage(format!("`{name}` is not a test of nccl-tests")))?,
    };
    let schedules = nccl_schedules(kind, &machine)?;
    let theirs: Vec<Model> = schedules.iter().map(|it| it.model(&machine)).try_collect()?;
    let compare = |&time: &(u64, f64)| {
        let mut query = Query::new(&published.hardware, Some(kind), DataType::F32, time.0);
        query.max_blocks = BLOCKS;
        let chosen = library.explain(&query)?.0.swap_remove(0);
        let Verdict::Simulated(estimate, _) = chosen.verdict else {
            return Err(Error::Usage(format!("nothing can run the calls of {}", published.file)));
        };
        let limits = Limits { blocks: Some(BLOCKS), ..Limits::up_to(BLOCKS) };
        let times = theirs.iter().map(|model| model.best_launch(query.bytes, limits));
        let times: Vec<_> = times.map_ok(|it| it.time_us).try_collect().map_err(refused)?;
        let least = times.into_iter().fold(f64::INFINITY, f64::min);
        Ok(row(published, time, (chosen.choice.recipe.algorithm, estimate), least))
    };
    published.times.iter().map(compare).collect()
}

/// The geometric mean and the least of some speedups.
fn summary(speedups: impl Iterator<Item = f64>) -> (f64, f64) {
    let all = speedups.collect_vec();
    let mean = all.iter().map(|it| it.ln()).sum::<f64>() / all.len().max(1) as f64;
    (mean.exp(), all.into_iter().fold(f64::INFINITY, f64::min))
}

impl Compare {
    pub fn run(&self) -> Result<Report, Error> {
        let (library, tables) = (Library::new(), read_folder(&self.folder)?);
        let rows: Vec<Row> =
            tables.iter().map(|it| rows(it, &library)).flatten_ok().try_collect()?;
        if rows.is_empty() {
            return Err(Error::Usage("no table has a size of 32 MiB or more".into()));
        }
        let speedups =
            |row: &Row| [row.published_us, row.nccl_schedule_us].map(|it| it / row.time_us);
        let mut table = output::table([
            "table",
            "size",
            "choice",
            "blocks",
            "simulated (us)",
            "speedup over published",
            "over NCCL's schedule",
        ]);
        for row in &rows {
            let [published, simulated] = speedups(row).map(|it| format!("{it:.3}"));
            let (size, time) = (ByteSize(row.bytes).to_string(), format!("{:.1}", row.time_us));
            let [file, algorithm] = [&row.file, &row.algorithm].map(String::clone);
            table.add_row([
                file,
                size,
                algorithm,
                row.blocks.to_string(),
                time,
                published,
                simulated,
            ]);
        }
        let [published, simulated] =
            [0, 1].map(|at| summary(rows.iter().map(|row| speedups(row)[at])));
        let sentence = |what, (mean, least)| {
            format!("speedup over {what}: geometric mean {mean:.2}, least {least:.3}")
        };
        let text = format!(
            "{}\n\nHocket's times are simulated, on plain buffers with at most {BLOCKS} \
             blocks.\n{}\n{}",
            table.trim_fmt(),
            sentence("the published times", published),
            sentence("NCCL's schedule in the simulator", simulated),
        );
        Ok(Report::new(text, json!({ "rows": rows })))
    }
}
