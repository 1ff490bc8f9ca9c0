//! `hocket sim` and `hocket calibrate`, as a script sees them.

use std::path::Path;
use std::process::{Command, Output};

use hocket_testing::required_variable;
use serde_json::Value;

fn hocket(folder: &Path, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hocket"));
    command.current_dir(folder).args(arguments.split(' ')).output().unwrap()
}

pub fn json(folder: &Path, arguments: &str) -> Value {
    let output = hocket(folder, &format!("{arguments} --json"));
    assert!(output.status.success(), "{arguments}: {output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn sim(arguments: &str) -> Value {
    json(Path::new("."), &format!("sim {arguments}"))
}

fn time(row: &Value) -> f64 {
    row["time_us"].as_f64().unwrap()
}

fn over_bound(row: &Value) -> f64 {
    time(row) / row["bound_us"].as_f64().unwrap()
}

#[test]
fn ideal_times_are_those_worked_out_by_hand() {
    let gib = f64::from(1 << 30);
    for (arguments, sizes, rate) in [
        ("allreduce_ring --topology dgx-h100", 14.0 / 8.0, 450e3),
        ("allgather_ring --topology ring:8", 7.0 / 8.0, 50e3),
        ("broadcast_chain --topology dgx-a100", 1.0, 300e3),
        ("broadcast_binomial --topology dgx-a100", 3.0, 300e3),
        // Each rank's part goes to the 8 ranks of the other node through its one NIC.
        ("alltoall_direct --topology dgx-h100:2", 0.5, 50e3),
        // A rank feeds the switch all its input, and its share of the result.
        ("allreduce_nvls --topology dgx-h100 --buffers registered", 9.0 / 8.0, 450e3),
    ] {
        let row = sim(&format!("{arguments} --size 1GiB --ideal"));
        assert!((time(&row) / (sizes * gib / rate) - 1.0).abs() < 0.001, "{row}");
    }
}

#[test]
fn a_packing_of_trees_over_unequal_links_meets_the_cut_bound() {
    let folder = tempfile::tempdir().unwrap();
    let links = (0..5).map(|at| format!("{at} {} 30GB/s", (at + 1) % 5));
    let chords = (0..5).map(|at| format!("{at} {} 10GB/s", (at + 2) % 5));
    let edges: Vec<String> = links.chain(chords).collect();
    std::fs::write(folder.path().join("star.txt"), edges.join("\n")).unwrap();
    let trees = "algorithm trees: allgather(chunks = 8) {
        for r in all {
            for (k, stride) in enumerate([1, 1, 1, -1, -1, -1, 2, -2]) {
                output[r][8 * r + k] = input[r][k]
                for (from, to) in pairs([(r + hop * stride) % ranks for hop in all]) {
                    output[to][8 * r + k] = output[from][8 * r + k]
                }
            }
        }
    }";
    std::fs::write(folder.path().join("trees.coll"), trees).unwrap();
    let row = json(folder.path(), "sim trees.coll --topology star.txt --size 16GiB --ideal");
    assert!((1.0..1.001).contains(&over_bound(&row)), "{row}");
}

#[test]
fn nothing_beats_the_bound() {
    let names = "allreduce_ring,allreduce_direct,allreduce_nvls,allreduce_nvls_tree,\
                 allreduce_hierarchical,allgather_ring,allgather_nvls,reduce_scatter_nvls,\
                 alltoall_direct,broadcast_chain,reduce_binomial,gather_direct";
    for topology in ["dgx-h100", "aws-p4d:2", "mi300x"] {
        for flags in ["--ideal", "--ideal --buffers registered", "--protocol packets"] {
            let sizes = "--size 1,1000,1MiB,16GiB";
            let rows = sim(&format!("{names} --topology {topology} {sizes} {flags}"));
            for row in rows["rows"].as_array().unwrap() {
                assert!(over_bound(row) >= 1.0, "{topology} {flags}: {row}");
            }
        }
    }
}

