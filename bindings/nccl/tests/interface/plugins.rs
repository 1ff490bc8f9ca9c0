//! Net plugins, profiler plugins, and the status that replaces RAS.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;

use hocket_testing::plugin;

use super::processes::command;
use super::*;

const TWO_NODES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/settings/two-nodes.ron");

fn over_two_nodes(name: &str, variables: &[(&str, &str)]) -> (bool, String) {
    let mut command = command(name, Processor::Cpu);
    command.env("HOCKET_TOPOLOGY", TWO_NODES).env("NCCL_DEBUG", "INFO");
    outcome(command.envs(variables.iter().copied()))
}

#[test]
fn a_net_plugin_is_found_by_nccls_rules() {
    let (folder, good) = (tempfile::tempdir().unwrap(), plugin("net", &["VERSION=12"]));
    let path = ("LD_LIBRARY_PATH", folder.path().to_str().unwrap());
    let uses = |variables: &[(&str, &str)], network: &str| {
        let (has_succeeded, log) = over_two_nodes("a_few_calls", &[variables, &[path]].concat());
        let is_right = log.contains(&format!("shared memory and {network}\n"));
        assert!(has_succeeded && is_right && !log.contains("falling back"), "{variables:?}: {log}");
    };
    std::fs::copy(&good, folder.path().join("libnccl-net-mine.so")).unwrap();
    uses(&[], "tcp");
    uses(&[("NCCL_NET_PLUGIN", "mine")], "plugin");
    uses(&[("NCCL_NET_PLUGIN", &format!("absent,{good}")), ("NCCL_NET", "uNiX")], "plugin");
    std::fs::copy(&good, folder.path().join("libnccl-net.so")).unwrap();
    uses(&[], "plugin");
    uses(&[("NCCL_NET_PLUGIN", "none")], "tcp");
    uses(&[("NCCL_NET", "Socket")], "tcp");
}

#[test]
fn an_rma_plugin_is_used_or_else_named() {
    let [good, old, failing] = [&["VERSION=14"][..], &["VERSION=13"], &["VERSION=15", "FAILS"]]
        .map(|it| plugin("rma", it));
    for (name, phrase) in [
        (&*good, "shared memory and rma\n".into()),
        ("absent", "libnccl-rma-absent.so is not found".into()),
        (&old, format!("{old} is too old, with version 13")),
        (&failing, format!("in {failing}, init returned 2: the card is unplugged")),
    ] {
        let (has_succeeded, log) = over_two_nodes("a_few_calls", &[("NCCL_RMA_PLUGIN", name)]);
        assert!(has_succeeded && log.contains(&phrase), "{log}");
        assert_eq!(log.contains("falling back to tcp"), name != good, "{log}");
    }
}

#[test]
fn a_net_plugin_that_cannot_be_used_is_named() {
    let (old, failing) = (plugin("net", &["VERSION=5"]), plugin("net", &["VERSION=11", "FAILS"]));
    for (name, cause) in [
        ("absent", "libnccl-net-absent.so is not found".into()),
        (TWO_NODES, format!("{TWO_NODES} cannot be loaded")),
        ("libm.so.6", "libm.so.6 is not such a plugin".into()),
        (&old, format!("{old} is too old, with version 5")),
        (&failing, format!("in {failing}, init returned 2: there are 0 cables")),
    ] {
        let (has_succeeded, log) = over_two_nodes("a_few_calls", &[("NCCL_NET_PLUGIN", name)]);
        assert!(
            has_succeeded && log.contains("falling back to tcp") && log.contains(&cause),
            "{log}"
        );
        let required = [("NCCL_NET_PLUGIN", name), ("NCCL_NET", "Unix")];
        let (has_succeeded, log) = over_two_nodes("a_few_calls", &required);
        assert!(!has_succeeded && log.contains(&cause), "{log}");
    }
}

#[test]
fn exits_and_deaths_show_over_a_net_plugin() {
    let variables = [("NCCL_NET_PLUGIN", &*plugin("net", &["VERSION=10"])), ("NCCL_NET", "Unix")];
    for name in
        ["an_exit_delivers_what_was_sent_and_fails_nobody", "a_death_shows_while_a_child_lives"]
    {
        let (has_succeeded, log) = over_two_nodes(name, &variables);
        assert!(has_succeeded, "{log}");
    }
}

fn profiled(processor: Processor, defines: &[&str]) -> String {
    let mut command = command("a_few_calls", processor);
    command.env("NCCL_PROFILER_PLUGIN", plugin("profiler", defines));
    printed(command.env("HOCKET_SELECT", "allreduce_ring"))
}

