//! Every algorithm over every transport, with the ranks as threads.

use std::time::Duration;

use hocket::{
    Algorithm, Backend, Call, Communicator, Config, DataType, Direction, Error, Library, Operator,
    Protocol, Rank, Transport,
};
use hocket_engine::trial::Trial;
use hocket_plan::abi::Ring;
use hocket_testing::{ignore, plugin, required_variable};
use itertools::{Itertools, iproduct};

use crate::experts::{CASE, Case, check_case, check_split_calls, one_tile_and_several};
use crate::support::*;
use crate::uneven::{ALGORITHMS, check_device_counts};

on_both!(
    two_nodes_over_tcp,
    several_contexts_over_a_network_that_reorders,
    memory_of_the_host,
    puts_and_signals_from_the_host,
    split_and_shrink,
    a_timeline_follows_each_lane,
    every_pair_over_libfabric,
    every_pair_over_verbs,
    two_nodes_over_a_net_plugin,
    two_nodes_over_a_sites_net_plugin,
    two_nodes_over_an_rma_plugin,
    experts_over_tcp,
    experts_over_libfabric,
    experts_over_verbs,
);

fn over(backend: Backend, transport: Transport, nodes: Option<u32>) -> Config {
    let mut config = config(backend, Duration::from_secs(60));
    (config.transport, config.nodes) = (Some(transport), nodes);
    config
}

fn on_four<T: Send>(
    config: &Config,
    work: impl Fn(&mut Communicator) -> Result<T, Error> + Sync,
) -> Vec<T> {
    match Library::new().communicators(4, config) {
        Err(Error::Usage(why))
            if matches!(config.transport, Some(Transport::Verbs | Transport::Libfabric)) =>
        {
            ignore(why)
        }
        communicators => hocket::on_each_rank(communicators.unwrap(), work).unwrap(),
    }
}

/// Checks each algorithm on both kinds of buffer in each of `forms`, and then sends and receives.
fn everything(config: &Config, forms: &[(Protocol, Option<Direction>)]) {
    on_four(config, |communicator| {
        for is_registered in [false, true] {
            let buffers = buffers(communicator, is_registered, DataType::F32, 1 << 17)?;
            for (algorithm, &(protocol, direction)) in
                iproduct!(crate::support::untyped_algorithms().collect_vec(), forms)
            {
                let mut tuning = forcing(protocol);
                (tuning.direction, tuning.blocks, tuning.slice_bytes) =
                    (direction, Some(3), Some(2048));
                let call = Call::algorithm(algorithm.name()).root(Rank(2)).tuning(tuning);
                let cases = [
                    (1, false, algorithm.kind().map_or(Operator::Sum, |_| Operator::PreMulSum)),
                    (4096, true, Operator::Sum),
                    (20_001, false, Operator::Sum),
                ];
                for (count, in_place, operator) in
                    cases.into_iter().skip((communicator.hardware().gpus > 0).into())
                {
                    let trial = trial(&algorithm, 4, Rank(2), DataType::F32, count);
                    check(
                        communicator,
                        call,
                        &Trial { in_place, operator, offset: count % 2, ..trial },
                        &buffers,
                    )?;
                }
            }
        }
        crate::uneven::check_host_counts(communicator, 700_001)
    });
}

const PUSH: (Protocol, Option<Direction>) = (Protocol::Bulk, None);
const PULL: (Protocol, Option<Direction>) = (Protocol::Bulk, Some(Direction::Pull));
const PACKETS: (Protocol, Option<Direction>) = (Protocol::Packets, None);

fn two_nodes_over_tcp(backend: Backend) {
    let forms = if backend == Backend::Cpu { &[PUSH, PULL, PACKETS][..] } else { &[PUSH] };
    everything(&over(backend, Transport::Tcp, Some(2)), forms);
}

fn several_contexts_over_a_network_that_reorders(backend: Backend) {
    let mut config = over(backend, Transport::Shuffled, None);
    config.network.contexts = Some(2);
    everything(&config, if backend == Backend::Cpu { &[PUSH, PULL] } else { &[PULL] });
}

fn memory_of_the_host(backend: Backend) {
    everything(&over(backend, Transport::Shm, Some(2)), &[PUSH]);
}

#[test]
fn a_rank_has_more_remote_peers_than_one_batch_of_its_ring() {
    let ranks = Ring::PEERS_IN_BATCH + 3;
    let config = over(Backend::Cpu, Transport::Tcp, Some(ranks));
    let communicators = Library::new().communicators(ranks, &config).unwrap();
    let results = hocket::on_each_rank(communicators, |communicator| {
        let buffer = communicator.allocate(DataType::U32, 1)?;
        buffer.view().write(&[communicator.rank().0 + 7])?;
        let call = Call::algorithm("broadcast_direct");
        for _ in 0..3 {
            communicator.run(&call, Some(buffer.view()), Some(buffer.view()))?;
        }
        buffer.view().read::<u32>()
    });
    assert_eq!(results.unwrap(), vec![[7]; ranks as usize]);
}

