//! Device functions, called by a kernel that computes its input tile by tile.

use std::process::Command;

use super::{TWO_NODES, run_on};
use crate::functions::{CASES, caller};

fn check(topology: &str, hosts: u32, command: &mut Command) {
    let (text, findings) = run_on(topology, &[], command.env("HOSTS", hosts.to_string()));
    assert!(findings.is_empty() && !text.contains("hocketBind"), "{text}{}", findings.join("\n"));
}

#[test]
fn a_function_is_right_and_has_no_race_with_any_protocol() {
    for (algorithm, ranks, flags) in CASES {
        check("dgx-h100", 1, &mut caller(algorithm, ranks, flags).1);
    }
}

#[test]
fn a_function_crosses_the_network() {
    check(TWO_NODES, 2, &mut caller("allreduce_ring", 2, "--nodes 2").1);
}

#[test]
fn a_function_that_needs_the_switch_is_refused_without_one() {
    let (_folder, mut command) = caller("allreduce_nvls", 3, "--nvls");
    let (text, findings) = run_on("dgx-h100", &[], command.env("NCCL_NVLS_ENABLE", "0"));
    assert!(findings.is_empty() && text.contains("the communicator has no NVLS"), "{text}");
}
