//! Input past each documented limit is refused within 1 GiB of address space.
//!
//! `--nocapture` shows how long each refusal takes.

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use crate::support::HOCKET;

enum Contents {
    None,
    Text(String),
    /// A file that is one byte longer than this many MiB.
    Above(u64),
}

/// Checks that the command fails with `cause` in its message. The `contents` are first written to
/// the file in `arguments` whose name starts with `big.`.
fn assert_refused_in(folder: &Path, arguments: &str, contents: Contents, cause: &str) {
    let file = || folder.join(arguments.split(' ').find(|word| word.starts_with("big.")).unwrap());
    match contents {
        Contents::None => {}
        Contents::Text(text) => std::fs::write(file(), text).unwrap(),
        Contents::Above(size) => File::create(file()).unwrap().set_len((size << 20) + 1).unwrap(),
    }
    let mut command = Command::new("prlimit");
    command.args(["--as=1073741824", HOCKET]).args(arguments.split(' '));
    let start = Instant::now();
    let output = command.current_dir(folder).env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
    if std::env::args().any(|argument| argument == "--nocapture") {
        println!("{:.2} s: {arguments}: {cause}", start.elapsed().as_secs_f64());
    }
    let message = String::from_utf8_lossy(&output.stderr);
    let is_refused = matches!(output.status.code(), Some(1 | 2));
    assert!(
        is_refused && message.contains(cause),
        "{arguments}: {}: {message:.600}",
        output.status
    );
}

fn assert_refused(arguments: &str, contents: Contents, cause: &str) {
    assert_refused_in(tempfile::tempdir().unwrap().path(), arguments, contents, cause);
}

fn program(body: &str) -> Contents {
    Contents::Text(format!("collective big: input[1] -> output[1] {{\n{body}\n}}\n"))
}

fn nested(opening: &str, closing: &str, depth: usize) -> String {
    opening.repeat(depth) + &closing.repeat(depth)
}

#[test]
fn files_that_are_too_large() {
    for (arguments, mebibytes) in [
        ("check big.coll", 16),
        ("check big.xml", 256),
        ("check big.ron", 1024),
        ("topo big.ron", 16),
        ("bundle --topology ring:2 --table big.ron -o out.hocket", 64),
        ("tune --calls big.jsonl -o out.ron", 64),
    ] {
        assert_refused(arguments, Contents::Above(mebibytes), &format!("{mebibytes} MiB"));
    }
}

#[test]
fn flags_that_are_too_large() {
    for (arguments, cause) in [
        ("check allreduce_ring --ranks 262145", "262144"),
        ("run allreduce_ring --ranks 1025 --backend cpu", "1024"),
        ("run allreduce_ring --ranks 257 --processes", "256"),
        ("report allreduce_ring --ranks 513 -o out.html", "512"),
        ("topo ring:262145", "262144"),
        ("topo torus:1000x1000x1000", "262144"),
        ("topo dgx-h100:32769", "262144"),
        ("synth allgather --topology mesh:1025 -o out.coll", "1024"),
        ("synth allgather --topology ring:16385 -o out.coll", "16384"),
        ("synth allgather --topology switch:1024 -o out.coll", "262144"),
        ("synth alltoall --topology mesh:258 -o out.coll", "65536"),
        ("synth allgather --topology ring:4 --method search --chunks 129 -o out.coll", "128"),
        ("synth allgather --topology torus:8x8 --steps 40 --chunks 2 -o out.coll", "4194304"),
    ] {
        assert_refused(arguments, Contents::None, cause);
    }
}

#[test]
fn programs_that_are_too_large() {
    for (body, cause) in [
        (format!("let x = {}", nested("[", "]", 65)), "64"),
        (format!("let x = 1{}", " + 1".repeat(200)), "256"),
        ("let x = rotate(0..16777217, 1)".into(), "16777216"),
        ("for i in 0..1000000000000 { }".into(), "loops"),
        ("for i in 0..100000 { for j in 0..100000 { output[0] = input[1] } }".into(), "loops"),
        ("lane 256: output[0] = input[1]".into(), "0 to 255"),
    ] {
        for ranks in [4, 4096] {
            assert_refused(&format!("check big.coll --ranks {ranks}"), program(&body), cause);
        }
    }
    for (body, cause) in [
        ("scratch spare[32769]", "134217728"),
        ("for i in 0..20000 { output = reduce(input) }", "134217728"),
        ("for i in 0..20000 { step { output = input } }", "134217728"),
        (
            "for a in all { for b in all { step { for c in all { output[a] = input[b] } } } }",
            "loops",
        ),
    ] {
        assert_refused("check big.coll --ranks 4096", program(body), cause);
    }
    let endless = "fn f(n) { return f(n + 1) }\nalgorithm big: barrier {\nlet x = f(0)\n}";
    assert_refused("check big.coll", Contents::Text(endless.into()), "recursion");

    let folder = tempfile::tempdir().unwrap();
    let import = |number: u32| format!("import \"part{number}.coll\"\n");
    for number in 0..1024 {
        std::fs::write(folder.path().join(format!("part{number}.coll")), "").unwrap();
    }
    let imports = Contents::Text((0..1024).map(import).collect());
    assert_refused_in(folder.path(), "check big.coll", imports, "1024");
}

#[test]
fn msccl_files_that_are_too_large() {
    let right = std::fs::read_to_string("tests/msccl/right.xml").unwrap();
    let blocks = (2..256).map(|id| format!(r#"<tb id="{id}" send="-1" recv="-1" chan="0"/>"#));
    for (old, new, cause) in [
        ("</algo>", nested("<a>", "</a>", 65) + "</algo>", "64"),
        (r#"ngpus="2""#, r#"ngpus="4097""#.into(), "4096"),
        ("</gpu>", blocks.collect::<String>() + "</gpu>", "255"),
        (r#"cnt="1""#, r#"cnt="4194305""#.into(), "4194304"),
    ] {
        assert_refused("check big.xml", Contents::Text(right.replacen(old, &new, 1)), cause);
    }
}

#[test]
fn topologies_that_are_too_large() {
    let repeated = "0 1\n".repeat(2_097_153);
    for (text, cause) in [
        (format!("<system>{}</system>", nested("<a>", "</a>", 33)), "32"),
        (format!("<system>{}</system>", "<a/>".repeat(65537)), "65536"),
        ("0 262144".into(), "262144"),
        (repeated, "4194304"),
        (format!("0 {0}\n1 {0}", "s".repeat(256)), "255"),
    ] {
        assert_refused("topo big.txt", Contents::Text(text), cause);
    }
}

#[test]
fn running_out_of_memory_is_an_error() {
    // The least limit leaves no room for a thread's stack, and the others none for the schedule.
    for limit in ["--data=64000000", "--data=400000000", "--as=1073741824"] {
        let arguments = "check allreduce_ring --ranks 4096 --symmetry false --json".split(' ');
        let output =
            Command::new("prlimit").args([limit, HOCKET]).args(arguments).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.code(), message.lines().count()), (Some(2), 1), "{message}");
        assert!(message.starts_with("error: out of memory") && message.contains("ulimit"));
        let json: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(message.contains(json["error"].as_str().unwrap()));
    }
}
