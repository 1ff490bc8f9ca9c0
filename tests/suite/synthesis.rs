//! `hocket synth` reaches the known optima, and what it writes is an ordinary program.

use std::path::Path;
use std::process::{Command, Output};

use hocket::Backend;
use itertools::{Itertools, iproduct};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A folder with some graphs and collectives, in which commands run.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        let petersen =
            (0..5).flat_map(|n| [(n, (n + 1) % 5), (n, n + 5), (n + 5, (n + 2) % 5 + 5)]);
        desk.write("petersen", petersen.map(|(a, b)| format!("{a} {b}")).join("\n"));
        let cliques =
            (0..8).tuple_combinations().filter(|&(a, b)| a / 4 == b / 4 || a + b == 4 && a == 0);
        desk.write("cliques", cliques.map(|(a, b)| format!("{a} {b}")).join("\n"));
        // Its ranks send and receive at different rates, so that a reversed schedule would not fit.
        let mut one_way = (0..8).map(|n| format!("{n} -> {} {}GB/s", (n + 1) % 8, 20 + 10 * n));
        desk.write("one-way", one_way.join("\n") + "\n0 -> 4\n5 -> 2\n6 -> 0 10GB/s");
        desk.write("halo.coll", include_str!("../../examples/halo.coll"));
        desk.write(
            "fan.coll",
            "collective fan: input[2] -> output[3] {
                for r in all {
                    output[[(r + 2) % ranks, (r + 3) % ranks]][0] = input[r][1]
                    output[r][1] = input[r][1]
                }
            }",
        );
        desk
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        std::fs::write(self.0.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn hocket(&self, arguments: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hocket"));
        command.current_dir(self.0.path()).args(arguments.split(' ')).output().unwrap()
    }

    fn json(&self, arguments: &str) -> Value {
        let output = self.hocket(&format!("{arguments} --json"));
        assert!(output.status.success(), "{arguments}: {output:?}");
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// The rate in GB/s that the simulator finds for what is synthesized, and that of the bound.
    fn ideal_rates(&self, collective: &str, topology: &str) -> (f64, f64) {
        let found =
            self.json(&format!("synth {collective} --topology {topology} --ideal -o new.coll"));
        let timed = self.json(&format!("sim new.coll --topology {topology} --size 16GiB --ideal"));
        let [claimed, bound] = ["algbw_gbps", "bound_gbps"].map(|it| found[it].as_f64().unwrap());
        let rate = timed["algbw_gbps"].as_f64().unwrap();
        assert!((rate / claimed - 1.0).abs() < 1e-3, "{collective} on {topology}: {found} {timed}");
        (rate, bound)
    }
}

/// Each graph with its number of ranks, the rate of a link, and the optimal times of allgather and
/// alltoall. The unit of time is the time that one shard takes over one link.
const GRAPHS: [(&str, f64, f64, f64, Option<f64>); 10] = [
    ("ring:8", 8.0, 50.0, 3.5, Some(8.0)),
    ("hypercube:3", 8.0, 50.0, 7.0 / 3.0, Some(4.0)),
    ("hypercube:4", 16.0, 50.0, 3.75, Some(8.0)),
    ("torus:4x4", 16.0, 50.0, 3.75, Some(8.0)),
    ("torus:3x3x3", 27.0, 50.0, 13.0 / 3.0, Some(9.0)),
    ("torus:8x8", 64.0, 50.0, 15.75, None),
    ("petersen", 10.0, 50.0, 3.0, Some(5.0)),
    ("mesh:4x3", 12.0, 50.0, 5.5, Some(12.0)),
    ("dgx-1", 8.0, 25.0, 7.0 / 6.0, Some(8.0 / 3.0)),
    ("cliques", 8.0, 50.0, 4.0, Some(16.0)),
];

#[test]
fn allgathers_reach_the_published_optima() {
    let switched = [
        ("dgx-a100", 2400.0 / 7.0),
        ("dgx-a100:2", 1040.0 / 3.0),
        ("dgx-a100:4", 800.0 / 3.0),
        ("mi250", 2400.0 / 7.0),
        ("mi250:2", 5312.0 / 15.0),
        ("mi250:4", 1024.0 / 3.0),
    ];
    let direct = GRAPHS.map(|(name, ranks, link, shards, _)| (name, ranks * link / shards));
    let desk = Desk::new();
    for (topology, optimum) in direct.into_iter().chain(switched) {
        let (rate, _) = desk.ideal_rates("allgather", topology);
        assert!((rate / optimum - 1.0).abs() < 1e-3, "{topology}: {rate} of {optimum}");
    }
}

#[test]
fn alltoalls_come_near_the_published_optima() {
    let desk = Desk::new();
    for (topology, ranks, link, _, shards) in GRAPHS {
        let Some(shards) = shards else { continue };
        let part = desk.ideal_rates("alltoall", topology).0 / (ranks * link / shards);
        assert!((0.98..=1.0001).contains(&part), "{topology}: {part}");
    }
}

#[test]
fn allgathers_come_near_the_bound_on_random_graphs() {
    let desk = Desk::new();
    for seed in 0..100 {
        let mut random = SmallRng::seed_from_u64(seed);
        let ranks = random.random_range(3..=12);
        // A third are directed, and another third have ranks that meet only in switches.
        let (arrow, switches) = [("->", 0), ("", 0), ("", 2)][seed as usize % 3];
        let mut pairs = (0..ranks).map(|rank| (rank, (rank + 1) % ranks)).collect_vec();
        let mut any = || random.random_range(0..ranks);
        pairs.extend((0..2 * ranks).map(|_| (any(), any())));
        let ends = |(a, b): (u32, u32)| match (switches, arrow) {
            (0, "->") => (a != b).then(|| format!("{a} -> {b}")),
            (0, _) => (a != b).then(|| format!("{} {}", a.min(b), a.max(b))),
            _ => Some(format!("{a} switch{}", a % switches)),
        };
        let trunk = (switches > 0).then(|| "switch0 switch1".into());
        let links = pairs.into_iter().filter_map(ends).chain(trunk).unique();
        let mut links = links.map(|ends| format!("{ends} {}GB/s", random.random_range(5..=400)));
        desk.write("graph", links.join("\n"));
        let (rate, bound) = desk.ideal_rates("allgather", "graph");
        assert!(rate >= 0.98 * bound, "seed {seed}: {rate} of {bound} on\n{}", desk.read("graph"));
    }
}

#[test]
fn alltoalls_and_the_flow_bound_meet_on_irregular_graphs() {
    let desk = Desk::new();
    for ranks in 13..=16 {
        let link = |n: u32, to: u32| format!("{n} {} {}GB/s", to % ranks, 25 << ((n * n + to) % 4));
        let ring = (0..ranks).map(|n| link(n, n + 1));
        let chords = (0..ranks / 2).map(|n| link(n, n + 2 + n * n % 5));
        desk.write("graph", ring.chain(chords).join("\n"));
        let (rate, bound) = desk.ideal_rates("alltoall", "graph");
        assert!((0.96..=1.0).contains(&(rate / bound)), "{ranks} ranks: {rate} of {bound}");
    }
}

#[test]
fn every_collective_comes_near_its_bound_where_links_go_one_way() {
    let desk = Desk::new();
    for collective in ["allgather", "reduce_scatter", "broadcast", "reduce", "gather", "scatter"] {
        let (rate, bound) = desk.ideal_rates(collective, "one-way");
        assert!(rate >= 0.98 * bound, "{collective}: {rate} of {bound}");
    }
    let (rate, bound) = desk.ideal_rates("allreduce", "dgx-1");
    assert!((rate / bound - 1.0).abs() < 1e-3 && (bound - 25.0 * 24.0 / 7.0).abs() < 1e-9);
}

#[test]
fn a_limit_on_chunks_says_what_it_costs() {
    let desk = Desk::new();
    let found = desk.json("synth allgather --topology dgx-a100:2 --chunks 1");
    let cost = 1.0 - (2400.0 / 7.0) / (1040.0 / 3.0);
    assert!((found["cost_of_chunks"].as_f64().unwrap() - cost).abs() < 1e-9, "{found}");
    let found = desk.json("synth allgather --topology mi250:2 --chunks 1 --ideal");
    assert!((found["algbw_gbps"].as_f64().unwrap() - 320.0).abs() < 1e-9, "{found}");
}

#[test]
fn the_search_takes_the_fewest_slots() {
    let desk = Desk::new();
    for (topology, chunks, slots) in
        [("mesh:4x3", 3, 17), ("mesh:8x8", 1, 32), ("torus:8x8", 1, 16), ("torus:4x4x4", 1, 11)]
    {
        let flags = format!("--topology {topology} --method search --chunks {chunks}");
        assert_eq!(desk.json(&format!("synth allgather {flags}"))["slots"], slots, "{topology}");
    }
}

#[test]
fn a_size_chooses_between_steps_and_rate() {
    let desk = Desk::new();
    assert!(desk.json("synth allgather --topology one-way --size 1MiB")["time_us"].is_f64());
    let [small, large] = ["1KiB", "1GiB"].map(|size| {
        desk.json(&format!("synth allgather --topology cliques --size {size} --chunks 8"))
    });
    assert_eq!((&small["method"], &small["steps"]), (&json!("search"), &json!(3)));
    assert!(large["of_bound"].as_f64().unwrap() > 0.99, "{large}");
}

#[test]
fn shifted_paths_reach_the_bound_and_compile_as_one_rank() {
    let desk = Desk::new();
    let collectives = ["allgather", "reduce_scatter", "allreduce", "alltoall"];
    for (collective, topology) in iproduct!(collectives, ["torus:4x6", "hypercube:5", "ring:19"]) {
        let flags = format!("--topology {topology}");
        let found = desk.json(&format!("synth {collective} {flags} --method shifts -o new.coll"));
        assert!(found["of_bound"].as_f64().unwrap() > 0.95, "{found}");
        let checked = desk.hocket(&format!("check new.coll {flags}")).stdout;
        assert!(String::from_utf8(checked).unwrap().contains("ranks compiled: 1\n"), "{found}");
    }
}

#[test]
fn the_program_is_never_much_slower_than_the_best_built_in_algorithm() {
    let desk = Desk::new();
    let mut methods = Vec::new();
    let collectives = ["allgather", "allreduce", "broadcast --root 3"];
    for (collective, topology) in iproduct!(collectives, ["dgx-a100:2", "torus:3x4"]) {
        for size in ["64KiB", "1GiB"] {
            let found =
                desk.json(&format!("synth {collective} --topology {topology} --size {size}"));
            let [own, built_in] = [&found, &found["built_in"]].map(|it| it["time_us"].as_f64());
            assert!(own.unwrap() <= 1.02 * built_in.unwrap(), "{found}");
            methods.push(found["method"] == "built-in");
        }
    }
    assert!(methods.contains(&true) && methods.contains(&false));
}

#[test]
fn the_exact_search_agrees_with_sccl_on_a_dgx_1() {
    let desk = Desk::new();
    let cases: [(_, &[_], &[_]); 4] = [
        (
            "allgather",
            &[
                [1, 2, 2],
                [2, 2, 3],
                [2, 3, 3],
                [3, 4, 4],
                [6, 3, 7],
                [4, 5, 5],
                [5, 6, 6],
                [6, 7, 7],
            ],
            &[[1, 1, 1], [2, 2, 2], [3, 2, 4]],
        ),
        (
            "broadcast",
            &[[2, 2, 2], [6, 3, 3], [7, 3, 3], [12, 4, 4], [18, 5, 5]],
            &[[3, 2, 2], [8, 3, 3]],
        ),
        ("gather", &[[1, 2, 2], [2, 2, 3], [6, 3, 7]], &[]),
        ("alltoall", &[[1, 2, 3], [1, 3, 3], [3, 2, 8]], &[[1, 2, 2]]),
    ];
    for (collective, possible, impossible) in cases {
        for case @ [chunks, steps, rounds] in possible.iter().chain(impossible) {
            let output = desk.hocket(&format!(
                "synth {collective} --topology dgx-1 --chunks {chunks} --steps {steps} \
                 --rounds {rounds} --time-limit 600 --json"
            ));
            let found: Value = serde_json::from_slice(&output.stdout).unwrap();
            let expected = if possible.contains(case) { ("found", 0) } else { ("impossible", 1) };
            let outcome = (found["outcome"].as_str().unwrap(), output.status.code().unwrap());
            assert_eq!(outcome, expected, "{collective} {case:?}");
            assert!(found["steps"].as_u64().is_none_or(|taken| taken <= *steps));
        }
    }
}

#[test]
fn the_frontier_ends_at_the_bound() {
    let found = Desk::new().json("synth allgather --topology switch:8 --frontier");
    assert_eq!(
        found["frontier"],
        json!([{ "chunks": 1, "steps": 1, "rounds": 7, "proved": true }])
    );
    let found = Desk::new().json("synth allgather --topology ring:4 --frontier");
    assert_eq!(
        found["frontier"],
        json!([{ "chunks": 2, "steps": 2, "rounds": 3, "proved": true }])
    );
}

#[test]
fn switches_side_by_side_are_used_in_full() {
    let desk = Desk::new();
    desk.write("pair", "0 a 100GB/s\n1 a 100GB/s\n0 b 70GB/s\n1 b 70GB/s");
    assert_eq!(desk.json("synth allgather --topology pair --steps 1")["outcome"], "found");
    let leaves = (0..9).map(|rank| format!("{rank} leaf{} 300GB/s", rank % 3));
    let up = [(40, 19), (8, 36), (54, 100)].into_iter().enumerate();
    let up = up.map(|(leaf, (a, b))| format!("leaf{leaf} a {a}GB/s\nleaf{leaf} b {b}GB/s"));
    desk.write("spines", leaves.chain(up).join("\n"));
    let (rate, bound) = desk.ideal_rates("allgather", "spines");
    assert!(rate >= 0.97 * bound, "{rate} of {bound}");
}

#[test]
fn a_crawling_link_does_not_slow_the_search() {
    let desk = Desk::new();
    desk.write("graph", "0 1 1MB/s\n1 2 100TB/s\n0 s 100TB/s\n1 s 100TB/s");
    let found = desk.json("synth allgather --topology graph --method search --chunks 1");
    assert!(found["slots"].as_u64().unwrap() < 10_000, "{found}");
}

#[test]
fn a_collective_may_have_the_name_of_a_function() {
    let desk = Desk::new();
    for name in ["carry", "len", "allgather"] {
        let text = format!("collective {name}: input[1] -> output[1] {{ output[2] = input[0] }}");
        desk.write("own.coll", text);
        assert_eq!(desk.json("synth own.coll --topology ring:5")["outcome"], "found");
    }
}

#[test]
fn a_time_limit_gives_the_best_so_far_or_says_that_nothing_is_known() {
    let desk = Desk::new();
    for collective in ["allgather", "alltoall"] {
        let found = desk.json(&format!("synth {collective} --topology torus:4x4 --time-limit 0"));
        assert_eq!(found["cut_short"], true);
    }
    let output = desk.hocket("synth allgather --topology dgx-1 --steps 2 --time-limit 0");
    assert_eq!(output.status.code(), Some(3));
    assert!(String::from_utf8_lossy(&output.stderr).contains("timed out"));
}

#[test]
fn a_seed_decides_the_program() {
    let desk = Desk::new();
    for method in ["trees", "search", "flow"].map(|it| format!("--method {it}")) {
        let flags = format!("allgather {method}");
        let [first, again, other] = [1, 1, 2].map(|seed| {
            desk.json(&format!("synth {flags} --topology hypercube:3 --seed {seed} -o new.coll"));
            desk.read("new.coll")
        });
        assert_eq!(first, again, "{flags}");
        assert_ne!(first, other, "{flags}");
    }
}

#[test]
fn refusals_name_their_cause_and_write_nothing() {
    let desk = Desk::new();
    desk.write("split", "0 1\n2 3\n3 4");
    desk.write(
        "sum.coll",
        "collective sum: input[1] -> output[1] { output[0] = reduce(input[all]) }",
    );
    for (arguments, cause) in [
        ("allgather --topology split", "ranks 2-4"),
        ("barrier --topology ring:4", "moves no data"),
        ("allgater --topology ring:4", "neither a .coll file nor one of"),
        ("sum.coll --topology ring:4", "reduces into output[0][0]"),
        ("broadcast --topology ring:4 --root 4", "rank 4 is not one of"),
        ("alltoall --topology ring:4 --method trees", "`flow` is the method"),
        ("alltoall --topology ring:4 --chunks 500", "at most 128"),
        ("allgather --topology ring:4 --steps 3 --rounds 2", "a round for each"),
        ("allgather --topology ring:4 --steps 9 --rounds 4000000000", "more than 10000 ways"),
        (
            "allgather --topology dgx-a100:4 --steps 4 --chunks 2 --rounds 60",
            "the exact search takes at most",
        ),
        ("allgather --topology mesh:2000", "at most 1024 ranks"),
        ("allgather --topology ring:2000 --method trees", "at most 1024 ranks"),
        ("allgather --topology mesh:3x3 --method shifts", "looks the same from every rank"),
    ] {
        let output = desk.hocket(&format!("synth {arguments} -o new.coll"));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && message.contains(cause), "{output:?}");
    }
    assert!(!desk.0.path().join("new.coll").exists());
}

