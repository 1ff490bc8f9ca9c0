//! The time that synthesis takes, beside that of `hocket synth`, which also verifies the program,
//! and simulates it beside the built-in algorithms unless it is given `--ideal`.

use std::fs::File;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use hocket::{Kind, Rank};
use hocket_plan::Collective;
use hocket_synthesis::{Budget, ExactLimits, Method, Problem, Solution, Verdict};

fn time(kind: Kind, name: &str, flags: &str, solve: impl Fn(&Problem) -> String) {
    let start = Instant::now();
    let topology = hocket_topology::load(name, |path| File::open(path)).expect("it is built in");
    let collective = Collective::standard(kind, topology.ranks(), Rank(0));
    let budget = Budget::new(0, Duration::MAX);
    let outcome = solve(&Problem::new(&topology, collective, budget).expect("it is within limits"));
    let finding = start.elapsed().as_secs_f64();

    let arguments = format!("synth {kind} --topology {name} {flags}");
    let mut command = Command::new(env!("CARGO_BIN_EXE_hocket"));
    command.args(arguments.split_whitespace()).stdout(Stdio::null()).stderr(Stdio::null());
    let start = Instant::now();
    let status = command.status().expect("hocket starts").code();
    assert_eq!(status, Some((outcome == "impossible").into()), "hocket {arguments}");
    let whole = start.elapsed().as_secs_f64();
    println!("{finding:6.2} s, {whole:6.2} s in all  {arguments}: {outcome}");
}

fn describe(solution: &Solution) -> String {
    match solution.method {
        Method::Search { slots } => format!("{slots} slots"),
        _ => format!("{:.2} GB/s, {} chunks", 1e-3 / solution.us_per_byte, solution.chunks()),
    }
}

fn main() {
    for kind in [Kind::AllGather, Kind::AllReduce, Kind::AllToAll] {
        time(kind, "torus:16x16x16", "", |problem| {
            describe(problem.shifts(problem.most_chunks()).last().expect("a torus has shifts"))
        });
    }
    time(Kind::AllGather, "torus:8x8x8", "--method search --chunks 1 --ideal", |problem| {
        describe(&problem.search(1, 1 << 30))
    });
    for name in ["dgx-a100:2", "dgx-a100:16", "mi250:2"] {
        time(Kind::AllGather, name, "--ideal", |problem| {
            describe(&problem.trees(problem.most_chunks()).expect("there is no deadline"))
        });
    }
    time(Kind::AllToAll, "torus:3x3x3", "--method flow --ideal", |problem| {
        describe(problem.flows(problem.most_chunks()).last().expect("there is at least one"))
    });
    for (kind, [chunks, steps, rounds]) in [
        (Kind::AllGather, [6, 3, 7]),
        (Kind::AllGather, [6, 7, 7]),
        (Kind::AllGather, [3, 2, 4]),
        (Kind::Broadcast, [18, 5, 5]),
        (Kind::Broadcast, [8, 3, 3]),
    ] {
        let flags = format!("--chunks {chunks} --steps {steps} --rounds {rounds}");
        time(kind, "dgx-1", &flags, |problem| {
            match problem.exact(ExactLimits { chunks, steps, rounds }).expect("it is within limits")
            {
                Verdict::Found(_) => "found".into(),
                verdict => format!("{verdict:?}").to_lowercase(),
            }
        });
    }
}
