//! The time and memory of checking and choosing for clusters of up to 102,400 GPUs.

mod timing;

use std::fs::File;
use std::sync::Arc;
use std::time::Instant;

use bytesize::ByteSize;
use hocket::{Algorithm, DataType, Error, Kind, Library, Rank, Target, Topology};
use hocket_engine::selection::Verdict;
use hocket_runtime::Query;
use hocket_tuner::SimulatedMachine;
use itertools::{Itertools, iproduct};
use timing::time;

const CHECKED: [&str; 5] = [
    "allreduce_ring",
    "allreduce_rings",
    "allreduce_hierarchical",
    "allgather_pat",
    "alltoall_two_step",
];
const KINDS: [Kind; 4] = [Kind::AllReduce, Kind::AllGather, Kind::ReduceScatter, Kind::AllToAll];

fn cluster(nodes: u32) -> Arc<Topology> {
    let topology = hocket_topology::load(&format!("dgx-h100:{nodes}"), |path| File::open(path));
    Arc::new(topology.expect("it is a preset"))
}

/// Checks renamed copies of built-in algorithms, so that nothing can depend on their being built
/// in.
fn check() -> Result<(), Error> {
    let folder = tempfile::tempdir().expect("there is a temporary folder");
    let library = hocket_algorithms::files().map(|(_, text)| text).join("\n");
    let kinds = ["allreduce_", "allgather_", "alltoall_", "reduce_scatter_"];
    let renamed = kinds.iter().fold(library, |text, it| text.replace(it, &format!("{it}own_")));
    let path = folder.path().join("own.coll");
    std::fs::write(&path, renamed).expect("the folder is writable");
    for name in CHECKED {
        let own = format!("{}:{}", path.display(), name.replacen('_', "_own_", 1));
        let on = |nodes| time("check", &format!("{own} --topology dgx-h100:{nodes}"));
        let (tenth, whole) = (on(1280), on(12800));
        println!("ten times the ranks take {:.1} times as long", whole / tenth);
    }
    time("check", "benches/pipeline.coll --topology dgx-h100:2048");
    let (target, start) = (cluster(128).target(), Instant::now());
    let is_untyped = |it: &Algorithm| !it.is_typed(&Target::new(4)).expect("it suits 4 ranks");
    let count = Algorithm::built_in()
        .filter(is_untyped)
        .map(|it| it.compile(&target))
        .fold_ok(0, |sum, _| sum + 1)?;
    println!(
        "{:6.2} s for all {count} built-in algorithms without types on 1,024 ranks",
        seconds_since(start)
    );
    Ok(())
}

fn seconds_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64()
}

/// Times what a rank's first call does before it needs a kernel: it chooses, compiles and encodes.
fn first_calls() -> Result<(), Error> {
    for (nodes, kind) in iproduct!([16, 2048], KINDS) {
        let machine = SimulatedMachine::new(cluster(nodes));
        let first_call = |bytes: u64| {
            let (start, programs) = (Instant::now(), Library::new().programs());
            let query = Query::new(machine.hardware(), Some(kind), DataType::F32, bytes);
            programs.program(
                &programs.select(&query)?.recipe,
                Rank(5),
                None,
                hocket_plan::Lengths::Even,
            )?;
            Ok::<_, Error>(format!("{:.2} s at {}", seconds_since(start), ByteSize(bytes)))
        };
        let times: Vec<_> =
            [1 << 17, 1 << 23, 1 << 30].map(first_call).into_iter().try_collect()?;
        println!("a first {kind} on {} ranks takes {}", 8 * nodes, times.join(", "));
    }
    Ok(())
}

/// Compares the simulated time of the default choice for 1 GiB with the bound and the best
/// candidate.
fn defaults() -> Result<(), Error> {
    for (nodes, kind) in iproduct!([16, 24, 32, 64, 128], KINDS) {
        let (machine, bytes) = (SimulatedMachine::new(cluster(nodes)), 1 << 30);
        let query = Query::new(machine.hardware(), Some(kind), DataType::F32, bytes);
        let candidates = Library::new().without_files().explain(&query)?.0;
        let times = candidates.iter().filter_map(|candidate| match candidate.verdict {
            Verdict::Simulated(estimate, _) => Some(estimate.time_us),
            _ => None,
        });
        let times = times.collect_vec();
        let (own, best) = (times[0], times.into_iter().fold(f64::INFINITY, f64::min));
        let bound = machine.topology().bandwidth_bound(kind, Rank(0)).expect("it moves data");
        println!(
            "{} on {nodes} nodes: {own:.0} us, {:.1}% of the bound, {:.3} times the best candidate",
            candidates[0].choice.recipe.algorithm,
            100.0 * bound.time_us(bytes) / own,
            own / best,
        );
    }
    Ok(())
}

fn main() -> Result<(), Error> {
    check().and_then(|()| first_calls()).and_then(|()| defaults())
}
