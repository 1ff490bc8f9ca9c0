//! Routed collectives and uneven calls on virtual machines.

use hocket::{Backend, Communicator, Error, Protocol, RowFor};
use hocket_engine::trial::routing::RandomRouting;
use hocket_virtual_protocol::Connection;

use super::{TWO_NODES, across_nodes, on_machine, rerun_on};
use crate::experts::{
    CASE, Case, check_case, check_routing, check_split_calls, one_tile_and_several,
    too_many_rows_fail_and_write_nothing_out_of_bounds,
};
use crate::support::{protocols, routed_algorithms};
use crate::uneven::{ALGORITHMS, check_device_counts, check_host_counts};

fn library(is_wanted: fn(&str) -> bool) -> impl Fn(&mut Communicator) -> Result<(), Error> {
    move |communicator| {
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
    }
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
    on_machine("gb200-nvl72:1", &[], library(|name| name == "combine_weighted"));
}

#[test]
#[ignore = "exhaustive"]
fn every_routed_collective_runs_in_a_node() {
    on_machine("gb200-nvl72:1", &[], library(|name| !name.ends_with("hierarchical")));
}

#[test]
#[ignore = "exhaustive"]
fn every_routed_algorithm_runs_across_nodes() {
    across_nodes(library(|_| true));
}

#[test]
fn rows_in_windows_do_not_race() {
    on_machine("gb200-nvl72:1", &[], |communicator| {
        let case = Case { capacity: 7, row: 256, is_registered: true, ..CASE };
        let check = |name| check_case(communicator, &hocket::Algorithm::load(name)?, case);
        ["dispatch", "combine"].into_iter().try_for_each(check)
    });
}

#[test]
fn split_calls_do_not_race() {
    on_machine(TWO_NODES, &[], |communicator| {
        one_tile_and_several(Protocol::Bulk).into_iter().try_for_each(|tuning| {
            let were_incomplete = check_split_calls(communicator, ["dispatch", "combine"], tuning)?;
            assert!(were_incomplete[1]);
            Ok(())
        })
    });
}

#[test]
fn uneven_calls_do_not_race() {
    on_machine(TWO_NODES, &[], |communicator| {
        check_device_counts(communicator, ("alltoall_two_step", Default::default()), (3, 300), 0)?;
        check_host_counts(communicator, 3001)
    });
}

#[test]
#[ignore = "exhaustive"]
fn split_and_uneven_calls_run_with_every_protocol() {
    for topology in ["gb200-nvl72:1", TWO_NODES] {
        on_machine(topology, &[], |communicator| {
            for tuning in protocols(communicator).iter().copied().flat_map(one_tile_and_several) {
                check_split_calls(
                    communicator,
                    ["dispatch_hierarchical", "combine_hierarchical"],
                    tuning,
                )?;
                for (name, row) in ALGORITHMS.into_iter().zip([4, 3].into_iter().cycle()) {
                    check_device_counts(communicator, (name, tuning), (row, 40), 1)?;
                }
            }
            Ok(())
        });
    }
}

#[test]
fn every_rank_learns_why_a_call_failed_although_later_calls_were_queued() {
    if !Connection::has_machine() {
        return rerun_on("gb200-nvl72:1", &[], &[]);
    }
    too_many_rows_fail_and_write_nothing_out_of_bounds(Backend::Cuda);
}
