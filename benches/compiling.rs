//! The time and memory of checking, simulating and choosing, for large machines and long programs.

mod timing;

use hocket::{Algorithm, DataType, Operator, Rank, Target};
use hocket_kernels::Processor;
use hocket_plan::abi::{KernelSpec, RankProgram};
use itertools::Itertools;
use timing::time;

const MACHINES: [&str; 4] = [
    "allreduce_ring --ranks 128",
    "alltoall_two_step --ranks 256 --nodes 32",
    "allreduce_ring --ranks 1024",
    "allreduce_hierarchical --ranks 4096 --nodes 512",
];

fn ring_kernels(ranks: u32) -> Result<(), hocket::Error> {
    let ring = Algorithm::load("allreduce_ring")?.compile(&Target::new(ranks))?;
    let shape = |rank| RankProgram::new(&ring, Rank(rank)).expect("its moves are narrow").shape;
    let bytes = |shape| {
        let spec = KernelSpec::new(shape, DataType::F32, Operator::Sum);
        hocket_kernels::code(&spec, Processor::Gpu(90.into())).expect("LLVM compiles it").len()
    };
    let sizes = (0..ranks).map(shape).unique().map(bytes).collect_vec();
    println!("the distinct kernels of a ring of {ranks} ranks have {sizes:?} bytes of PTX");
    Ok(())
}

fn main() -> Result<(), hocket::Error> {
    for arguments in MACHINES {
        time("check", arguments);
    }
    time("sim", "allreduce_hierarchical --topology dgx-h100:128 --size 1GiB");
    for nodes in [1, 16, 128] {
        time("explain", &format!("allreduce --topology dgx-h100:{nodes} --size 1GiB"));
    }
    for name in ["wide", "deep"] {
        let check =
            |n| time("check", &format!("benches/growing.coll:{name} --ranks 64 --set n={n}"));
        let (few, many) = (check(10), check(100));
        println!("ten times the operations take {:.1} times as long", many / few);
    }
    ring_kernels(16).and_then(|()| ring_kernels(1024))
}
