//! Calls whose parts have different lengths.

use hocket::{
    Algorithm, Backend, Call, Communicator, Counts, DataType, Error, Kind, Library, Operator, Rank,
    Target, Tuning,
};
use hocket_plan::{Lengths, Part};
use itertools::{Itertools, iproduct};

use crate::support::*;
use crate::transfers::{message, parts};

on_both!(
    uneven_and_empty_parts,
    counts_can_be_on_the_device,
    one_call_serves_all_counts,
    wrong_counts_fail_and_write_nothing,
    hosts_that_disagree_fail,
);

/// Algorithms that go directly, in two levels, and in rings.
pub const ALGORITHMS: [&str; 8] = [
    "alltoall_direct",
    "alltoall_two_step",
    "allgather_direct",
    "allgather_hierarchical",
    "allgather_ring",
    "reduce_scatter_direct",
    "reduce_scatter_hierarchical",
    "reduce_scatter_ring",
];

/// What an element holds until a call writes it.
const UNWRITTEN: i32 = -7;

fn uneven_and_empty_parts(backend: Backend) {
    for ranks in [1, 3, 10] {
        on_ranks(&Library::new(), backend, ranks, |own| check_host_counts(own, 700_001));
    }
}

/// Calls the three methods that take a view for each part. The longest has `longest` elements.
pub fn check_host_counts(communicator: &mut Communicator, longest: usize) -> Result<(), Error> {
    let length =
        |from: u32, to: u32| [0, 1, 1024, longest, 501, 0, 64][(3 * from + to) as usize % 7];
    let (me, ranks) = (communicator.rank().0, communicator.ranks());
    let [from, to] = buffers(communicator, false, DataType::I32, 3 * longest)?;
    let inputs = parts(&from, (0..ranks).map(|peer| length(me, peer)));
    let outputs = parts(&to, (0..ranks).map(|peer| length(peer, me)));
    for (peer, input) in (0..).zip(&inputs) {
        input.write(&message(me, peer, input.len()).collect_vec())?;
    }
    communicator.alltoallv(&inputs, &outputs)?;
    for (peer, output) in (0..).zip(&outputs) {
        let expected = message(peer, me, output.len());
        assert!(output.read::<i32>()?.into_iter().eq(expected), "{peer} to {me}");
    }

    let shares = parts(&to, (0..ranks).map(|owner| length(1, owner)));
    let own = shares[me as usize];
    own.write(&message(me, 0, own.len()).collect_vec())?;
    communicator.allgatherv(own, &shares)?;
    for (owner, share) in (0..).zip(&shares) {
        let expected = message(owner, 0, share.len());
        assert!(share.read::<i32>()?.into_iter().eq(expected), "{owner} on {me}");
    }

    communicator.reduce_scatterv(&shares, own, Operator::Sum)?;
    let expected = message(me, 0, own.len()).map(|one| one * ranks as i32);
    assert!(own.read::<i32>()?.into_iter().eq(expected));
    Ok(())
}

/// The counts and the data of all ranks in one call.
struct Exchange {
    kind: Kind,
    ranks: u32,
    row: usize,
    capacity: usize,
    seed: u32,
}

impl Exchange {
    /// The count of a part of a rank's input. Some parts are empty, and some are full.
    fn count(&self, rank: u32, part: u32) -> usize {
        let rank = if self.kind == Kind::ReduceScatter { 0 } else { rank };
        let share = [8, 0, 3, 1, 0, 7, 5][(3 * rank + part + self.seed) as usize % 7];
        if self.seed % 5 == 4 { 0 } else { self.capacity * share / 8 }
    }

    fn input_parts(&self) -> std::ops::Range<u32> {
        0..if self.kind == Kind::AllGather { 1 } else { self.ranks }
    }

    fn counts(&self, rank: u32) -> Vec<i64> {
        self.input_parts().map(|part| self.count(rank, part) as i64).collect()
    }

    fn part(&self, rank: u32, part: u32) -> Vec<i32> {
        message(rank, part + self.seed, self.count(rank, part) * self.row).collect()
    }

    fn input(&self, rank: u32) -> Vec<i32> {
        self.padded(self.input_parts().map(|part| self.part(rank, part)).concat())
    }

    fn outputs(&self, rank: u32) -> Vec<Vec<i32>> {
        let part = if self.kind == Kind::AllGather { 0 } else { rank };
        let all = (0..self.ranks).map(|peer| self.part(peer, part));
        let add = |a: Vec<i32>, b: Vec<i32>| a.iter().zip(b).map(|(a, b)| a + b).collect();
        if self.kind.reduces() { Vec::from_iter(all.reduce(add)) } else { all.collect() }
    }

    fn padded(&self, mut elements: Vec<i32>) -> Vec<i32> {
        elements.resize(self.ranks as usize * self.capacity * self.row, UNWRITTEN);
        elements
    }

    fn check(&self, rank: u32, output: &[i32], received: &[i64]) {
        let (due, Self { kind, seed, .. }) = (self.outputs(rank), self);
        assert_eq!(received, due.iter().map(|it| (it.len() / self.row) as i64).collect_vec());
        assert!(output == self.padded(due.concat()), "{kind} on rank {rank} with seed {seed}");
    }
}

