//! The general kernel can replace any specialised kernel, and gives the same results.

use std::time::Duration;

use hocket::{
    Backend, Call, Communicator, DataType, Error, Library, Operator, Protocol, Rank, Transport,
};
use hocket_engine::trial::Trial;
use hocket_runtime::Kernels;
use itertools::{Itertools, iproduct};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use strum::VariantArray;

use crate::support::*;

on_both!(it_runs_every_algorithm, it_gives_the_bits_of_the_specialised_ones);

fn it_runs_every_algorithm(backend: Backend) {
    let run_all = |communicator: &mut Communicator| {
        let mut operators = Operator::VARIANTS.iter().copied().cycle();
        let mut types = DataType::VARIANTS.iter().copied().cycle();
        let algorithms = crate::support::untyped_algorithms().collect_vec();
        for (algorithm, &protocol) in iproduct!(&algorithms, protocols(communicator)) {
            let (data_type, operator) = (types.next().unwrap(), operators.next().unwrap());
            let operator = algorithm.kind().map_or(Operator::Sum, |_| operator);
            let call = Call::algorithm(algorithm.name()).root(Rank(1)).tuning(forcing(protocol));
            for (count, is_registered) in [(0, false), (1024, true), (5003, false)] {
                let buffers = buffers(communicator, is_registered, data_type, 1 << 15)?;
                let trial = trial(algorithm, 4, Rank(1), data_type, count);
                check(
                    communicator,
                    call,
                    &Trial { operator, offset: count % 2, ..trial },
                    &buffers,
                )?;
            }
        }
        Ok(())
    };
    for nodes in [1, 2] {
        let mut config = config(backend, Duration::from_secs(60));
        (config.nodes, config.transport) = (Some(nodes), (nodes > 1).then_some(Transport::Tcp));
        config.kernels = Kernels::General;
        hocket::on_each_rank(Library::new().communicators(4, &config).unwrap(), run_all).unwrap();
    }
}

/// Random bit patterns, except for numbers so large that reducing them could give a NaN.
fn noise(data_type: DataType, len: usize, rank: Rank) -> Vec<u8> {
    let (mut random, width) = (SmallRng::seed_from_u64(rank.0.into()), data_type.bytes());
    let mask =
        |at: usize| if data_type.is_float() && at % width == width - 1 { 0xbf } else { 0xff };
    (0..len * width).map(|at| random.random::<u8>() & mask(at)).collect()
}

fn it_gives_the_bits_of_the_specialised_ones(backend: Backend) {
    let forms = [
        ("allreduce_direct", Protocol::Packets),
        ("allreduce_ring", Protocol::Bulk),
        ("allreduce_one_shot", Protocol::Bulk),
    ];
    let operators = [Operator::Sum, Operator::Avg, Operator::Prod, Operator::Avg, Operator::Max];
    let cases = iproduct!(DataType::VARIANTS, 0..2_usize)
        .zip(forms.iter().cycle().zip(operators.iter().cycle()));
    let cases = cases.collect_vec();
    let results = |communicator: &mut Communicator| {
        let one = |&((&data_type, round), (&(name, protocol), &operator))| -> Result<_, Error> {
            let buffer = communicator.allocate(data_type, 4096 + round)?;
            buffer.view().write(&noise(data_type, 4096 + round, communicator.rank()))?;
            let call = Call::algorithm(name).operator(operator).tuning(forcing(protocol));
            // A GPU loads the specialised kernel only while no rank has a call running.
            communicator.choice(&call, Some(buffer.view()), Some(buffer.view()))?;
            communicator.host_group().allgather("compile", &())?;
            communicator.synchronize()?;
            communicator.host_group().allgather("load", &())?;
            communicator.run(&call, Some(buffer.view()), Some(buffer.view()))?;
            buffer.view().read::<u8>()
        };
        cases.iter().map(one).collect::<Result<Vec<_>, _>>()
    };
    let [general, specialised] = [Kernels::General, Kernels::Wait].map(|kernels| {
        let mut config = config(backend, Duration::from_secs(60));
        config.kernels = kernels;
        hocket::on_each_rank(Library::new().communicators(5, &config).unwrap(), results).unwrap()
    });
    for (general, specialised) in general.iter().zip(&specialised) {
        for ((general, specialised), case) in general.iter().zip(specialised).zip(&cases) {
            assert!(general == specialised, "{case:?}");
        }
    }
}
