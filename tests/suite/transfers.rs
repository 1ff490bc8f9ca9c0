//! Sends and receives.

use std::time::Duration;

use hocket::{
    Backend, Buffer, Call, Communicator, DataType, Kind, Library, Operation, Protocol, Rank,
    Transport, Tuning, View,
};

use crate::support::*;

on_both!(
    messages_match_in_order,
    a_group_holds_collectives_and_keeps_its_budget,
    a_collectives_output_can_be_sent_in_its_group,
    packets_outlast_their_flags,
    unequal_lengths_are_an_error
);

pub fn message(from: u32, to: u32, len: usize) -> impl Iterator<Item = i32> {
    (0..len as i32).map(move |index| index * 7 + 1000 * from as i32 + to as i32)
}

/// Consecutive parts of a buffer.
pub fn parts(buffer: &Buffer, lengths: impl Iterator<Item = usize>) -> Vec<View<'_>> {
    let next =
        |start: &mut usize, len| Some(buffer.slice(std::mem::replace(start, *start + len)..*start));
    lengths.scan(0, next).collect()
}

fn messages_match_in_order(backend: Backend) {
    let lengths = [3, 2_000_000, 3, 9000];
    on_ranks(&Library::new(), backend, 3, |communicator| {
        let buffer = communicator.allocate(DataType::I32, 1 << 21)?;
        let views = parts(&buffer, lengths.into_iter());
        for round in 0..5 {
            let expected =
                |index: usize| message(round, index as u32, lengths[index]).collect::<Vec<_>>();
            if communicator.rank() == Rank(2) {
                views
                    .iter()
                    .enumerate()
                    .try_for_each(|(index, view)| view.write(&expected(index)))?;
                communicator.group(views.iter().map(|&view| Operation::Send(view, Rank(0))))?;
            } else if communicator.rank() == Rank(0) {
                for (index, &view) in views.iter().enumerate() {
                    communicator.receive(view, Rank(2))?;
                    assert!(view.read::<i32>()? == expected(index));
                }
            }
        }
        communicator.barrier()
    });
}

fn a_group_holds_collectives_and_keeps_its_budget(backend: Backend) {
    const LEN: usize = 300_001;
    on_ranks(&Library::new(), backend, 3, |communicator| {
        let me = communicator.rank().0;
        let buffer = communicator.allocate(DataType::I32, 3 * LEN)?;
        let [sum, sent, received] = [0, 1, 2].map(|at| buffer.slice(at * LEN..(at + 1) * LEN));
        let group = [
            Operation::Send(sent, Rank((me + 1) % 3)),
            Operation::Collective(Call::new(Kind::AllReduce), Some(sum), Some(sum)),
            Operation::Receive(received, Rank((me + 2) % 3)),
        ];
        for (budget, cluster) in [(1, 1), (2, 1), (5, 1), (1, 2), (3, 2), (9, 2)] {
            sum.write(&vec![1; LEN])?;
            sent.write(&message(me, 10 * budget + cluster, LEN).collect::<Vec<_>>())?;
            let mut tuning = Tuning::default();
            (tuning.max_blocks, tuning.cluster) = (Some(budget), Some(cluster));
            communicator.set_tuning(tuning);
            let fits = budget >= cluster && (cluster == 1 || backend == Backend::Cuda);
            assert_eq!(communicator.group(group).is_ok(), fits, "{tuning:?}");
            assert!(sum.read::<i32>()? == vec![if fits { 3 } else { 1 }; LEN]);
            let expected = message((me + 2) % 3, 10 * budget + cluster, LEN);
            assert_eq!(received.read::<i32>()?.into_iter().eq(expected), fits);
        }
        Ok(())
    });
}

fn a_collectives_output_can_be_sent_in_its_group(backend: Backend) {
    on_ranks(&Library::new(), backend, 2, |communicator| {
        let [sum, received] = buffers(communicator, false, DataType::I32, 1 << 20)?;
        let (sum, peer) = (sum.view(), Rank(1 - communicator.rank().0));
        sum.write(&vec![1; 1 << 20])?;
        communicator.group([
            Operation::Send(sum, peer),
            Operation::Receive(received.view(), peer),
            Operation::Collective(Call::new(Kind::AllReduce), Some(sum), Some(sum)),
        ])?;
        assert!(received.view().read::<i32>()? == vec![2; 1 << 20]);
        Ok(())
    });
}

