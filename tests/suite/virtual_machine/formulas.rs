//! Programs with types and formulas, on virtual machines.

use hocket::{Arguments, Call, Communicator, DataType, Error, Protocol};

use super::{across_nodes, on_machine};
use crate::formulas::{Case, check_case};
use crate::random_formulas::random_programs;
use crate::support::{protocols, typed_algorithms};

fn library(is_wanted: fn(&str) -> bool) -> impl Fn(&mut Communicator) -> Result<(), Error> {
    move |communicator| {
        let wanted = typed_algorithms().filter(|it| is_wanted(it.name()));
        for (algorithm, &odd) in wanted.zip(protocols(communicator).iter().cycle()) {
            for &protocol in protocols(communicator) {
                let (row, offset) = if protocol == odd { (301, 1) } else { (1280, 0) };
                let case = Case { protocol, row, offset, rows: 5, ..Case::new(DataType::Bf16) };
                check_case(communicator, &algorithm, case)?;
                // Several blocks share each row.
                check_case(communicator, &algorithm, Case { rows: 2, blocks: 4, ..case })?;
            }
        }
        Ok(())
    }
}

#[test]
fn the_fused_norm_and_fp8_do_not_race() {
    on_machine(
        "gb200-nvl72:1",
        &[],
        library(|name| ["allreduce_rmsnorm_two_shot", "allreduce_fp8"].contains(&name)),
    );
}

#[test]
#[ignore = "exhaustive"]
fn every_typed_algorithm_runs_with_a_switch() {
    on_machine("gb200-nvl72:1", &[], library(|_| true));
}

#[test]
#[ignore = "exhaustive"]
fn every_typed_algorithm_runs_across_nodes() {
    across_nodes(library(|_| true));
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

#[test]
fn a_row_that_is_too_long_for_flags_takes_the_bulk_protocol() {
    on_machine("dgx-h100", &[], |communicator| {
        let buffers = [(); 4].map(|()| communicator.allocate(DataType::F32, 1 << 16).unwrap());
        let mut protocol = |row: usize| {
            let [data, residual, _, total] = buffers.each_ref().map(|it| it.view());
            let named = [
                ("residual", residual.into()),
                ("new_residual", total.into()),
                ("weight", buffers[2].slice(0..row).into()),
                ("eps", 0.5.into()),
            ];
            let (call, arguments) =
                (Call::algorithm("allreduce_rmsnorm_two_shot"), Arguments { row, named: &named });
            let choice = communicator.choice_with(&call, Some(data), Some(data), &arguments);
            choice.map(|choice| choice.recipe.target.protocol)
        };
        assert_ne!(protocol(4096)?, Protocol::Bulk);
        assert_eq!(protocol(1 << 16)?, Protocol::Bulk);
        Ok(())
    });
}
