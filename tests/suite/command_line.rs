//! The `hocket` command, as a script sees it.

use std::process::{Command, Output};

use serde_json::Value;

pub fn hocket(arguments: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_hocket")).args(arguments.split(' ')).output().unwrap()
}

pub fn json(arguments: &str) -> Value {
    let output = hocket(&format!("{arguments} --json"));
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn bad_input_gets_its_status_and_its_cause() {
    let cases = [
        ("check tests/programs/wrong/syntax.coll", 2, "did not expect `=`"),
        ("check tests/programs/wrong/names.coll", 2, "did you mean `output`?"),
        ("check tests/programs/wrong/assignments.coll", 1, "rank 4 is out of range"),
        ("run tests/programs/wrong/ring.coll", 1, "lacks rank 3's input"),
        ("check tests/programs/wrong/recursion.coll", 1, "does this recursion ever end?"),
        ("check tests/programs/wrong/long_loop.coll", 1, "check the bounds of its loops"),
        ("check allreduce_ring --ranks 0", 2, "1 to 262144 ranks, not 0"),
        ("bench allreduce --ranks 0", 2, "1 to 262144 ranks, not 0"),
        ("check allreduce_rnig", 2, "did you mean `allreduce_ring`?"),
        ("check missing.coll", 2, "cannot read missing.coll"),
        ("check Cargo.toml", 2, "not a .coll program, a .ron schedule or MSCCL .xml"),
        ("check broadcast_direct --root 4", 2, "not one of the 4 ranks"),
        ("run allreduce_ring --size 900TiB", 2, "of memory"),
        ("run allreduce_ring --size 15EiB --dtype u8", 2, "of memory"),
        ("run allreduce_ring --size many", 2, "invalid value 'many'"),
        ("run allreduce_ring --backend cpu --protocol lines", 2, "128-byte stores"),
        ("run tests/stored/schedule-1.ron --ranks 2", 2, "is for 3 ranks, not 2"),
        ("check tests/stored/schedule-1.ron --protocol packets", 2, "keeps its protocol"),
        ("bench allreduce_ring,tests/stored/schedule-1.ron", 2, "two of the algorithms"),
        ("run allreduce_direct --ranks 2000 --backend cpu", 2, "at most 1024 ranks"),
        ("run allreduce_direct --max-blocks 0", 2, "at least one block"),
        ("run allreduce_direct --min-blocks 3 --max-blocks 2", 2, "at most 2 blocks, not 3"),
        ("check allreduce_direct --protocol packets --direction pull", 2, "always pushed"),
        ("bench allreduce --backend cpu --threads 256 --size 1K", 2, "has one thread"),
        ("bench allreduce --set across=allreduce_ring", 2, "--set needs an algorithm"),
        ("tune --set width=4 -o unwritten.ron", 2, "its parameters' defaults, and takes no --set"),
        ("check allreduce_ring --invariant", 1, "allreduce_ring is not invariant"),
        ("run allreduce_ring --invariant", 2, "allreduce_ring is not invariant"),
        ("bench allreduce_ring --invariant --size 1K", 2, "allreduce_ring is not invariant"),
        ("compile allreduce_ring -o missing/out.ron", 2, "its folder does not exist"),
        ("bench allreduce --vs nccl --nccl ./missing.so", 2, "cannot load NCCL"),
    ];
    for (arguments, status, cause) in cases {
        let output = hocket(arguments);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(status) && message.contains(cause),
            "{arguments}: {output:?}"
        );
    }
}

#[test]
fn check_says_whether_a_schedule_is_invariant() {
    let refusal = String::from_utf8(hocket("check allreduce_ring --invariant").stderr).unwrap();
    assert!(refusal.contains("allreduce_ring is not invariant: output[0][0]"), "{refusal}");
    assert_eq!(json("check allreduce_doubling --invariant")["invariant"], true);
}

#[test]
fn the_environment_turns_the_invariant_mode_on() {
    for (value, cause) in [("1", "allreduce_ring is not invariant"), ("yes", "0 or 1, not `yes`")] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hocket"));
        command.args(["run", "allreduce_ring"]).env("HOCKET_INVARIANT", value);
        let output = command.output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}

#[test]
fn a_tag_shows_in_the_log() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hocket"));
    command.args("bench broadcast --ranks 2 --size 1K --zero-sm --tag layer7".split(' '));
    let output = command.env("HOCKET_LOG", "hocket_runtime=debug").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("layer7"), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("broadcast_direct copy"));
}

#[test]
fn a_failed_compile_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.ron");
    std::fs::write(&path, "old").unwrap();
    assert!(
        !hocket(&format!("compile tests/programs/wrong/ring.coll -o {}", path.display()))
            .status
            .success()
    );
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "old");
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn a_compiled_schedule_runs_and_is_verified_again() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("halo.ron");
    let name = path.display();
    json(&format!("compile examples/halo.coll --set width=2 --ranks 3 -o {name}"));
    assert_eq!(json(&format!("run {name} --backend cpu --size 10kB --in-place"))["wrong"], 0);

    let text = std::fs::read_to_string(&path).unwrap();
    for (from, to, status, cause) in [
        ("(Input, 0, 2)", "(Input, 0, 1)", 1, "lacks"),
        ("version: 2", "version: 9, more: 1", 2, "version 9"),
        ("ranks: [", "ranks: ", 2, "not a schedule"),
    ] {
        std::fs::write(&path, text.replacen(from, to, 1)).unwrap();
        let output = hocket(&format!("check {name}"));
        assert!(
            output.status.code() == Some(status)
                && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    }
}

#[test]
fn schedules_of_every_format_version_still_run() {
    for stored in ["schedule-1.ron", "schedule-2.ron --nodes 3"] {
        assert_eq!(json(&format!("run tests/stored/{stored} --backend cpu --op avg"))["wrong"], 0);
    }
}

#[test]
fn every_stage_can_be_emitted() {
    for (stage, mark) in [
        ("schedule", "Scratch"),
        ("graph", "reduce on 1"),
        ("llvm", "define void @hocket"),
        ("ptx", ".entry hocket"),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        json(&format!("compile allreduce_ring --emit {stage} -o {}", file.path().display()));
        assert!(std::fs::read_to_string(file.path()).unwrap().contains(mark), "{stage}");
    }
}

#[test]
fn list_check_and_bench_report_in_json() {
    let listed = json("list");
    let names = listed["algorithms"].as_array().unwrap();
    for kind in <hocket::Kind as strum::VariantNames>::VARIANTS {
        assert!(
            names
                .iter()
                .any(|entry| entry["name"] == format!("{kind}_direct") && entry["doc"] != "")
        );
    }
    assert_eq!(json("check allreduce_ring --ranks 5")["steps"], 9);

    let bench = json("bench allgather,allreduce_ring --backend cpu --ranks 2 --size 1KiB,2KiB");
    let rows = bench["rows"].as_array().unwrap();
    assert_eq!(
        rows.iter().map(|row| row["count"].as_u64().unwrap()).collect::<Vec<_>>(),
        [128, 256, 256, 512]
    );
    assert!(rows.iter().all(|row| row["wrong"] == 0));
}