/// The sender first renews all flags of a slot after 64 steps.
fn packets_outlast_their_flags(backend: Backend) {
    on_ranks(&Library::new(), backend, 2, |communicator| {
        communicator.set_tuning(forcing(Protocol::Packets));
        let buffer = communicator.allocate(DataType::I32, 20_000)?;
        for (round, len) in (0..100).zip([3, 20_000, 0, 101].into_iter().cycle()) {
            let (view, expected) =
                (buffer.slice(0..len), message(round, 0, len).collect::<Vec<_>>());
            if communicator.rank() == Rank(0) {
                view.write(&expected)?;
                communicator.send(view, Rank(1))?;
            } else {
                communicator.receive(view, Rank(0))?;
                assert!(view.read::<i32>()? == expected, "round {round}");
            }
        }
        Ok(())
    });
}

/// A sender is slowest between a header and its packets when it first touches a slot, and when it
/// shares its core. Each pair of ranks has slots of its own.
#[test]
fn a_receiver_on_the_cpu_waits_for_late_packets() {
    const RANKS: u32 = 16;
    for _ in 0..4 {
        on_ranks(&Library::new(), Backend::Cpu, RANKS, |communicator| {
            communicator.set_tuning(forcing(Protocol::Packets));
            let me = communicator.rank().0;
            let [from, to] = buffers(communicator, false, DataType::I32, 20_000)?;
            for distance in 1..RANKS {
                let (next, previous) = ((me + distance) % RANKS, (me + RANKS - distance) % RANKS);
                from.view().write(&message(me, next, 20_000).collect::<Vec<_>>())?;
                communicator.group([
                    Operation::Send(from.view(), Rank(next)),
                    Operation::Receive(to.view(), Rank(previous)),
                ])?;
                assert!(to.view().read::<i32>()?.into_iter().eq(message(previous, me, 20_000)));
            }
            Ok(())
        });
    }
}

fn unequal_lengths_are_an_error(backend: Backend) {
    for (sent, received) in [(100, 99), (0, 1), (1, 0), (1 << 20, 1), (1, 1 << 20)] {
        let config = config(backend, Duration::from_secs(20));
        let communicators = Library::new().communicators(2, &config).unwrap();
        let outcome = hocket::on_each_rank(communicators, |communicator| {
            let buffer = communicator.allocate(DataType::I32, 1 << 20)?;
            match communicator.rank() {
                Rank(0) => communicator.send(buffer.slice(0..sent), Rank(1)),
                _ => communicator.receive(buffer.slice(0..received), Rank(0)),
            }?;
            communicator.barrier()
        });
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("disagree on their transfer 1"), "{sent}, {received}: {error}");
    }
}

/// The captured group has more messages than fit in a launch's parameters, and also a collective.
#[test]
fn a_gpu_captures_the_first_use_of_its_channels() {
    let capture = |communicator: &mut Communicator| {
        let me = communicator.rank().0;
        let (next, previous) = ((me + 1) % 4, (me + 3) % 4);
        let lengths = || [2_000_000].into_iter().chain([77; 50]);
        let len = lengths().sum();
        let [from, to] = buffers(communicator, false, DataType::I32, len)?;
        let sum = communicator.allocate(DataType::I32, 1)?;
        let sends = parts(&from, lengths()).into_iter().map(|it| Operation::Send(it, Rank(next)));
        let receives = parts(&to, lengths()).into_iter();
        let receives = receives.map(|it| Operation::Receive(it, Rank(previous)));
        let add =
            Operation::Collective(Call::new(Kind::AllReduce), Some(sum.view()), Some(sum.view()));
        let stream = communicator.stream().unwrap();
        let graph = stream.capture(|| communicator.group(sends.chain(receives).chain([add])))?;
        for round in 0..3 {
            from.view().write(&message(me, round, len).collect::<Vec<_>>())?;
            sum.view().write(&[round as i32])?;
            graph.replay()?;
            assert!(to.view().read::<i32>()?.into_iter().eq(message(previous, round, len)));
            assert_eq!(sum.view().read::<i32>()?, [4 * round as i32]);
        }
        Ok(())
    };
    with_gpu(|| {
        for nodes in [1, 2] {
            let mut config = config(Backend::Cuda, Duration::from_secs(20));
            (config.nodes, config.transport) = (Some(nodes), (nodes > 1).then_some(Transport::Tcp));
            hocket::on_each_rank(Library::new().communicators(4, &config).unwrap(), capture)
                .unwrap();
        }
    });
}
