//! The built-in algorithms give the right results, in every form that they compile to.

use hocket::{
    Algorithm, Backend, Call, DataType, Direction, Kind, Library, Operator, Protocol, Rank, Tuning,
};
use hocket_engine::trial::Trial;
use hocket_plan::Collective;
use itertools::iproduct;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::support::*;

on_both!(
    every_algorithm_in_every_form,
    many_tiles_and_blocks,
    every_misalignment,
    odd_parts_from_any_number_of_sources,
    budgets_and_clusters_are_honoured_or_refused,
    a_repeated_call_allocates_nothing,
    more_ranks_than_an_unrolled_move_takes,
    allreduce_at_every_size,
    a_mix_of_calls_with_ranks_out_of_step,
    ranks_choose_for_themselves_whether_to_be_in_place,
);

fn every_algorithm_in_every_form(backend: Backend) {
    for ranks in [1, 3] {
        let root = Rank(ranks - 1);
        on_ranks(&Library::new(), backend, ranks, |communicator| {
            for is_registered in [false, true] {
                let buffers = buffers(communicator, is_registered, DataType::F32, 1 << 16)?;
                let forms = iproduct!(
                    crate::support::untyped_algorithms().collect::<Vec<_>>(),
                    protocols(communicator),
                    [false, true]
                );
                for (algorithm, &protocol, in_place) in forms {
                    let call =
                        Call::algorithm(algorithm.name()).root(root).tuning(forcing(protocol));
                    for (count, offset) in [(0, 0), (1, 0), (1024, 0), (5003, 1)] {
                        let trial = trial(&algorithm, ranks, root, DataType::F32, count);
                        check(communicator, call, &Trial { in_place, offset, ..trial }, &buffers)?;
                    }
                }
            }
            Ok(())
        });
    }
}

fn many_tiles_and_blocks(backend: Backend) {
    let names = [
        "allreduce_ring",
        "allreduce_direct",
        "allgather_direct",
        "broadcast_direct",
        "alltoall_direct",
    ];
    on_ranks(&Library::new(), backend, 4, |communicator| {
        let buffers = buffers(communicator, false, DataType::Bf16, 1 << 19)?;
        for (name, &protocol, direction) in
            iproduct!(names, protocols(communicator), [Direction::Push, Direction::Pull])
        {
            let mut tuning = forcing(protocol);
            (tuning.blocks, tuning.slice_bytes) = (Some(3), Some(1200));
            tuning.direction = Some(direction).filter(|_| protocol == Protocol::Bulk);
            for count in [100_000, 70_001] {
                let trial = trial(&Algorithm::load(name)?, 4, Rank(0), DataType::Bf16, count);
                check(communicator, Call::algorithm(name).tuning(tuning), &trial, &buffers)?;
            }
        }
        Ok(())
    });
}

/// The parts of the buffers start at every offset from a vector and from a cache line. The offset
/// differs from rank to rank.
fn every_misalignment(backend: Backend) {
    on_ranks(&Library::new(), backend, 3, |communicator| {
        for data_type in [DataType::U8, DataType::Bf16, DataType::F32, DataType::F64] {
            let buffers = buffers(communicator, false, data_type, 1 << 16)?;
            let kinds = [Kind::AllGather, Kind::ReduceScatter, Kind::AllReduce];
            for (kind, &protocol) in iproduct!(kinds, protocols(communicator)) {
                let mut tuning = forcing(protocol);
                tuning.blocks = Some(2);
                for (step, least) in iproduct!(0..17, [1, 120, 8185]) {
                    let trial = Trial {
                        count: least + step,
                        offset: 7 * step + communicator.rank().index(),
                        in_place: step % 3 == 0,
                        ..Trial::new(Collective::standard(kind, 3, Rank(0)), data_type, 0)
                    };
                    check(communicator, Call::new(kind).tuning(tuning), &trial, &buffers)?;
                }
            }
        }
        Ok(())
    });
}

/// How a reduction lays out its vectors depends on how many sources and destinations it has.
fn odd_parts_from_any_number_of_sources(backend: Backend) {
    for ranks in [2, 4, 5, 11] {
        on_ranks(&Library::new(), backend, ranks, |communicator| {
            let buffers = buffers(communicator, true, DataType::Bf16, 1 << 16)?;
            for (name, count) in iproduct!(["reduce_scatter_direct", "allreduce_direct"], [5, 4099])
            {
                let trial = trial(&Algorithm::load(name)?, ranks, Rank(0), DataType::Bf16, count);
                let call = Call::algorithm(name).tuning(forcing(Protocol::Bulk));
                check(communicator, call, &trial, &buffers)?;
            }
            Ok(())
        });
    }
}