#[test]
fn every_pair_over_tcp() {
    everything(&over(Backend::Cpu, Transport::Tcp, None), &[PUSH]);
}

fn every_pair_over_libfabric(backend: Backend) {
    everything(&over(backend, Transport::Libfabric, None), &[PUSH, PULL]);
}

fn every_pair_over_verbs(backend: Backend) {
    everything(&over(backend, Transport::Verbs, None), &[PUSH, PULL]);
}

fn two_nodes_over(backend: Backend, plugin: String) {
    let mut config = over(backend, Transport::Plugin, Some(2));
    config.network.plugins = vec![plugin];
    everything(&config, &[PUSH, PULL]);
}

fn two_nodes_over_a_net_plugin(backend: Backend) {
    two_nodes_over(backend, plugin("net", &["VERSION=12"]));
}

fn two_nodes_over_a_sites_net_plugin(backend: Backend) {
    two_nodes_over(backend, required_variable("HOCKET_NET_PLUGIN").display().to_string());
}

fn two_nodes_over_an_rma_plugin(backend: Backend) {
    let mut config = over(backend, Transport::Rma, Some(2));
    config.network.rma_plugins = vec![plugin("rma", &["VERSION=15"])];
    everything(&config, &[PUSH, PULL]);
}

#[test]
fn no_rank_is_left_inside_an_rma_plugin_if_one_cannot_register() {
    let mut config = over(Backend::Cpu, Transport::Rma, Some(2));
    config.network.rma_plugins = vec![plugin("rma", &["VERSION=15", "PICKY"])];
    let error = Library::new().communicators(2, &config).map(drop).unwrap_err().to_string();
    assert!(error.contains("regMrSym returned 2"), "{error}");
}

fn experts_over(backend: Backend, transport: Transport) {
    on_four(&over(backend, transport, Some(2)), |communicator| {
        let case = Case { capacity: 70, row: 256, experts: (2, 2), ..CASE };
        for tuning in one_tile_and_several(Protocol::Bulk) {
            check_split_calls(
                communicator,
                ["dispatch_hierarchical", "combine_hierarchical"],
                tuning,
            )?;
        }
        for name in ALGORITHMS {
            check_device_counts(communicator, (name, Default::default()), (3, 700), 0)?;
        }
        routed_algorithms().try_for_each(|algorithm| check_case(communicator, &algorithm, case))
    });
}

fn experts_over_tcp(backend: Backend) {
    experts_over(backend, Transport::Tcp);
}

fn experts_over_libfabric(backend: Backend) {
    experts_over(backend, Transport::Libfabric);
}

fn experts_over_verbs(backend: Backend) {
    experts_over(backend, Transport::Verbs);
}

fn puts_and_signals_from_the_host(backend: Backend) {
    const LEN: usize = 50_000;
    let nodes = if backend == Backend::Cpu { 2 } else { 1 };
    let transport = if backend == Backend::Cpu { Transport::Shuffled } else { Transport::Nvlink };
    on_four(&over(backend, transport, Some(nodes)), |communicator| {
        let me = communicator.rank().0;
        let window = communicator.window(DataType::U32, 2 * LEN)?;
        let (outbox, inbox) = (window.slice(0..LEN), window.slice(LEN..2 * LEN));
        for (round, partner) in (0..20).zip([me ^ 1, me ^ 2].into_iter().cycle()) {
            outbox.write(&vec![100 * round + me; LEN])?;
            communicator.signal(Rank(partner))?;
            communicator.wait_signal(Rank(partner))?;
            communicator.put(outbox, inbox, Rank(partner))?;
            communicator.signal(Rank(partner))?;
            communicator.wait_signal(Rank(partner))?;
            assert!(inbox.read::<u32>()? == vec![100 * round + partner; LEN]);
        }
        let plain = communicator.allocate(DataType::U32, LEN)?;
        assert!(matches!(communicator.put(outbox, plain.view(), Rank(me)), Err(Error::Usage(_))));
        Ok(())
    });
}

