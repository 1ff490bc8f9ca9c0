//! A full disk, a read-only cache, a closed pipe and Ctrl-C leave no broken file and no process.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use hocket_testing::ignore;
use itertools::Itertools;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::support::HOCKET;

const WRITERS: [&str; 4] = [
    "compile allreduce_ring --ranks 32",
    "report allreduce_ring",
    "synth allgather --topology torus:8x8 --method trees --ideal",
    "bundle --topology switch:2 --collective allgather --dtype f32 --backend cpu",
];

/// Runs a script in a new tmpfs, which is mounted with these `options`.
fn on_a_disk(options: &str, script: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let run = |script: &str| {
        let script = format!("mount -t tmpfs -o {options} none \"$1\" && cd \"$1\" && {script}");
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", &script, HOCKET]);
        command.arg(folder.path()).output().ok()
    };
    if run("true").is_none_or(|output| !output.status.success()) {
        ignore("a tmpfs cannot be mounted in a user namespace");
    }
    run(script).unwrap()
}

#[test]
fn a_full_disk_keeps_the_old_file() {
    for writer in WRITERS {
        let script =
            format!("echo old >out.coll; \"$0\" {writer} -o out.coll; echo $?; ls -A; cat *");
        let output = on_a_disk("size=8k", &script);
        assert!(output.stdout.ends_with(b"2\nout.coll\nold\n"), "{writer}: {output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("No space left"), "{output:?}");
    }
}

#[test]
fn a_cache_that_is_full_or_read_only_is_done_without() {
    let script = "cat /dev/zero >filler; HOCKET_CACHE=$PWD \"$0\" run allreduce_ring --backend cpu \
                  --processes --size 1K >&2 && find . -type f -size +0 ! -name filler";
    for options in ["size=8k", "size=8k,ro"] {
        let output = on_a_disk(options, script);
        assert!(output.status.success() && output.stdout.is_empty(), "{output:?}");
    }
}

#[test]
fn a_closed_pipe_is_no_panic() {
    for arguments in [
        "list",
        "--help",
        "check allreduce_ring --json",
        "check missing.coll",
        "compile allreduce_ring -o /dev/null",
        "topo dgx-h100",
        "sim allreduce_ring --topology dgx-h100",
        "run allreduce_ring --backend cpu --processes --size 1K",
    ] {
        let writer = std::io::pipe().unwrap().1;
        let mut command = Command::new(HOCKET);
        command.args(arguments.split(' ')).env("HOCKET_LOG", "debug");
        let status = command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
        let expected = if arguments.contains("missing") { 2 } else { 0 };
        assert_eq!(status.code(), Some(expected), "{arguments}");
    }
}

/// The number of threads of each live process whose working directory is `folder`.
fn threads_in(folder: &Path) -> impl Iterator<Item = usize> {
    let all = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    all.filter(move |process| process.join("cwd").read_link().is_ok_and(|own| own == folder))
        .map(|process| process.join("task").read_dir().map_or(0, Iterator::count))
}

fn wait_until(what: &str, has_happened: impl Fn() -> bool) {
    for _ in 0..6000 {
        if has_happened() {
            return;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    panic!("waited in vain until {what}");
}

/// Two ways of sending the signal are tried. A terminal signals the whole process group, whereas
/// `kill` signals only the command.
#[test]
fn ctrl_c_leaves_the_old_file_and_no_process() {
    const OLD: &str = "(version: 1, sections: [])";
    let cases = [
        ("bundle --topology dgx-h100:16 -o out.ron", 1),
        ("tune --ranks 2 --backend cpu --processes -o out.ron", 3),
    ];
    let senders = [kill_process_group, kill_process];
    for ((arguments, processes), send) in cases.into_iter().cartesian_product(senders) {
        let folder = tempfile::tempdir().unwrap();
        let folder = &folder.path().canonicalize().unwrap();
        std::fs::write(folder.join("out.ron"), OLD).unwrap();
        let mut command = Command::new("env");
        command.args(["--default-signal=INT", HOCKET]).args(arguments.split(' '));
        command.current_dir(folder).env("TMPDIR", folder).stdout(Stdio::null());
        let mut child = command.process_group(0).spawn().unwrap();
        // A second thread shows that `env` has made way for the command, and that work has begun.
        wait_until("all had started", || {
            threads_in(folder).count() >= processes && threads_in(folder).any(|count| count > 1)
        });
        send(Pid::from_child(&child), Signal::INT).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(Signal::INT.as_raw()), "{arguments}");
        wait_until("all had ended", || threads_in(folder).count() == 0);
        assert_eq!(folder.read_dir().unwrap().count(), 1, "{arguments}");
        assert_eq!(std::fs::read(folder.join("out.ron")).unwrap(), OLD.as_bytes());
    }
}
