//! The collectives of a group share launches, and give the results of separate calls.

use std::time::Duration;

use hocket::{
    Backend, Buffer, Call, Communicator, Config, DataType, Error, Kind, Library, Operation, Rank,
    Transport, Tuning,
};
use hocket_plan::Collective;
use hocket_runtime::Kernels;
use itertools::Itertools;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::support::*;

on_both!(
    random_groups_match_separate_calls,
    so_do_they_on_the_general_kernel,
    calls_that_share_memory_on_one_rank_run_in_order,
    ranks_that_group_differently_fail,
);

const KINDS: [Kind; 6] = [
    Kind::AllReduce,
    Kind::AllGather,
    Kind::ReduceScatter,
    Kind::AllToAll,
    Kind::Broadcast,
    Kind::Reduce,
];

/// Makes a random group of at most `most` calls, first call by call and then as a group, and
/// compares all memory. The sums are of fractions, so the communicator has to be invariant.
pub fn compare(communicator: &mut Communicator, seed: u64, most: usize) -> Result<(), Error> {
    let (shared, ranks) = (&mut SmallRng::seed_from_u64(seed), communicator.ranks());
    let own = &mut SmallRng::seed_from_u64(seed << 8 | u64::from(communicator.rank().0));
    let counts: &[usize] =
        [&[64][..], &[0, 4, 256, 2048], &[1, 3, 333, 5001]].choose(shared).unwrap();
    let mut tuning = forcing(*protocols(communicator).choose(shared).unwrap());
    tuning.blocks = *[None, Some(3)].choose(shared).unwrap();

    // Each call has its collective, and the elements of its input and its output.
    let (mut kind, mut end, mut calls) = (KINDS[seed as usize % KINDS.len()], 0, Vec::new());
    for _ in 0..shared.random_range(most / 2..=most) {
        kind = if shared.random_ratio(1, 100) { *KINDS.choose(shared).unwrap() } else { kind };
        let (collective, count) =
            (Collective::standard(kind, ranks, Rank(1)), counts.choose(shared).unwrap());
        let sides = [collective.input_parts(), collective.output_parts()].map(|parts| {
            let start = end + count % 4 * own.random_range(0..2);
            end = start + count * parts as usize;
            start..end
        });
        let is_in_place = kind == Kind::AllReduce && own.random();
        calls.push((kind, [sides[0].clone(), sides[usize::from(!is_in_place)].clone()]));
    }
    let before = (0..end).map(|_| own.random_range(-1.0..1.0)).collect::<Vec<f32>>();
    let memory = communicator.allocate(DataType::F32, end)?;
    let members = calls.iter().map(|(kind, sides)| {
        let [input, output] = sides.clone().map(|range| Some(memory.slice(range)));
        (Call::new(*kind).root(Rank(1)).tuning(tuning), input, output)
    });

    memory.view().write(&before)?;
    members.clone().try_for_each(|(call, input, output)| communicator.run(&call, input, output))?;
    let expected = memory.view().read::<u8>()?;
    memory.view().write(&before)?;
    communicator
        .group(members.map(|(call, input, output)| Operation::Collective(call, input, output)))?;
    assert!(memory.view().read::<u8>()? == expected, "seed {seed}");
    Ok(())
}

fn compare_on(config: &Config, seeds: std::ops::Range<u64>) {
    let work = |own: &mut Communicator| seeds.clone().try_for_each(|seed| compare(own, seed, 200));
    hocket::on_each_rank(Library::new().communicators(4, config).unwrap(), work).unwrap();
}

fn invariant(backend: Backend) -> Config {
    let mut config = config(backend, Duration::from_secs(60));
    config.invariant = true;
    config
}

fn random_groups_match_separate_calls(backend: Backend) {
    compare_on(&invariant(backend), 0..8);
}

fn so_do_they_on_the_general_kernel(backend: Backend) {
    let mut config = invariant(backend);
    config.kernels = Kernels::General;
    compare_on(&config, 8..26);
    (config.nodes, config.transport) = (Some(2), Some(Transport::Tcp));
    compare_on(&config, 26..32);
}

/// On rank 0, each allreduce reads the result of the one before. The other ranks add ones.
pub fn chain(communicator: &mut Communicator, count: usize) -> Result<(), Error> {
    const CALLS: usize = 7;
    let buffers: Vec<Buffer> =
        (0..=CALLS).map(|_| communicator.allocate(DataType::I32, count)).try_collect()?;
    buffers.iter().try_for_each(|buffer| buffer.view().write(&vec![1; count]))?;
    let (is_chained, mut tuning) = (communicator.rank() == Rank(0), Tuning::default());
    tuning.blocks = Some(4);
    let member = |call: usize| {
        let [input, output] =
            [if is_chained { call } else { 0 }, call + 1].map(|it| buffers[it].view());
        Operation::Collective(Call::new(Kind::AllReduce), Some(input), Some(output))
    };
    communicator.group_with(tuning, "", (0..CALLS).map(member))?;
    let due = 1 + CALLS as i32 * (communicator.ranks() as i32 - 1);
    assert_eq!(buffers[CALLS].view().read::<i32>()?, vec![due; count]);
    Ok(())
}

fn calls_that_share_memory_on_one_rank_run_in_order(backend: Backend) {
    on_ranks(&Library::new(), backend, 3, |own| {
        [5, 100_000].into_iter().try_for_each(|it| chain(own, it))
    });
}

fn ranks_that_group_differently_fail(backend: Backend) {
    let communicators = Library::new().communicators(2, &invariant(backend)).unwrap();
    let outcome = hocket::on_each_rank(communicators, |communicator| {
        let data = communicator.allocate(DataType::F32, 64)?;
        let halves = [0..32, 32..64].map(|range| Some(data.slice(range)));
        let members = halves.map(|it| Operation::Collective(Call::new(Kind::AllReduce), it, it));
        let mut groups = members.chunks(1 + communicator.rank().0 as usize);
        groups.try_for_each(|group| communicator.group(group.iter().copied()))?;
        communicator.synchronize()
    });
    assert!(outcome.as_ref().is_err_and(|it| it.to_string().contains("group")), "{outcome:?}");
}