fn split_and_shrink(backend: Backend) {
    on_four(&over(backend, Transport::Tcp, Some(2)), |communicator| {
        let me = communicator.rank().0;
        let buffer = communicator.allocate(DataType::U32, 4)?;
        let members = |communicator: &mut Communicator| {
            let all = buffer.slice(0..communicator.ranks() as usize);
            let own = buffer.slice(communicator.rank().index()..communicator.rank().index() + 1);
            own.write(&[me])?;
            communicator.allgather(own, all).and_then(|()| all.read::<u32>())
        };
        let rail = communicator.split((me != 1).then_some(me % 2), -i64::from(me))?;
        assert_eq!(rail.is_none(), me == 1);
        if let Some(mut rail) = rail {
            assert_eq!(members(&mut rail)?, if me == 3 { vec![3] } else { vec![2, 0] });
            assert_eq!(rail.hardware().nodes.count(), rail.ranks());
        }
        communicator.host_group().allgather("go on", &())?;
        if me != 2 {
            assert_eq!(members(&mut communicator.shrink(&[Rank(2)])?)?, [0, 1, 3]);
        }
        communicator.host_group().allgather("end", &()).map(drop).map_err(Error::from)
    });
}

fn a_timeline_follows_each_lane(backend: Backend) {
    let timelines = on_four(&over(backend, Transport::Tcp, Some(2)), |communicator| {
        let buffer = communicator.allocate(DataType::F32, 4096)?;
        let call = Call::algorithm("allreduce_ring").tuning(forcing(Protocol::Bulk)).tag("test");
        let mut run = || {
            buffer.view().write(&[1.0_f32; 4096])?;
            let spans = communicator.run_timed(
                &call.operator(Operator::Sum),
                Some(buffer.view()),
                Some(buffer.view()),
            )?;
            assert_eq!(buffer.view().read::<f32>()?, [4.0; 4096]);
            Ok::<_, Error>(spans)
        };
        run().and_then(|_| run())
    });
    // The ring goes through the second node backwards, to keep to its rails.
    for (spans, previous) in timelines.iter().zip([2, 0, 3, 1]) {
        assert!(
            spans
                .iter()
                .tuple_windows()
                .all(|(a, b)| a.time.start <= a.time.end && a.time.end == b.time.start)
        );
        assert!(spans.iter().filter(|span| span.peer == Some(Rank(previous))).count() >= 6);
        assert!(spans.iter().any(|span| span.origin.as_deref() == Some("allreduce_ring.coll:7")));
    }
}

#[test]
fn a_transport_that_cannot_work_is_an_error_when_forced() {
    let mut config = over(Backend::Cpu, Transport::Verbs, None);
    config.network.nics = Some("none such".into());
    assert!(Library::new().communicators(2, &config).is_err());
    (config.transport, config.nodes) = (None, Some(2));
    let communicators = Library::new().communicators(2, &config).unwrap();
    assert_eq!(communicators[0].hardware().transports, ["tcp"]);
}

#[test]
fn parts_of_a_gpu_allocation_become_windows() {
    with_gpu(|| {
        on_ranks(&Library::new(), Backend::Cuda, 2, |communicator| {
            let allocation = communicator.window(DataType::F32, 3 << 20)?;
            let mut register = |start: usize| {
                let address = allocation.slice(start..start).address();
                #[allow(unsafe_code, reason = "it is what is tested")]
                // SAFETY: the allocation has these elements, and outlives the windows.
                unsafe {
                    communicator.register(address, DataType::F32, 1 << 20, ())
                }
            };
            let windows = [register(1024)?, register(2 << 20)?];
            let trial =
                trial(&Algorithm::load("allreduce_direct")?, 2, Rank(0), DataType::F32, 1_000_000);
            let call = Call::algorithm("allreduce_direct");
            let views = windows.each_ref().map(|window| Some(window.slice(0..trial.count)));
            assert!(communicator.choice(&call, views[0], views[1])?.recipe.target.registered.input);
            check(communicator, call, &trial, &windows)
        });
    });
}

#[test]
fn gpus_reduce_in_the_switch() {
    with_gpu(|| {
        let have_run = on_ranks(&Library::new(), Backend::Cuda, 2, |communicator| {
            if !communicator.hardware().has_multicast {
                return Ok(false);
            }
            let names = ["allreduce_nvls", "allgather_nvls", "reduce_scatter_nvls"];
            let types = [DataType::F32, DataType::Bf16, DataType::I64, DataType::U8];
            for (data_type, is_registered) in iproduct!(types, [false, true]) {
                let buffers = buffers(communicator, is_registered, data_type, 1 << 21)?;
                for (name, operator) in iproduct!(names, [Operator::Avg, Operator::Max]) {
                    let trial = trial(&Algorithm::load(name)?, 2, Rank(0), data_type, 1 << 19);
                    let call = Call::algorithm(name).tuning(forcing(Protocol::Bulk));
                    check(communicator, call, &Trial { operator, ..trial }, &buffers)?;
                }
            }
            Ok(true)
        });
        if have_run.contains(&false) {
            ignore("there are no two GPUs with multicast");
        }
    });
}