fn budgets_and_clusters_are_honoured_or_refused(backend: Backend) {
    on_ranks(&Library::new(), backend, 4, |communicator| {
        let buffers = buffers(communicator, false, DataType::F32, 1 << 21)?;
        for (budget, cluster, count) in iproduct!([1, 6, 32], [1, 2, 8], [1, 2_000_000]) {
            let mut tuning = Tuning::default();
            (tuning.max_blocks, tuning.cluster) = (Some(budget), Some(cluster));
            let call = Call::new(Kind::AllReduce).tuning(tuning);
            let views = buffers.each_ref().map(|buffer| Some(buffer.slice(0..count)));
            let choice = communicator.choice(&call, views[0], views[1]);
            if cluster > budget || cluster > 1 && backend == Backend::Cpu {
                assert!(choice.unwrap_err().to_string().contains("clusters"));
                continue;
            }
            let blocks = choice?.blocks;
            assert!(blocks <= budget && blocks % cluster == 0, "{blocks} blocks for {tuning:?}");
            let collective = Collective::standard(Kind::AllReduce, 4, Rank(0));
            check(
                communicator,
                call,
                &Trial { count, ..Trial::new(collective, DataType::F32, 0) },
                &buffers,
            )?;
        }
        Ok(())
    });
}

fn a_repeated_call_allocates_nothing(backend: Backend) {
    on_ranks(&Library::new(), backend, 2, |communicator| {
        let [from, to] = buffers(communicator, false, DataType::F32, 1000)?;
        let mut calls = || {
            communicator.allreduce(from.view(), to.view(), Operator::Sum).unwrap();
            communicator
                .run(&Call::algorithm("allreduce_ring"), Some(from.view()), Some(to.view()))
                .unwrap();
            let halves = [&from, &to].map(|buffer| [buffer.slice(0..500), buffer.slice(500..1000)]);
            communicator.alltoallv(&halves[0], &halves[1]).unwrap();
        };
        assert!(allocation_counter::measure(&mut calls).count_total > 0);
        assert_eq!(allocation_counter::measure(&mut calls).count_total, 0);
        Ok(())
    });
}

fn more_ranks_than_an_unrolled_move_takes(backend: Backend) {
    on_ranks(&Library::new(), backend, 11, |communicator| {
        let buffers = buffers(communicator, true, DataType::Bf16, 1 << 17)?;
        for (kind, &protocol, count) in
            iproduct!([Kind::AllReduce, Kind::AllGather], protocols(communicator), [8, 10_001])
        {
            let trial = Trial {
                count,
                ..Trial::new(Collective::standard(kind, 11, Rank(0)), DataType::Bf16, 0)
            };
            check(communicator, Call::new(kind).tuning(forcing(protocol)), &trial, &buffers)?;
        }
        Ok(())
    });
}

/// Every power of two, with the odd counts on either side. On a GPU, also replayed from a graph.
fn allreduce_at_every_size(backend: Backend) {
    let (largest, all_ranks) =
        if backend == Backend::Cuda { (26, &[2, 4, 8][..]) } else { (20, &[2][..]) };
    for &ranks in all_ranks {
        on_ranks(&Library::new(), backend, ranks, |communicator| {
            let buffers = buffers(communicator, true, DataType::F32, (1 << largest) + 100)?;
            let counts =
                (0..=largest).flat_map(|power| [1 << power, (1 << power) - 1 + power % 2 * 2]);
            for count in counts {
                let trial = Trial {
                    count,
                    ..Trial::new(
                        Collective::standard(Kind::AllReduce, ranks, Rank(0)),
                        DataType::F32,
                        0,
                    )
                };
                let bench = trial.set_up(communicator.rank(), &buffers)?;
                communicator.allreduce(bench.input, bench.output, Operator::Sum)?;
                assert_eq!(bench.wrong()?, 0, "{count} elements on {ranks} ranks");

                let Some(stream) = communicator.stream() else { continue };
                let graph = stream
                    .capture(|| communicator.allreduce(bench.input, bench.output, Operator::Sum))?;
                (1..1000).try_for_each(|_| graph.replay())?;
                // New data for the last replay shows that it is not the earlier ones' that is read.
                let bench = Trial { seed: 1, ..trial }.set_up(communicator.rank(), &buffers)?;
                graph.replay()?;
                assert_eq!(bench.wrong()?, 0, "{count} elements on {ranks} ranks, replayed");
                communicator.barrier()?;
            }
            Ok(())
        });
    }
}

