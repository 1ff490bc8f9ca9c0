//! Copies made by TMA and by the copy engines. The CPU back end executes copy-engine commands
//! itself.

use std::time::Duration;

use hocket::{
    Algorithm, Backend, Call, Communicator, DataType, Engine, Error, Kind, Library, Operator, Rank,
    Tuning,
};
use hocket_engine::trial::Trial;
use itertools::{Itertools, iproduct};

use crate::support::*;

on_both!(
    every_algorithm_is_right_or_refused,
    copy_engine_calls_mix_with_kernels_and_replay,
    a_copy_engine_call_that_cannot_end_says_why,
);

fn using(engine: Engine) -> Tuning {
    let mut tuning = Tuning::default();
    tuning.engine = Some(engine);
    tuning
}

fn every_algorithm_is_right_or_refused(backend: Backend) {
    on_ranks(&Library::new(), backend, 3, |communicator| {
        for is_registered in [false, true] {
            let buffers = buffers(communicator, is_registered, DataType::F32, 1 << 19)?;
            let algorithms = crate::support::untyped_algorithms().collect_vec();
            for (algorithm, engine) in iproduct!(algorithms, [Engine::Copy, Engine::Tma]) {
                let mut tuning = using(engine);
                (tuning.blocks, tuning.slice_bytes) =
                    ((engine == Engine::Tma).then_some(2), Some(150_000));
                let call = Call::algorithm(algorithm.name()).root(Rank(1)).tuning(tuning);
                let is_possible = match engine {
                    Engine::Copy => !algorithm.kind().is_some_and(Kind::reduces),
                    _ => communicator.hardware().has_tma,
                };
                for (count, in_place) in iproduct!([1, 100_000, 70_001], [false, true]) {
                    let is_possible = is_possible && (engine == Engine::Copy || count % 4 == 0);
                    let trial = trial(&algorithm, 3, Rank(1), DataType::F32, count);
                    match check(communicator, call, &Trial { in_place, ..trial }, &buffers) {
                        Err(Error::Usage(_)) if !is_possible => {}
                        outcome => assert!(outcome.map(|()| is_possible)?, "{call:?}"),
                    }
                }
            }
        }
        Ok(())
    });
}

fn copy_engine_calls_mix_with_kernels_and_replay(backend: Backend) {
    on_ranks(&Library::new(), backend, 4, |communicator| {
        let buffers = buffers(communicator, false, DataType::F32, 1 << 16)?;
        let other = communicator.allocate(DataType::F32, 1 << 18)?;
        let call = Call::algorithm("allgather_ring").tuning(using(Engine::Copy));
        let trial = trial(&Algorithm::load("allgather_ring")?, 4, Rank(0), DataType::F32, 9001);
        let bench = trial.set_up(communicator.rank(), &buffers)?;
        let calls = |communicator: &mut Communicator| {
            communicator.allreduce(other.view(), other.view(), Operator::Max)?;
            communicator.run(&call, Some(bench.input), Some(bench.output))?;
            communicator.broadcast(Some(other.view()), other.view(), Rank(0))
        };
        calls(communicator)?;
        let graph = communicator.stream().map(|stream| stream.capture(|| calls(communicator)));
        let graph = graph.transpose()?;
        for seed in 0..20 {
            let bench = Trial { seed, ..trial.clone() }.set_up(communicator.rank(), &buffers)?;
            for _ in 0..5 {
                graph.as_ref().map_or_else(|| calls(communicator), |graph| graph.replay())?;
            }
            assert_eq!(bench.wrong()?, 0);
        }
        communicator.barrier()
    });
}

fn a_copy_engine_call_that_cannot_end_says_why(backend: Backend) {
    let call = Call::new(Kind::Broadcast).tuning(using(Engine::Copy));
    for (count, expected) in [(None, "waited 1s for rank 2"), (Some(1000), "disagree on a call")] {
        let outcomes =
            crate::faults::outcomes(backend, Duration::from_secs(1), call, |own, once| {
                let count = if own.rank() == Rank(2) { count } else { Some(1024) };
                count.map_or(Err(Error::Usage("skipped".into())), |count| once(own, count))
            });
        assert!(outcomes.iter().any(|outcome| outcome.contains(expected)), "{outcomes:?}");
        assert!(outcomes.iter().all(|outcome| outcome != "ok"), "{outcomes:?}");
    }
}