fn a_profiler_sees_everything(processor: Processor) {
    let log = profiled(processor, &["VERSION=7", "MASK=-1"]);
    for (line, count) in [
        ("init: mine, 1 nodes, 4 ranks", 1),
        ("group-call in nothing", 3),
        ("launch in group-call", 3),
        ("collective-call in group-call: AllReduce 8 ncclInt32", 4),
        (
            "collective in collective-call: AllReduce number 0, 8 ncclInt32, root 0, tag 0, allreduce_ring",
            1,
        ),
        ("collective in collective-call: AllReduce number 1, 8 ncclInt32, root 0, tag 77,", 1),
        ("collective in collective-call: AllReduce number 3,", 1),
        ("collective in collective-call: Broadcast number 0, 4 ncclInt32, root 2,", 1),
        ("transfer in transfer-call: Send 2 ncclInt32, peer 1", 1),
        ("transfer in transfer-call: Recv 2 ncclInt32, peer 3", 1),
        ("lane in collective: 0\n", 5),
        ("finalize: 0 events are running", 1),
    ] {
        assert_eq!(log.matches(line).count(), count, "{line}:\n{log}");
    }
    let counts = ["lane in", "phase in lane: initial_sync", "phase in lane: compute"];
    assert!(counts.iter().map(|it| log.matches(it).count()).all_equal(), "{log}");
}

#[test]
fn a_profiler_sees_everything_on_the_cpu() {
    a_profiler_sees_everything(Processor::Cpu);
}

#[test]
fn a_profiler_sees_everything_on_the_gpu() {
    let _turn = GPU.lock();
    a_profiler_sees_everything(Processor::Gpu);
}

#[test]
fn a_profiler_gets_only_what_its_mask_and_its_version_have() {
    for (defines, expected) in [
        (["VERSION=7", "MASK=0"], &[][..]),
        (["VERSION=5", "MASK=512"], &["collective-call in group-call", "group-call in nothing"]),
        (
            ["VERSION=4", "MASK=-1"],
            &["collective in group", "group in nothing", "lane in collective", "transfer in group"],
        ),
    ] {
        let log = profiled(Processor::Cpu, &defines);
        let kinds =
            log.lines().filter_map(|it| it.split(':').next().filter(|it| it.contains(" in ")));
        assert_eq!(kinds.unique().sorted().collect_vec(), expected, "{log}");
        assert!(log.contains("init: mine") && log.contains("finalize: 0"), "{log}");
    }
}

#[test]
fn a_profiler_that_cannot_be_used_is_named() {
    assert!(profiled(Processor::Cpu, &["VERSION=3", "MASK=1"]).contains(".so is too old"));
    let log = profiled(Processor::Cpu, &["VERSION=6", "MASK=1", "FAILS"]);
    assert!(log.contains(".so, init returned 2: the disk is full"), "{log}");
    let log = printed(command("a_few_calls", Processor::Cpu).env("NCCL_PROFILER_PLUGIN", "absent"));
    assert!(log.contains("libnccl-profiler-absent.so is not found"), "{log}");
}

#[test]
fn nccls_example_profiler_writes_a_trace() {
    let (example, folder) =
        (required_variable("HOCKET_EXAMPLE_PROFILER"), tempfile::tempdir().unwrap());
    let mut command = command("a_few_calls", Processor::Cpu);
    command.env("NCCL_PROFILER_PLUGIN", example).env("NCCL_PROFILE_EVENT_MASK", "4095");
    printed(command.env("NCCL_PROFILE_DUMP_FILE", folder.path().join("trace")));
    let read = |file: std::io::Result<std::fs::DirEntry>| std::fs::read_to_string(file?.path());
    let traces: Vec<_> = folder.path().read_dir().unwrap().map(read).try_collect().unwrap();
    let words = ["\"AllReduce\"", "\"Send\"", "allreduce_", "KernelCh"];
    let is_whole = |trace: &String| words.iter().all(|word| trace.contains(word));
    assert!(traces.len() == 4 && traces.iter().all(is_whole), "{traces:?}");
}

#[test]
fn the_status_is_served_at_nccls_address_and_tells_of_a_death() {
    let address = TcpListener::bind("127.0.0.4:0").unwrap().local_addr().unwrap();
    let mut command = command("the_survivor_of_a_death_lingers", Processor::Cpu);
    command.env("NCCL_RAS_ADDR", address.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
    for is_enabled in [true, false] {
        let mut job =
            command.env("NCCL_RAS_ENABLE", u8::from(is_enabled).to_string()).spawn().unwrap();
        BufReader::new(job.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        let ask = |line: &[u8], lines| {
            let mut stream = TcpStream::connect(address)?;
            stream.write_all(line)?;
            BufReader::new(stream).lines().take(lines).collect::<std::io::Result<String>>()
        };
        let answers = [ask(b"STATUS\n", 99), ask(b"MONITOR\n", 2)];
        drop(job.stdin.take());
        assert!(job.wait().unwrap().success());
        match answers {
            [Ok(status), Ok(event)] if is_enabled => {
                assert!(
                    status.contains("ERROR, INCOMPLETE") && status.contains("is DEAD"),
                    "{status}"
                );
                assert!(
                    event.starts_with("OKCOMMUNICATOR_FAILED") && event.contains("rank 1 died")
                );
            }
            answers => assert!(!is_enabled && answers.iter().all(Result::is_err), "{answers:?}"),
        }
    }
}
