//! `--backend virtual` on the command line.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;

use super::{TWO_NODES, library};
use crate::support::HOCKET;

/// Runs the command from a folder that also has the machine's library. `FILTER` in the arguments
/// stands for a program that applies the `sed` script `edit`.
fn hocket_with(arguments: &str, edit: &str) -> (i32, String) {
    hocket_in(&[], arguments, edit)
}

pub fn hocket_in(variables: &[(&str, &str)], arguments: &str, edit: &str) -> (i32, String) {
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let [program, filter] = ["hocket", "filter"].map(|name| folder.path().join(name));
    fs::hard_link(HOCKET, &program).unwrap();
    fs::hard_link(library(), folder.path().join(library().file_name().unwrap())).unwrap();
    fs::write(&filter, format!("#!/bin/sh\nexec sed '{edit}'\n")).unwrap();
    fs::set_permissions(&filter, PermissionsExt::from_mode(0o700)).unwrap();
    let word = |word| if word == "FILTER" { filter.to_str().unwrap() } else { word };
    let mut command = Command::new(program);
    let output = command
        .envs(variables.iter().copied())
        .args(arguments.split(' ').map(word))
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into();
    (output.status.code().unwrap(), text)
}

#[track_caller]
pub fn assert_says((status, text): (i32, String), expected: i32, phrases: &[&str]) {
    assert!(status == expected && phrases.iter().all(|it| text.contains(it)), "{status}: {text}");
}

pub fn run(flags: &str, edit: &str) -> (i32, String) {
    hocket_with(&format!("run allreduce_direct --size 4KiB --backend virtual {flags}"), edit)
}

#[test]
fn each_machine_uses_the_transport_that_it_has() {
    let two_nodes = format!("{TWO_NODES} --processes");
    let over_tcp = format!("{two_nodes} --transport tcp");
    for (flags, hardware) in [
        ("dgx-a100", "8 x virtual A100, wired as dgx-a100, over peer memory:"),
        (
            "gb200-nvl72:2 --processes",
            "2 nodes, wired as gb200-nvl72:2, over peer memory with NVLS:",
        ),
        (&two_nodes, "over peer memory and virtual:"),
        (&over_tcp, "over peer memory and tcp"),
        ("pcie-box --capability 70", "virtual V100, wired as pcie-box, over peer memory:"),
        ("pcie-box --inject no-peer-access --processes", "over shared memory:"),
    ] {
        let outcome = run(&format!("--topology {flags}"), "");
        assert_says(outcome, 0, &[hardware, "every element is right", "found no data race"]);
    }
    let old = run("--topology dgx-h100 --inject old-driver", "");
    assert_says(old, 2, &["driver is for CUDA 12.2"]);
}

#[test]
fn what_fails_at_set_up_is_reported_and_avoided() {
    let tray = "gb200-nvl72:1";
    for (topology, fault, words) in [
        (tray, "failed-multicast-bind", "falling back to peer memory, as"),
        (tray, "dropped-multicast", "what the switch multicast or added up was wrong"),
        (tray, "dropped-writes:2-1", "on rank 1, what rank 2 wrote did not arrive"),
        (tray, "split-lines", "the lines protocol is not used"),
        (TWO_NODES, "dead-nic:1", "virtual into GPU memory without the NICs that failed, as"),
        (TWO_NODES, "separate-rails", "virtual into GPU memory on each receiver's rail, as"),
    ] {
        let outcome = run(&format!("--topology {topology} --inject {fault} --processes"), "");
        assert_says(outcome, 0, &[words, "every element is right", "found no data race"]);
    }
}

#[test]
fn a_missing_fence_is_reported_with_its_ranks_and_lines() {
    let flags = "--topology gb200-nvl72:1 --protocol bulk --direction push --ptx-filter FILTER";
    let phrases = ["a data race on", "a write by rank", "a read by rank", "allreduce_direct.coll:"];
    assert_says(run(flags, "s/fence.acq_rel.sys;//"), 1, &phrases);
    assert_says(run(flags, "s/ld.acquire.sys/ld.acquire.gpu/"), 1, &["`ld.acquire.gpu"]);
    let unknown = run(flags, "s/fence.acq_rel.sys;/fence.of.mine;/");
    assert_says(unknown, 3, &["does not know the instruction `fence.of.mine`"]);
}

#[test]
fn a_nic_that_lets_signals_overtake_data_causes_races() {
    let outcome = run(&format!("--topology {TWO_NODES} --inject relaxed-ordering"), "");
    assert_says(outcome, 1, &["a data race on", "a transfer of the NIC"]);
}

#[test]
fn the_doctor_examines_a_machine_without_timing_it() {
    let doctor = format!("doctor --backend virtual --topology {TWO_NODES}");
    let phrases = ["18 of 18 links are up", "allreduce of 16.0 KiB, with 4 ranks", "no data race"];
    assert_says(hocket_with(&format!("{doctor} --processes"), ""), 0, &phrases);
    let dropped = hocket_with(&format!("{doctor} --inject dropped-writes:0-1"), "");
    assert_says(dropped, 3, &["there is a problem with: nvlink"]);
}

#[test]
fn exec_gives_a_program_the_gpus_of_a_host() {
    let library = library();
    let exec = format!("exec --library {} --backend virtual", library.display());
    let topology = hocket_with(&format!("{exec} --topology dgx-a100:2 -- {HOCKET} topo local"), "");
    assert_says(topology, 0, &["GPUs: 8"]);
    assert_says(hocket_with(&format!("{exec} --topology dgx-a100 -- false"), ""), 1, &[]);
}

#[test]
fn what_makes_no_sense_is_refused() {
    for (arguments, cause) in [
        ("run allreduce_ring --backend virtual", "needs a --topology"),
        ("run allreduce_ring --inject old-driver", "need --backend virtual"),
        ("run allreduce_ring --backend virtual --topology mi250", "AMD's GPUs"),
        ("run allreduce_ring --backend virtual --topology dgx-h100:64", "at most 256 GPUs"),
        ("run allreduce_ring --backend virtual --topology dgx-h100 --timeline t", "no timings"),
        ("bench allreduce --backend virtual --topology dgx-h100", "no timings"),
        ("tune --backend virtual --topology dgx-h100 -o t", "no timings"),
        ("doctor --topology dgx-h100", "needs --backend virtual"),
    ] {
        assert_says(hocket_with(arguments, ""), 2, &[cause]);
    }
}
