//! Routed collectives on virtual machines.

use hocket::RowFor;
use hocket_engine::trial::routing::RandomRouting;

use super::{TWO_NODES, on_machine};
use crate::experts::{CASE, Case, check_case, check_routing};
use crate::support::{protocols, routed_algorithms};

fn library_on(topology: &str, is_wanted: fn(&str) -> bool) {
    on_machine(topology, &[], |communicator| {
        for algorithm in routed_algorithms().filter(|it| is_wanted(it.name())) {
            for &protocol in protocols(communicator) {
                let case = Case { protocol, capacity: 7, row: 512, ..CASE };
                check_case(communicator, &algorithm, case)?;
                // Several blocks share each row.
                let shared = Case { capacity: 1, row: 301, offset: 1, ..case };
                check_case(communicator, &algorithm, shared)?;
            }
        }
        Ok(())
    });
}

#[test]
fn routing_does_not_race() {
    on_machine("gb200-nvl72:1", &[], |communicator| {
        [RowFor::Rank, RowFor::Expert].into_iter().try_for_each(|row_for| {
            let random =
                RandomRouting { experts: 12, choices: 9, row_for, skew: 0.5, has_gaps: true };
            check_routing(communicator, random, 600)
        })
    });
}

#[test]
fn a_weighted_combine_does_not_race() {
    library_on("gb200-nvl72:1", |name| name == "combine_weighted");
}

#[test]
#[ignore = "exhaustive"]
fn every_routed_collective_runs_in_a_node() {
    library_on("gb200-nvl72:1", |name| !name.ends_with("hierarchical"));
}

#[test]
#[ignore = "exhaustive"]
fn every_routed_algorithm_runs_across_nodes() {
    library_on(TWO_NODES, |_| true);
}