#[test]
fn any_file_name_gives_a_name_in_the_language() {
    let desk = Desk::new();
    for (file, name) in [("allgather", "allgather_synthesized"), ("9}\n\"é", "allgather_9")] {
        let found = desk.json(&format!("synth allgather --topology ring:3 -o {file}.coll"));
        assert_eq!(found["algorithm"], name);
        assert!(desk.0.path().join(Path::new(file).with_extension("coll")).exists());
    }
}

#[test]
fn a_program_for_one_root_can_be_bundled() {
    let desk = Desk::new();
    desk.json("synth broadcast --topology ring:4 --root 2 -o new.coll");
    desk.json(
        "bundle new.coll --topology ring:4 --collective barrier --capability 90 -o new.hocket",
    );
    assert!(desk.json("bundle --list new.hocket").to_string().contains("broadcast_new"));
}

crate::support::on_both!(synthesized_algorithms_run);

fn synthesized_algorithms_run(backend: Backend) {
    let desk = Desk::new();
    let shared =
        ["allgather", "reduce_scatter", "allreduce", "broadcast --root 3", "reduce --root 5"];
    let others = ["alltoall", "gather --root 1", "scatter", "halo.coll --set width=2", "fan.coll"];
    let packed = iproduct!(shared.into_iter().chain(others), ["--topology one-way --chunks 3"]);
    let searched = iproduct!(shared, ["--topology cliques --method search --chunks 2"]);
    let solved = iproduct!(["allreduce", "alltoall", "fan.coll"], ["--topology dgx-1 --steps 3"]);
    for (collective, flags) in packed.chain(searched).chain(solved) {
        desk.json(&format!("synth {collective} {flags} -o new.coll"));
        let topology = flags.split(' ').take(2).join(" ");
        let root = collective.find(" --root").map_or("", |at| &collective[at..]);
        let run = format!("run new.coll {topology}{root} --size 100000 --backend {backend}");
        assert_eq!(desk.json(&run)["wrong"], 0, "{collective} {flags}");
    }
}