/// The test makes enough calls to advance the clock past the point where packet flags repeat.
fn a_mix_of_calls_with_ranks_out_of_step(backend: Backend) {
    const RANKS: u32 = 3;
    let algorithms: Vec<Algorithm> = crate::support::untyped_algorithms().collect();
    let calls = if backend == Backend::Cuda { 100_000 } else { 4000 };
    on_ranks(&Library::new(), backend, RANKS, |communicator| {
        let mut shared = SmallRng::seed_from_u64(7);
        let mut own = SmallRng::seed_from_u64(communicator.rank().0.into());
        let both = [
            buffers(communicator, false, DataType::F32, 1 << 15)?,
            buffers(communicator, true, DataType::F32, 1 << 15)?,
        ];
        for _ in 0..calls {
            let algorithm = algorithms.choose(&mut shared).unwrap();
            let mut tuning = Tuning::default();
            tuning.protocol = protocols(communicator).choose(&mut shared).copied();
            tuning.blocks = Some(shared.random_range(1..=4));
            tuning.slice_bytes = [None, Some(256)].choose(&mut shared).copied().flatten();
            let most = 1 << shared.random_range(1..11);
            let trial =
                trial(algorithm, RANKS, Rank(2), DataType::F32, shared.random_range(1..most));
            let trial = Trial { in_place: shared.random(), seed: shared.random(), ..trial };
            if own.random_ratio(1, 100) {
                std::thread::sleep(std::time::Duration::from_micros(own.random_range(0..500)));
            }
            let call = Call::algorithm(algorithm.name()).root(Rank(2)).tuning(tuning);
            check(communicator, call, &trial, both.choose(&mut shared).unwrap())?;
        }
        Ok(())
    });
}

fn ranks_choose_for_themselves_whether_to_be_in_place(backend: Backend) {
    on_ranks(&Library::new(), backend, 3, |communicator| {
        let buffers = buffers(communicator, false, DataType::F32, 1 << 15)?;
        for (algorithm, in_place_rank) in
            iproduct!(crate::support::untyped_algorithms().collect::<Vec<_>>(), [1, 2])
        {
            let trial = trial(&algorithm, 3, Rank(2), DataType::F32, 3001);
            let trial = Trial { in_place: communicator.rank().0 == in_place_rank, ..trial };
            check(communicator, Call::algorithm(algorithm.name()).root(Rank(2)), &trial, &buffers)?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs 4 GiB of memory"]
fn a_count_above_2_to_the_31() {
    const COUNT: usize = (1 << 31) + 12_345;
    on_ranks(&Library::new(), Backend::Auto, 2, |communicator| {
        let buffer = communicator.allocate(DataType::U8, COUNT)?;
        let samples = [0, 1 << 30, (1 << 31) - 500, COUNT - 1000]
            .map(|start| buffer.slice(start..start + 1000));
        let numbers = |sample: usize, times: usize| {
            (0..1000).map(|index| ((sample + index) * times) as u8).collect::<Vec<u8>>()
        };
        for (index, sample) in samples.iter().enumerate() {
            sample.write(&numbers(index, 1 + communicator.rank().index()))?;
        }
        communicator.allreduce(buffer.view(), buffer.view(), Operator::Sum)?;
        for (index, sample) in samples.iter().enumerate() {
            assert_eq!(sample.read::<u8>()?, numbers(index, 3));
        }
        Ok(())
    });
}

#[test]
fn sixty_four_ranks_share_the_cores() {
    on_ranks(&Library::new(), Backend::Cpu, 64, |communicator| {
        let buffers = buffers(communicator, false, DataType::F32, 1 << 13)?;
        for name in ["allreduce_ring", "allreduce_direct", "alltoall_direct"] {
            let trial = trial(&Algorithm::load(name)?, 64, Rank(0), DataType::F32, 100);
            check(communicator, Call::algorithm(name), &trial, &buffers)?;
        }
        communicator.barrier()
    });
}

#[test]
fn a_lane_longer_than_a_page_of_the_table() {
    let text =
        "algorithm fine: allreduce(chunks = 900) { output[all] = allreduce_ring(input[all]) }";
    let algorithm = Algorithm::parse("fine.coll", text).unwrap();
    on_ranks(&Library::new().with(algorithm.clone()), Backend::Cpu, 3, |communicator| {
        let buffers = buffers(communicator, false, DataType::F32, 1 << 16)?;
        check(
            communicator,
            Call::algorithm("fine"),
            &trial(&algorithm, 3, Rank(0), DataType::F32, 50_001),
            &buffers,
        )
    });
}

#[test]
fn a_barrier_holds_every_rank_until_the_last_arrives() {
    let arrived = std::sync::atomic::AtomicU32::new(0);
    on_ranks(&Library::new(), Backend::Cpu, 4, |communicator| {
        communicator.barrier()?;
        std::thread::sleep(std::time::Duration::from_millis(20 * u64::from(communicator.rank().0)));
        arrived.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        communicator.barrier()?;
        assert_eq!(arrived.load(std::sync::atomic::Ordering::SeqCst), 4);
        Ok(())
    });
}
