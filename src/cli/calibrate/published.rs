//! Compares the simulator with published results of nccl-tests. The efficiencies of the simulator's
//! links are fitted to these results.

use std::path::Path;
use std::sync::Arc;

use hocket::{Algorithm, Direction, Error, Registered, Verified};
use hocket_engine::selection::refused;
use hocket_tuner::{Constants, Efficiency, Limits, Model, SimulatedMachine, Switching};
use itertools::Itertools;
use serde_json::json;

use super::errors::{Errors, loss};
use crate::cli::output::{self, Report};
use crate::cli::published::{BLOCKS, Published, read_folder, send_to_next};

/// The file name prefixes of the machines whose results are fitted. All results of the other
/// machines are left out of the fit.
const FITTED: [&str; 3] = ["h100-slice2-", "h100-slice4-", "h100-10x1-"];

struct Case {
    file: String,
    machine: SimulatedMachine,
    verified: Arc<Verified>,
    times: Vec<(u64, f64)>,
}

/// The algorithm that corresponds to what NCCL runs at these sizes. Unless `NCCL_ALGO` says
/// otherwise, NCCL reduces in the switch (NVLS) on one node with more than four GPUs.
fn algorithm(
    collective: &str,
    settings: &str,
    machine: &SimulatedMachine,
) -> Result<Algorithm, Error> {
    let hardware = machine.hardware();
    let prefers_switch = hardware.has_multicast && hardware.nodes.is_whole() && hardware.ranks > 4;
    Algorithm::load(match (collective, settings) {
        ("all_reduce", "NCCL_ALGO=Ring") => "allreduce_ring",
        ("all_reduce", _) if prefers_switch || settings == "NCCL_ALGO=NVLS" => "allreduce_nvls",
        ("all_reduce", _) => "allreduce_ring",
        ("all_gather", _) => "allgather_ring",
        ("reduce_scatter", _) => "reduce_scatter_ring",
        ("broadcast", _) => "broadcast_chain",
        ("reduce", _) => "reduce_chain",
        ("alltoall", _) => "alltoall_direct",
        ("sendrecv", _) => return send_to_next(),
        (other, _) => return Err(Error::Usage(format!("`{other}` is not a test of nccl-tests"))),
    })
}

impl Case {
    fn new(published: Published) -> Result<Self, Error> {
        let Published { file, collective, settings, mut hardware, times } = published;
        // NCCL can be told to use the switch even between two GPUs.
        hardware.has_multicast |= settings == "NCCL_ALGO=NVLS";
        let machine = SimulatedMachine::of(hardware).map_err(refused)?;
        let algorithm = algorithm(&collective, &settings, &machine)?;
        let mut target = machine.hardware().target();
        (target.registered, target.in_place) = (Registered::all_of(algorithm.kind()), false);
        target.direction = Some(Direction::Push);
        let verified = algorithm.compile(&target)?;
        Ok(Self { file, machine, verified, times })
    }

    fn is_fitted(&self) -> bool {
        FITTED.iter().any(|machine| self.file.starts_with(machine))
    }

    fn ratios(&self, constants: Constants) -> Result<Vec<f64>, Error> {
        let machine = self.machine.clone().with_constants(constants);
        let model = Model::new(&self.verified, &machine, Switching::Reduces).map_err(refused)?;
        let limits = Limits { blocks: Some(BLOCKS), ..Limits::up_to(BLOCKS) };
        let ratio = |&(bytes, measured): &(u64, f64)| {
            Ok(model.best_launch(bytes, limits).map_err(refused)?.time_us / measured)
        };
        self.times.iter().map(ratio).collect()
    }
}

fn ratios(cases: &[&Case], constants: Constants) -> Result<Vec<f64>, Error> {
    cases.iter().map(|case| case.ratios(constants)).flatten_ok().collect()
}

pub fn compare(folder: &Path, fits: bool) -> Result<Report, Error> {
    let cases: Vec<Case> = read_folder(folder)?.into_iter().map(Case::new).try_collect()?;
    let (fitted, left_out): (Vec<&Case>, Vec<&Case>) = cases.iter().partition(|it| it.is_fitted());
    let mut constants = Constants::GPU;
    if fits {
        constants = hocket_tuner::fit(
            constants,
            |Constants { efficiency: it, processor, .. }| {
                vec![
                    &mut it.fabric,
                    &mut it.multicast,
                    &mut it.network,
                    &mut processor.link_lockstep,
                ]
            },
            |constants| ratios(&fitted, constants).map_or(f64::INFINITY, loss),
        );
    }

    let mut table = output::table(["table", "algorithm", "in the fit", "median error"]);
    let mut tables = Vec::new();
    for case in &cases {
        let (name, errors) = (&case.verified.schedule().name, Errors::of(case.ratios(constants)?));
        let (is_fitted, median) = (case.is_fitted(), format!("{:.1}%", 100.0 * errors.median));
        table.add_row([case.file.as_str(), name, if is_fitted { "yes" } else { "no" }, &median]);
        tables.push(json!({ "file": case.file, "is_fitted": is_fitted, "errors": errors }));
    }
    let (fitted, left_out) =
        (Errors::of(ratios(&fitted, constants)?), Errors::of(ratios(&left_out, constants)?));
    let Efficiency { fabric, multicast, network, .. } = constants.efficiency;
    let (table, lockstep) = (table.trim_fmt(), constants.processor.link_lockstep);
    let text = format!(
        "{table}\n\nefficiency: fabric {fabric:.2}, multicast {multicast:.2}, \
         network {network:.2}; lockstep {lockstep:.2}\nin the fit: {fitted}\nleft out: {left_out}"
    );
    Ok(Report::new(text, json!({ "tables": tables, "fitted": fitted, "left_out": left_out })))
}