pub fn check_device_counts(
    communicator: &mut Communicator,
    (name, tuning): (&str, Tuning),
    (row, capacity): (usize, usize),
    seed: u32,
) -> Result<(), Error> {
    let (rank, ranks) = (communicator.rank().0, communicator.ranks());
    let kind = KINDS.into_iter().find(|kind| name.starts_with(&kind.to_string())).unwrap();
    let call = Call::algorithm(name).tuning(tuning);
    let exchange = Exchange { kind, ranks, row, capacity, seed };
    let (input, output) = (exchange.input(rank), exchange.padded(Vec::new()));
    let (input, output) = (filled(communicator, &input)?, filled(communicator, &output)?);
    let sent = filled(communicator, &exchange.counts(rank))?;
    let received = communicator.allocate(DataType::I64, exchange.outputs(rank).len())?;
    let counts = Counts { sent: sent.view(), received: Some(received.view()), row, capacity };
    communicator.run_counted(&call, input.view(), output.view(), counts)?;
    exchange.check(rank, &output.view().read()?, &received.view().read()?);
    Ok(())
}

const KINDS: [Kind; 3] = [Kind::AllToAll, Kind::AllGather, Kind::ReduceScatter];

fn counts_can_be_on_the_device(backend: Backend) {
    on_ranks(&Library::new(), backend, 4, |communicator| {
        for (name, &protocol) in iproduct!(ALGORITHMS, protocols(communicator)) {
            let mut tuning = forcing(protocol);
            (tuning.blocks, tuning.slice_bytes) = (Some(3), Some(4096));
            for (shape, seed) in
                [(1, 0), (1, 9), (4, 5000), (3, 6001), (8, 70)].into_iter().zip(0..)
            {
                check_device_counts(communicator, (name, tuning), shape, seed)?;
            }
        }
        Ok(())
    });
}

/// With more than 16 ranks, a rank's part is shifted from that of a representative.
#[test]
fn symmetric_schedules_take_counts() {
    let mut config = config(Backend::Cpu, std::time::Duration::from_secs(120));
    config.nodes = Some(3);
    let all = Library::new().communicators(18, &config).unwrap();
    hocket::on_each_rank(all, |communicator| {
        let names = ["alltoall_two_step", "allgather_hierarchical", "reduce_scatter_ring"];
        names.into_iter().try_for_each(|name| {
            check_device_counts(communicator, (name, Default::default()), (1, 50), 0)
        })
    })
    .unwrap();
}

#[test]
fn the_verifier_finds_the_counts_of_every_built_in_algorithm() {
    let target = Target::new(8).on_nodes(2).unwrap();
    for algorithm in untyped_algorithms() {
        let Ok(verified) = algorithm.compile(&target) else { continue };
        let can_be_uneven =
            verified.schedule().collective.kind().is_some_and(|it| KINDS.contains(&it));
        let outcome = Part::for_lengths(&verified, Rank(5), Lengths::Uneven).map(drop);
        assert_eq!(outcome.is_ok(), can_be_uneven, "{}: {outcome:?}", algorithm.name());
    }
}

#[test]
fn a_schedule_that_keeps_a_part_in_the_output_of_another_takes_no_counts() {
    use hocket_plan::{Area, Move, Place, Step};
    let verified = Algorithm::load("allgather_direct").unwrap().compile(&Target::new(2)).unwrap();
    let mut schedule = verified.schedule().clone();
    let steps = &mut schedule.ranks[0][0].steps;
    let [from, to] = [(Area::Input, 0), (Area::Output, 1)].map(|(area, chunk)| Place {
        area,
        rank: Rank(0),
        chunk,
    });
    let detour = Move {
        from: [from].into_iter().collect(),
        to: [to].into_iter().collect(),
        ..steps[0].moves[0].clone()
    };
    let Step { moves, .. } = &mut steps[0];
    moves.push(detour);
    let verified = hocket_plan::verify(schedule).unwrap();
    let refusal = Part::for_lengths(&verified, Rank(1), Lengths::Uneven).map(drop).unwrap_err();
    assert!(refusal.contains("mixes parts whose counts may differ"), "{refusal}");
}

/// On a GPU, the call is captured once, and only the counts and the data change between replays.
fn one_call_serves_all_counts(backend: Backend) {
    on_ranks(&Library::new(), backend, 3, |communicator| {
        let (rank, row, capacity) = (communicator.rank().0, 4, 40_000);
        let [input, output] = buffers(communicator, false, DataType::I32, 3 * row * capacity)?;
        let [sent, received] = buffers(communicator, false, DataType::I64, 3)?;
        let counts = Counts { sent: sent.view(), received: Some(received.view()), row, capacity };
        let run = |own: &mut Communicator| {
            own.run_counted(&Call::new(Kind::AllToAll), input.view(), output.view(), counts)
        };
        let mut graph = None;
        for seed in 0..12 {
            let exchange = Exchange { kind: Kind::AllToAll, ranks: 3, row, capacity, seed };
            input.view().write(&exchange.input(rank))?;
            output.view().write(&exchange.padded(Vec::new()))?;
            sent.view().write(&exchange.counts(rank))?;
            match (&graph, communicator.stream()) {
                (Some(graph), _) => hocket::Graph::replay(graph)?,
                (None, stream) => {
                    run(communicator).and_then(|()| communicator.synchronize())?;
                    graph = stream.map(|it| it.capture(|| run(communicator))).transpose()?;
                }
            }
            exchange.check(rank, &output.view().read()?, &received.view().read()?);
        }
        Ok(())
    });
}

