//! The time to make a large bundle, and for one rank to read its part of a larger one.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use bytesize::ByteSize;
use hocket::{DataType, Error, Hardware, Kind, NicReach, Partition, Rank};
use hocket_plan::Shape;
use hocket_plan::abi::KernelSpec;
use hocket_runtime::{Bundle, Programs, Query};
use itertools::Itertools;
use wait4::Wait4;

const NODES: u32 = 2048;
const RANKS: u32 = 8 * NODES;

/// Starts with no kernel in the cache.
fn make(arguments: &str, path: &Path) {
    let cache = tempfile::tempdir().expect("there is a temporary folder");
    let mut command = Command::new(env!("CARGO_BIN_EXE_hocket"));
    command.arg("bundle").args(arguments.split(' ')).arg("-o").arg(path);
    command.env("HOCKET_CACHE", cache.path()).stdout(Stdio::null());
    let start = Instant::now();
    let outcome = command.spawn().and_then(|mut child| child.wait4()).expect("hocket starts");
    assert!(outcome.status.success(), "hocket bundle {arguments} failed");
    println!(
        "{:6.1} s, {} of memory, a file of {}: {arguments}",
        start.elapsed().as_secs_f64(),
        ByteSize(outcome.rusage.maxrss),
        ByteSize(path.metadata().expect("it was written").len()),
    );
}

/// The milliseconds from opening the file to having a call's table and PTX.
fn read(path: &Path, query: &Query, rank: Rank) -> Result<f64, Error> {
    let start = Instant::now();
    let bundle = Bundle::open(path)?;
    bundle.admit(query.hardware)?;
    let choice = bundle.select(query)?;
    let program = bundle.program(&choice.recipe, rank, None, hocket_plan::Lengths::Even)?;
    let spec = KernelSpec::new(program.shape, query.data_type, query.operator);
    bundle.gpu_kernel(&spec, 90.into())?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

fn read_parts(path: &Path) -> Result<(), Error> {
    // Dealing the ranks out to the nodes in turn makes each of them renumber its part.
    let nodes = Partition::by((0..RANKS).map(|rank| rank % NODES));
    let mut hardware = Hardware::new(Shape { ranks: RANKS, domains: nodes.clone(), nodes }, true);
    (hardware.has_tma, hardware.nic_reach) = (true, NicReach::Windows);
    for bytes in [1 << 12, 1 << 20, 1 << 26, 1 << 32] {
        let query = Query::new(&hardware, Some(Kind::AllReduce), DataType::F32, bytes);
        let mut times = [0, 517, RANKS - 1].into_iter().map(|rank| read(path, &query, Rank(rank)));
        let slowest = times.fold_ok(0.0, f64::max)?;
        println!("{slowest:6.1} ms to read a part of an allreduce of {}", ByteSize(bytes));
    }
    Ok(())
}

/// Runs the steps that are named, or else all: `all-collectives`, `many-ranks` and `parts`.
fn main() -> Result<(), Error> {
    let named = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect_vec();
    let is_wanted = |step: &str| named.is_empty() || named.iter().any(|it| it == step);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    if is_wanted("all-collectives") {
        make("--topology dgx-h100:16", &folder.join("all-collectives.hocket"));
    }
    let path = folder.join("many-ranks.hocket");
    if is_wanted("many-ranks") {
        make(&format!("--topology dgx-h100:{NODES}"), &path);
    }
    if is_wanted("parts") { read_parts(&path) } else { Ok(()) }
}