#[test]
fn flags_save_latency_and_cost_bandwidth_and_tiles_fill_a_chain() {
    let ring = |flags: &str| time(&sim(&format!("allreduce_ring --topology dgx-h100 {flags}")));
    assert!(ring("--size 1KiB --protocol packets") < 0.7 * ring("--size 1KiB"));
    assert!(ring("--size 1GiB --protocol packets") > 1.9 * ring("--size 1GiB"));
    let chain = "broadcast_chain --topology dgx-h100 --size 64MiB --buffers registered";
    assert!(time(&sim(&format!("{chain} --slice 1GiB"))) > 2.0 * time(&sim(chain)));
}

#[test]
fn a_sweep_is_written_as_a_table_or_a_plot() {
    let folder = tempfile::tempdir().unwrap();
    let read = |name: &str| {
        json(folder.path(), &format!("sim allreduce_ring,allreduce_direct -o {name}"));
        std::fs::read_to_string(folder.path().join(name)).unwrap()
    };
    let table = read("times.csv");
    assert!(table.starts_with("algorithm,ranks,bytes,time_us,") && table.lines().count() == 27);
    let plot = read("times.svg");
    assert!(["<svg", "allreduce_direct", "lower bound"].iter().all(|it| plot.contains(it)));
    for (flags, cause) in [("-o times.png", "neither a .csv"), ("--size 0", "at least one byte")] {
        let output = hocket(folder.path(), &format!("sim allreduce_ring {flags}"));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && message.contains(cause), "{output:?}");
    }
}

#[test]
fn published_tables_are_matched_within_a_tenth() {
    let corpus = required_variable("HOCKET_CORPUS");
    let errors = json(&corpus, "calibrate nccl-tests");
    for errors in [&errors["fitted"], &errors["left_out"]] {
        assert!(errors["count"].as_u64() > Some(100), "{errors}");
        assert!(errors["median"].as_f64().unwrap() < 0.1, "{errors}");
    }
}

#[test]
fn the_default_choice_keeps_up_with_a_published_table() {
    let (tables, folder) =
        (required_variable("HOCKET_CORPUS").join("nccl-tests"), tempfile::tempdir().unwrap());
    let index = std::fs::read_to_string(tables.join("index.tsv")).unwrap();
    let mut lines = index.lines();
    let (heading, line) =
        (lines.next().unwrap(), lines.find(|it| it.contains("all_reduce")).unwrap());
    let file = line.split('\t').next().unwrap();
    std::fs::copy(tables.join(file), folder.path().join(file)).unwrap();
    std::fs::write(folder.path().join("index.tsv"), format!("{heading}\n{line}\n")).unwrap();
    let rows = json(folder.path(), "compare .")["rows"].as_array().unwrap().clone();
    assert!(!rows.is_empty());
    for row in rows {
        let speedup = |field: &str| row[field].as_f64().unwrap() / time(&row);
        assert!(speedup("published_us") > 0.9 && speedup("nccl_schedule_us") > 0.99, "{row}");
    }
}

#[test]
fn overlapping_phases_hide_the_copies_of_plain_buffers() {
    for (algorithm, topology) in [
        ("allreduce_nvls", "dgx-h100"),
        ("allreduce_hierarchical", "dgx-h100:2"),
        ("allgather_hierarchical", "aws-p5:8"),
        ("reduce_scatter_hierarchical", "dgx-h100:16"),
        ("alltoall_two_step", "dgx-h100:16"),
    ] {
        let with =
            |flags| time(&sim(&format!("{algorithm} --topology {topology} --size 1GiB {flags}")));
        let (plain, registered) = (with("--buffers plain"), with("--buffers registered"));
        assert!(
            plain < 1.15 * registered,
            "{algorithm} takes {plain} us, and {registered} if registered"
        );
    }
}

#[test]
fn the_bottleneck_of_a_short_call_is_latency() {
    let limit = |size| {
        sim(&format!("allreduce_ring --topology dgx-h100 --size {size}"))["bottleneck"].to_string()
    };
    assert!(limit("1KiB").contains("latency") && limit("1GiB").contains("nvlink"));
}

#[test]
fn a_send_fills_its_link_however_many_the_ranks_are() {
    for ranks in [8, 72] {
        let row = sim(&format!("send_receive --ranks {ranks} --size 256MiB"));
        assert!(row["algbw_gbps"].as_f64().unwrap() > 300.0, "{row}");
        assert_eq!(
            (row["blocks"].as_u64(), row["slice_bytes"].as_u64()),
            (Some(16), Some(256 << 10))
        );
    }
}
