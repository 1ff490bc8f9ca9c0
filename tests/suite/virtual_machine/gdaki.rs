//! Kernels that post to a virtual mlx5 NIC by themselves.

use std::fs;
use std::process::Command;

use hocket::Protocol;
use hocket_testing::ignore;
use tempfile::TempDir;

use super::algorithms::{exchange, run_forms};
use super::commands::{assert_says, hocket_in, run};
use super::{TWO_NODES, with_gdaki};
use crate::experts::{check_split_calls, one_tile_and_several};

#[test]
fn some_algorithms_and_transfers_are_right_and_do_not_race() {
    with_gdaki(|communicator| {
        run_forms(communicator, |at, _| at % 8 == 2, 1)?;
        exchange(communicator)
    });
}

#[test]
#[ignore = "it takes several minutes"]
fn every_algorithm_in_every_form() {
    with_gdaki(|communicator| run_forms(communicator, |_, _| true, usize::MAX));
}

#[test]
#[ignore = "exhaustive"]
fn a_split_call_awaits_the_requests_of_its_first_launch() {
    with_gdaki(|communicator| {
        let check = |tuning| check_split_calls(communicator, ["dispatch", "combine"], tuning);
        one_tile_and_several(Protocol::Bulk).into_iter().map(check).try_for_each(|it| it.map(drop))
    });
}

fn run_with(flags: &str, edit: &str) -> (i32, String) {
    run(&format!("--topology {TWO_NODES} --gdaki --protocol bulk {flags}"), edit)
}

#[test]
fn the_entries_are_those_that_rdma_core_builds() {
    if !fs::exists("/usr/include/infiniband/mlx5dv.h").unwrap() {
        ignore("libibverbs-dev is not installed");
    }
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let [program, log] = ["compare", "log"].map(|name| folder.path().join(name));
    let flags = ["-Wall", "-Werror", "tests/suite/virtual_machine/mlx5.c", "-o"];
    assert!(Command::new("cc").args(flags).arg(&program).status().unwrap().success());

    let arguments = format!(
        "run allreduce_direct --size 16KiB --backend virtual --topology {TWO_NODES} --gdaki \
         --protocol bulk --buffers registered --slice 256 --direction pull"
    );
    let (status, text) = hocket_in(&[("HOCKET_LOG", "hocket_virtual=trace")], &arguments, "");
    assert_eq!(status, 0, "{text}");
    fs::write(&log, text).unwrap();
    let output = Command::new(program).stdin(fs::File::open(log).unwrap()).output().unwrap();
    let kinds = ["put ", "get ", "fenced ", "store ", " 65535\n", " 65536\n"];
    assert_says(
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap()),
        0,
        &kinds,
    );
}

#[test]
fn a_lost_doorbell_fails_the_trial_and_the_proxies_take_over() {
    let phrases = [
        "falling back to virtual into GPU memory, as",
        "the GPU's queue 0x",
        "has not completed 1 of its entries",
        "PeerMappingOverride",
        "over peer memory and virtual:",
    ];
    assert_says(run_with("--inject lost-doorbells:0", ""), 0, &phrases);
}

#[test]
fn a_failed_completion_fails_the_call_and_names_the_queue() {
    let phrases = ["entry 65523 of the GPU's queue 0x", "syndrome 0x15", "packets do not reach it"];
    assert_says(run_with("--inject failed-entry:3", ""), 3, &phrases);
}

#[test]
fn a_queue_that_stops_ends_in_a_timeout_that_names_it() {
    // The trial needs only two entries.
    let phrases = ["waited", "the GPU's queue 0x", "has not completed"];
    assert_says(run_with("--timeout 1 --inject lost-doorbells:2", ""), 3, &phrases);
}

#[test]
fn the_nic_finds_a_missing_fence() {
    let outcome = run_with("--ptx-filter FILTER", r"/fence.*lower\/ring\//d");
    assert_says(outcome, 1, &["a data race on", "a transfer of the NIC"]);
}