fn wrong_counts_fail_and_write_nothing(backend: Backend) {
    for (kind, of_rank_1, lens, cause) in [
        (Kind::AllToAll, [1, 6], [20, 20], "rank 1 has given a count of 6, but the capacity is 5"),
        (Kind::AllToAll, [-1, 1], [20, 20], "rank 1 has given a count of -1"),
        (
            Kind::AllToAll,
            [5, 5],
            [19, 20],
            "10 rows to the input of rank 1, which has room for only 9",
        ),
        (
            Kind::AllToAll,
            [5, 1],
            [20, 10],
            "6 rows to the output of rank 0, which has room for only 5",
        ),
        (Kind::ReduceScatter, [1, 2], [20, 20], "disagree on a part's count"),
    ] {
        let messages = failures(backend, 2, |communicator| {
            let own = if communicator.rank() == Rank(1) { of_rank_1 } else { [1_i64; 2] };
            let (sent, input) = (filled(communicator, &own)?, filled(communicator, &[1; 20])?);
            let output = filled(communicator, &[UNWRITTEN; 40])?;
            let counts = Counts { sent: sent.view(), received: None, row: 2, capacity: 5 };
            let (from, to) = (input.slice(0..lens[0]), output.slice(0..lens[1]));
            let outcome = communicator.run_counted(&Call::new(kind), from, to, counts);
            if backend == Backend::Cpu {
                // SAFETY: the buffer is alive in host memory, and its calls have ended.
                #[allow(unsafe_code, reason = "a failed communicator refuses to read")]
                let all = unsafe { *(output.view().address() as *const [i32; 40]) };
                assert!(all[lens[1]..].iter().all(|&it| it == UNWRITTEN));
            }
            outcome.and_then(|()| communicator.barrier())
        });
        assert!(messages.iter().all(|it| it.contains(cause)), "{messages:#?}");
    }
}

fn hosts_that_disagree_fail(backend: Backend) {
    for (kind, cause) in
        [(Kind::AllToAll, "which rank 0 gives as 12"), (Kind::AllGather, "disagree on call")]
    {
        let messages = failures(backend, 2, |communicator| {
            let [from, to] = buffers(communicator, false, DataType::I32, 20)?;
            let expected = [3 + communicator.rank().index(), 3];
            let inputs =
                parts(&from, [3; 2].into_iter().take(1 + usize::from(kind == Kind::AllToAll)));
            communicator.run_uneven(
                &Call::new(kind),
                &inputs,
                &parts(&to, expected.into_iter()),
            )?;
            communicator.barrier()
        });
        assert!(messages.iter().all(|it| it.contains(cause)), "{messages:#?}");
    }
}

#[test]
fn calls_that_cannot_be_uneven_are_refused() {
    on_ranks(&Library::new(), Backend::Cpu, 2, |communicator| {
        let (data, sent) = (filled(communicator, &[0; 40])?, filled(communicator, &[1_i64; 2])?);
        let refused = |outcome: Result<(), Error>, cause: &str| {
            assert!(matches!(&outcome, Err(Error::Usage(it)) if it.contains(cause)), "{outcome:?}");
        };
        let at = |first: usize| data.slice(first..first + 4);
        refused(communicator.alltoallv(&[at(0)], &[at(4), at(8)]), "needs 2 parts, not 1");
        refused(communicator.alltoallv(&[at(0), at(4)], &[at(8), at(11)]), "overlaps another part");
        refused(communicator.alltoallv(&[at(0), at(4)], &[at(0), at(4)]), "overlaps another part");
        refused(communicator.allgatherv(data.slice(0..3), &[at(4), at(8)]), "has 3 elements");
        let counts = Counts { sent: sent.view(), received: None, row: 1, capacity: 2 };
        for (kind, output, counts, cause) in [
            (Kind::AllReduce, at(4), counts, "only alltoall, allgather and reduce_scatter"),
            (Kind::AllGather, at(4), counts, "must be 1 i64s"),
            (Kind::AllToAll, at(3), counts, "overlap another buffer"),
            (Kind::AllToAll, at(4), Counts { row: 0, ..counts }, "rows of 0 elements"),
            (Kind::AllToAll, at(4), Counts { capacity: usize::MAX, ..counts }, "a capacity of"),
        ] {
            refused(communicator.run_counted(&Call::new(kind), at(0), output, counts), cause);
        }
        Ok(())
    });
}
