//! Random groups of sends, receives and collectives. Every program that completes under NCCL's
//! rules must complete here.
//!
//! Under those rules, a group ends when all its operations have ended. An operation can end once it
//! is in the current group of each rank that takes part in it. If a program completes, its
//! operations can be listed in the order in which they end. The test therefore generates programs
//! from one such list of events. Each rank cuts its own events into groups at random points, and
//! orders the channels within a group at random. A group has at most one collective, because ranks
//! have to group their collectives alike.

use std::time::Duration;

use hocket::{
    Backend, Call, Communicator, Config, DataType, Error, Kind, Library, Operation, Rank,
    Transport, Tuning,
};
use hocket_plan::abi::ChannelBudget;
use itertools::Itertools;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::support::*;

on_both!(
    random_groups_complete_on_one_node,
    random_groups_complete_on_two_nodes,
    random_groups_complete_when_the_pool_is_scarce_or_exhausted,
);

const RANKS: u32 = 4;
/// The number of elements in an allreduce.
const TERMS: usize = 3000;

#[derive(Clone, Copy, Debug)]
enum Event {
    Message { from: u32, to: u32, bytes: usize },
    AllReduce,
}

fn events(random: &mut SmallRng) -> Vec<Event> {
    // The longest lists do not fit in one launch's parameters.
    let (count, lengths): (_, &[usize]) = match random.random_ratio(1, 5) {
        true => (400, &[0, 1, 16, 999, 40_000]),
        false => (random.random_range(1..24), &[0, 1, 64, 5001, 65_536, 300_001, 1 << 20]),
    };
    let event = |_| match random.random_ratio(1, 12) {
        true => Event::AllReduce,
        false => Event::Message {
            from: random.random_range(0..RANKS),
            to: random.random_range(0..RANKS),
            bytes: *lengths.choose(random).unwrap(),
        },
    };
    (0..count).map(event).collect()
}

fn contents(event: usize, bytes: usize) -> Vec<u8> {
    (0..bytes).map(|at| (at % 251 + at / 4096 + 7 * event) as u8).collect()
}

/// Runs a rank's part of the program with this seed, and checks all that it received.
fn run(communicator: &mut Communicator, seed: u64) -> Result<(), Error> {
    let (me, mut shared) = (communicator.rank().0, SmallRng::seed_from_u64(seed));
    let (events, mut tuning) = (events(&mut shared), Tuning::default());
    tuning.max_blocks = *[Some(1), Some(2), Some(3), Some(8), None].choose(&mut shared).unwrap();
    let mut random = SmallRng::seed_from_u64(seed * 100 + u64::from(me));

    // Each event of this rank, with what it reads and what it writes.
    let mut own = Vec::new();
    for (number, &event) in events.iter().enumerate() {
        let (data_type, len) = match event {
            Event::Message { from, to, bytes } if [from, to].contains(&me) => (DataType::U8, bytes),
            Event::Message { .. } => continue,
            Event::AllReduce => (DataType::I32, TERMS),
        };
        let [input, output] = [(); 2].map(|()| communicator.allocate(data_type, len).unwrap());
        match event {
            Event::Message { .. } => input.view().write(&contents(number, len))?,
            Event::AllReduce => input.view().write(&[number as i32 + me as i32; TERMS])?,
        }
        own.push((number, event, input, output));
    }

    let cuts = *[1.0, 0.3, 0.1, 0.0].choose(&mut random).unwrap();
    let mut has_collective = false;
    let mut is_in_group = |earlier: Event, next: Event| {
        has_collective |= matches!(earlier, Event::AllReduce);
        let is_second = has_collective && matches!(next, Event::AllReduce);
        let is_cut = random.random_bool(cuts) || is_second;
        has_collective &= !is_cut;
        !is_cut
    };
    let groups = own.chunk_by(|earlier, next| is_in_group(earlier.1, next.1)).collect_vec();
    for group in groups {
        // A member's channel, which is 0 for collectives.
        let mut members = Vec::new();
        for (_, event, input, output) in group {
            let (input, output) = (input.view(), output.view());
            let Event::Message { from, to, .. } = *event else {
                let call = Call::new(Kind::AllReduce);
                members.push((0, Operation::Collective(call, Some(input), Some(output))));
                continue;
            };
            members.extend((from == me).then_some((1 + to, Operation::Send(input, Rank(to)))));
            let receive = Operation::Receive(output, Rank(from));
            members.extend((to == me).then_some((1 + RANKS + from, receive)));
        }
        let order: [u32; 2 * RANKS as usize + 1] = random.random();
        members.sort_by_key(|&(channel, _)| order[channel as usize]);
        communicator.group_with(tuning, "", members.iter().map(|&(_, member)| member))?;
    }

    for (number, event, _, output) in &own {
        let is_right = match *event {
            Event::Message { to, bytes, .. } => {
                to != me || output.view().read::<u8>()? == contents(*number, bytes)
            }
            Event::AllReduce => output.view().read::<i32>()? == [4 * *number as i32 + 6; TERMS],
        };
        assert!(is_right, "seed {seed}, rank {me}, event {number}: {event:?}");
    }
    Ok(())
}

/// Runs the programs with these seeds. The communicator is new, so the first program also tests the
/// first use of every channel.
fn run_seeds(config: &Config, seeds: std::ops::Range<u64>) {
    let library = Library::new();
    for seeds in &seeds.chunks(5) {
        let (communicators, seeds) = (library.communicators(RANKS, config), seeds.collect_vec());
        let run_all = |own: &mut Communicator| seeds.iter().try_for_each(|&seed| run(own, seed));
        let outcome = hocket::on_each_rank(communicators.unwrap(), run_all);
        outcome.unwrap_or_else(|error| panic!("seeds {seeds:?}: {error}"));
    }
}

fn on_nodes(backend: Backend, nodes: u32) -> Config {
    let mut config = config(backend, Duration::from_secs(30));
    (config.nodes, config.transport) = (Some(nodes), (nodes > 1).then_some(Transport::Tcp));
    config
}

fn random_groups_complete_on_one_node(backend: Backend) {
    run_seeds(&on_nodes(backend, 1), 0..40);
}

fn random_groups_complete_on_two_nodes(backend: Backend) {
    let mut config = on_nodes(backend, 2);
    run_seeds(&config, 40..60);
    (config.transport, config.network.contexts) = (Some(Transport::Shuffled), Some(2));
    run_seeds(&config, 60..70);
}

/// The first pool has room for two long messages at once, but not for three. The second pool has
/// room for none.
fn random_groups_complete_when_the_pool_is_scarce_or_exhausted(backend: Backend) {
    for (nodes, pool_bytes, seed) in [(1, 64 << 10, 70), (2, 64 << 10, 80), (1, 0, 90), (2, 0, 100)]
    {
        let mut config = on_nodes(backend, nodes);
        config.channels = Some(ChannelBudget { lanes: 4, resident_bytes: 64 << 10, pool_bytes });
        run_seeds(&config, seed..seed + 10);
    }
}
