//! Programs with types and formulas, on virtual machines.

use hocket::{DataType, Protocol};

use super::{TWO_NODES, on_machine};
use crate::formulas::{Case, check_case};
use crate::random_formulas::random_programs;
use crate::support::{protocols, typed_algorithms};

fn library_on(topology: &str, is_wanted: fn(&str) -> bool) {
    on_machine(topology, &[], |communicator| {
        for algorithm in typed_algorithms().filter(|it| is_wanted(it.name())) {
            for &protocol in protocols(communicator) {
                // Only the bulk protocol takes rows of odd length.
                let (row, offset) = if protocol == Protocol::Bulk { (301, 1) } else { (768, 0) };
                let case = Case { protocol, row, offset, rows: 5, ..Case::new(DataType::Bf16) };
                check_case(communicator, &algorithm, case)?;
            }
        }
        Ok(())
    });
}

#[test]
fn the_fused_norm_and_fp8_do_not_race() {
    library_on("gb200-nvl72:1", |name| {
        ["allreduce_rmsnorm_two_shot", "allreduce_fp8"].contains(&name)
    });
}

#[test]
#[ignore = "exhaustive"]
fn every_typed_algorithm_runs_with_a_switch() {
    library_on("gb200-nvl72:1", |_| true);
}

#[test]
#[ignore = "exhaustive"]
fn every_typed_algorithm_runs_across_nodes() {
    library_on(TWO_NODES, |_| true);
}

#[test]
#[ignore = "exhaustive"]
fn random_formulas_agree_with_their_definitions() {
    let programs = random_programs(4);
    super::on_machine_with(programs.iter().cloned(), "gb200-nvl72:1", &[], |communicator| {
        for (algorithm, &protocol) in programs.iter().zip(protocols(communicator).iter().cycle()) {
            check_case(
                communicator,
                algorithm,
                Case { protocol, rows: 5, ..Case::new(DataType::F16) },
            )?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "exhaustive"]
fn lists_of_tensors_stay_in_bounds() {
    on_machine("gb200-nvl72:1", &[], crate::formulas::scatter_and_gather_lists);
}
