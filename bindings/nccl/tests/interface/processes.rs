//! Exits, forks, fixed addresses, the limit on files, and memory that the program gives up.

use std::net::TcpListener;

use super::*;

/// Two nodes of two ranks, so that TCP joins them.
const TWO_NODES: &str = r#"(version: 1, network: (rails: 2), nodes: [(
    names: "n[0-1]", gpus: "gpu[0-1]", nics: [(names: "nic[0-1]", bandwidth: "400 Gb/s")],
    switches: [(names: "switch")],
    links: [
        (from: "gpu[0-1]", to: "switch", kind: nvlink, bandwidth: "400 GB/s"),
        (from: "gpu[0-1]", to: "nic[0-1]", kind: pcie, bandwidth: "63 GB/s"),
    ],
)])"#;

pub fn command(name: &str, processor: Processor) -> Command {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let nccl = real_nccl();
    let program = PROGRAM.get_or_init(|| {
        let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("processes");
        let source = ["-Wno-unused-function", "tests/c/processes.c"];
        printed(compiler(&nccl).args(source).arg(&nccl).arg("-o").arg(&program));
        program
    });
    let mut command = preloaded(program, processor);
    command.arg(name);
    command
}

fn on_one_node_and_two(name: &str) {
    let mut command = command(name, Processor::Cpu);
    assert!(!printed(&mut command).contains("panic"));
    let topology = tempfile::NamedTempFile::with_suffix(".ron").unwrap();
    std::fs::write(&topology, TWO_NODES).unwrap();
    command.env("HOCKET_TOPOLOGY", topology.path()).env("NCCL_NET", "Socket");
    assert!(!printed(&mut command).contains("panic"));
}

#[test]
fn a_death_shows_while_a_child_lives() {
    on_one_node_and_two("a_death_shows_while_a_child_lives");
}

#[test]
fn an_exit_delivers_what_was_sent_and_fails_nobody() {
    on_one_node_and_two("an_exit_delivers_what_was_sent_and_fails_nobody");
}

#[test]
fn children_disturb_nothing() {
    on_one_node_and_two("children_disturb_nothing");
}

#[test]
fn the_limit_on_files_is_raised() {
    on_one_node_and_two("the_limit_on_files_is_raised");
}

#[test]
fn ranks_meet_at_a_fixed_address_or_say_why_not() {
    // Other tests use only 127.0.0.1, so this port stays free.
    let root = TcpListener::bind("127.0.0.2:0").unwrap().local_addr().unwrap().to_string();
    let mut meeting = command("ranks_meet_at_a_fixed_address", Processor::Cpu);
    printed(meeting.env("NCCL_COMM_ID", &root));

    let mut alone = command("rank_0_never_comes", Processor::Cpu);
    printed(alone.env("NCCL_COMM_ID", &root).env("NCCL_SOCKET_RETRY_CNT", "2"));
    let (has_succeeded, log) = outcome(alone.env("NCCL_COMM_ID", "127.0.0.2"));
    assert!(!has_succeeded && log.contains("NCCL_COMM_ID is `127.0.0.2`, and should be"), "{log}");
}

fn give_memory_up(processor: Processor) {
    for name in ["freed_memory_loses_its_windows", "deregistering_waits_for_no_call"] {
        printed(&mut command(name, processor));
    }
}

#[test]
fn windows_are_given_up_on_the_cpu() {
    give_memory_up(Processor::Cpu);
}

#[test]
fn windows_are_given_up_on_the_gpu() {
    let _turn = GPU.lock();
    give_memory_up(Processor::Gpu);
}
