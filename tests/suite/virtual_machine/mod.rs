//! The real kernels and the real CUDA runtime, on virtual machines of many GPUs.

mod algorithms;
mod bits;
mod commands;
mod detection;
mod driver;
mod experts;
mod formulas;
mod functions;
mod gdaki;
mod groups;

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use hocket::{Backend, Communicator, Error, Library};
use hocket_virtual::{Fault, Hardware, Machine};
use hocket_virtual_protocol::{Connection, HOST_VARIABLE};
use itertools::Itertools;

use crate::support::config;

const TWO_NODES: &str = "virtual/tests/two-nodes.ron";

fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libhocket_virtual_cuda.so")
}

/// Runs a command on a new machine, and returns what it printed. Panics if the command fails, and
/// otherwise also returns the machine's findings.
fn run_on(topology: &str, faults: &[Fault], command: &mut Command) -> (String, Vec<String>) {
    let hardware = Hardware::new(&hocket::load_topology(topology).unwrap(), None, faults).unwrap();
    command.env(HOST_VARIABLE, "all");
    let (output, findings) = Machine::run(hardware, 7, &library(), command).unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let findings = findings.iter().map(ToString::to_string).collect_vec();
    assert!(output.status.success(), "{text}\n{}", findings.join("\n"));
    (text, findings)
}

/// Runs the current test again, in a process that has the GPUs of a new machine. Panics if that
/// process fails, or if the machine finds anything.
fn rerun_on(topology: &str, faults: &[Fault], variables: &[(&str, PathBuf)]) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--include-ignored"]);
    let (text, findings) = run_on(topology, faults, command.envs(variables.iter().cloned()));
    assert!(findings.is_empty() && text.contains("1 passed"), "{text}\n{}", findings.join("\n"));
}

/// Runs `work` with a rank on each GPU of a virtual machine.
fn on_machine(
    topology: &str,
    faults: &[Fault],
    work: impl Fn(&mut Communicator) -> Result<(), Error> + Sync,
) {
    on_machine_with([], topology, faults, work);
}

/// Does the same as [`on_machine`], with further algorithms in the library.
fn on_machine_with(
    algorithms: impl IntoIterator<Item = hocket::Algorithm>,
    topology: &str,
    faults: &[Fault],
    work: impl Fn(&mut Communicator) -> Result<(), Error> + Sync,
) {
    if !Connection::has_machine() {
        return rerun_on(topology, faults, &[]);
    }
    let library = algorithms.into_iter().fold(Library::new(), Library::with);
    on_each_gpu(&library, topology, false, work);
}

/// Runs `work` on two nodes, whose kernels post to the NICs by themselves.
fn with_gdaki(work: impl Fn(&mut Communicator) -> Result<(), Error> + Sync) {
    if !Connection::has_machine() {
        return rerun_on(TWO_NODES, &[], &[]);
    }
    on_each_gpu(&Library::new(), TWO_NODES, true, work);
}

/// Runs `work` on two nodes, first with proxies and then with GDAKI.
fn across_nodes(work: impl Fn(&mut Communicator) -> Result<(), Error> + Sync) {
    on_machine(TWO_NODES, &[], &work);
    if Connection::has_machine() {
        with_gdaki(work);
    }
}

fn on_each_gpu(
    library: &Library,
    topology: &str,
    gdaki: bool,
    work: impl Fn(&mut Communicator) -> Result<(), Error> + Sync,
) {
    let topology = Arc::new(hocket::load_topology(topology).unwrap());
    let mut config = config(Backend::Cuda, Duration::from_secs(120));
    (config.topology, config.network.gdaki) = (Some(topology.clone()), gdaki);
    let communicators = library.communicators(topology.ranks(), &config).unwrap();
    let hardware = communicators[0].hardware();
    assert_eq!(hardware.gpus, topology.ranks());
    assert_eq!(hardware.transports.iter().any(|it| it.ends_with("GDAKI")), gdaki);
    hocket::on_each_rank(communicators, work).unwrap();
}
