//! The built-in algorithms are right and free of races in every form that they can take.

use hocket::{
    Algorithm, Call, Communicator, DataType, Direction, Engine, Error, Operation, Operator,
    Protocol, Rank, Tuning,
};
use hocket_engine::trial::Trial;
use hocket_virtual::Fault;
use itertools::{Itertools, iproduct};
use strum::VariantArray;

use super::{TWO_NODES, on_machine};
use crate::support::{buffers, check, forcing, protocols, trial};

/// A protocol, a direction, an engine, and whether the buffers are registered.
type Form = (Protocol, Option<Direction>, Engine, bool);

fn forms(communicator: &Communicator) -> Vec<Form> {
    let directions = [Some(Direction::Push), Some(Direction::Pull)];
    let bulk = iproduct!([Protocol::Bulk], directions, Engine::VARIANTS.to_vec(), [false, true]);
    let flagged = protocols(communicator)[1..].to_vec();
    bulk.chain(iproduct!(flagged, [None], [Engine::Threads], [false, true])).collect()
}

/// Queues three calls without waiting in between, so that the third reuses the first one's scratch
/// memory, and then makes a call with other data. Returns false if the algorithm cannot run in this
/// form.
fn run_form(
    communicator: &mut Communicator,
    algorithm: &Algorithm,
    (protocol, direction, engine, is_registered): Form,
    number: usize,
) -> Result<bool, Error> {
    let (rank, ranks) = (communicator.rank(), communicator.ranks());
    let data_type = DataType::VARIANTS[number % DataType::VARIANTS.len()];
    let operator = Operator::VARIANTS[number / 5 % Operator::VARIANTS.len()];
    // Most counts are aligned, because only an aligned call uses the switch or the TMA.
    let count =
        if number % 4 == 3 && engine != Engine::Tma { 1001 } else { 1024 } / data_type.bytes();
    let trial = Trial {
        operator: algorithm.kind().filter(|it| it.reduces()).map_or(Operator::Sum, |_| operator),
        ..trial(algorithm, ranks, Rank(1), data_type, count)
    };
    let mut tuning = Tuning::default();
    (tuning.protocol, tuning.direction, tuning.engine) = (Some(protocol), direction, Some(engine));
    // A small slice gives the call several tiles.
    (tuning.max_blocks, tuning.slice_bytes) = (Some(2), number.is_multiple_of(3).then_some(256));
    if (protocol, engine) == (Protocol::Bulk, Engine::Threads) && number % 5 < 2 {
        (tuning.pipeline, tuning.max_blocks) = (Some(true), Some(4));
    }
    let call =
        trial.configure(Call::algorithm(algorithm.name()).root(Rank(1)).tuning(tuning), rank);

    let buffers = buffers(communicator, is_registered, data_type, trial.capacity())?;
    let own = trial.set_up(rank, &buffers)?;
    let input = Some(own.input).filter(|_| trial.collective.uses_input(rank));
    let output = Some(own.output).filter(|_| trial.collective.uses_output(rank));
    match communicator.choice(&call, input, output) {
        Err(Error::Usage(_)) if engine != Engine::Threads => return Ok(false),
        outcome => outcome?,
    };
    // A GPU loads the specialised kernel only while no call is running.
    communicator.synchronize()?;
    (0..3).try_for_each(|_| communicator.run(&call, input, output))?;
    assert_eq!(own.wrong()?, 0, "wrong elements on rank {rank} of {call:?} in {trial:?}");
    check(communicator, call, &Trial { seed: !trial.seed, ..trial }, &buffers).map(|()| true)
}

/// Runs each of some algorithms in `count` of its forms. The algorithms take the forms in turn.
pub fn run_forms(
    communicator: &mut Communicator,
    is_wanted: impl Fn(usize, &str) -> bool,
    count: usize,
) -> Result<(), Error> {
    let (forms, mut used) = (forms(communicator), Vec::new());
    let algorithms = crate::support::untyped_algorithms()
        .enumerate()
        .filter(|(at, it)| is_wanted(*at, it.name()));
    for (at, algorithm) in algorithms {
        let before = used.len();
        // Few algorithms can run on the other engines, so the forms with the fewest runs come
        // first.
        let runs = |form: &Form| used.iter().filter(|&it| it == form).count();
        for form in forms.iter().copied().sorted_by_key(runs) {
            if used.len() - before < count
                && run_form(communicator, &algorithm, form, at + used.len())?
            {
                used.push(form);
            }
        }
        assert!(used.len() > before, "{} did not run", algorithm.name());
    }
    Ok(())
}

fn misaligned_calls_in_place(communicator: &mut Communicator) -> Result<(), Error> {
    let names = ["allreduce_direct", "allgather_direct", "alltoall_direct"];
    let types = [DataType::F16, DataType::I32];
    for (name, data_type, &protocol) in iproduct!(names, types, protocols(communicator)) {
        let trial = trial(&Algorithm::load(name)?, communicator.ranks(), Rank(0), data_type, 5003);
        let trial = Trial { in_place: true, offset: 1, ..trial };
        let buffers = buffers(communicator, false, data_type, trial.capacity())?;
        let mut tuning = forcing(protocol);
        tuning.max_blocks = Some(1);
        check(communicator, Call::algorithm(name).tuning(tuning), &trial, &buffers)?;
    }
    Ok(())
}

#[test]
fn misaligned_calls_in_place_do_not_race_with_themselves() {
    on_machine("gb200-nvl72:1", &[], misaligned_calls_in_place);
}

/// Pipelines algorithms over enough tiles to reuse every slot, with and without an odd tail.
fn pipelined(communicator: &mut Communicator, names: &[&str]) -> Result<(), Error> {
    for (&name, is_registered) in iproduct!(names, [false, true]) {
        let (ranks, count) = (communicator.ranks(), if is_registered { 1024 } else { 1027 });
        let trial = trial(&Algorithm::load(name)?, ranks, Rank(0), DataType::F32, count);
        let buffers = buffers(communicator, is_registered, DataType::F32, trial.capacity())?;
        let mut tuning = forcing(Protocol::Bulk);
        (tuning.pipeline, tuning.max_blocks, tuning.slice_bytes) = (Some(true), Some(4), Some(128));
        check(communicator, Call::algorithm(name).tuning(tuning), &trial, &buffers)?;
    }
    Ok(())
}

#[test]
fn phases_overlap_through_the_switch() {
    on_machine("gb200-nvl72:1", &[], |communicator| pipelined(communicator, &["allreduce_nvls"]));
}

#[test]
fn phases_overlap_across_a_network() {
    let names = ["allreduce_hierarchical", "alltoall_two_step"];
    on_machine(TWO_NODES, &[], |communicator| pipelined(communicator, &names));
}

#[test]
#[ignore = "it takes a minute"]
fn phases_overlap_through_switches_and_a_network() {
    let names = ["allreduce_nvls_ring", "allreduce_nvls_one_shot", "allreduce_nvls_tree"];
    on_machine("dgx-h100:2", &[], |communicator| pipelined(communicator, &names));
}

/// The clock starts 4,096 ticks before the flags are first cleared, and each tile takes a tick. The
/// root of a short broadcast does not wait for its peers' posts, which the next call may clear.
#[test]
fn clearing_the_flags_races_with_no_late_post() {
    on_machine("ring:2", &[], |communicator| {
        let trial =
            trial(&Algorithm::load("broadcast_direct")?, 2, Rank(0), DataType::U8, 16 * 700);
        let buffers = buffers(communicator, false, DataType::U8, trial.capacity())?;
        let mut tuning = forcing(Protocol::Packets);
        (tuning.max_blocks, tuning.slice_bytes, tuning.threads) = (Some(1), Some(16), Some(256));
        let call = Call::algorithm("broadcast_direct").tuning(tuning);
        let own = trial.set_up(communicator.rank(), &buffers)?;
        let [short_input, short_output] = buffers.each_ref().map(|it| it.slice(0..16));
        for _ in 0..8 {
            communicator.run(&call, Some(short_input), Some(short_output))?;
            communicator.run(&call, Some(own.input), Some(own.output))?;
        }
        own.wrong().map(|wrong| assert_eq!(wrong, 0))
    });
}

#[test]
fn each_algorithm_in_one_form_on_a_dgx() {
    on_machine("dgx-h100", &[], |communicator| {
        assert!(communicator.hardware().has_multicast);
        run_forms(communicator, |_, _| true, 1)
    });
}

#[test]
fn every_form_through_the_switch() {
    let is_wanted = |_, name: &str| ["allreduce_nvls", "allgather_nvls"].contains(&name);
    on_machine("gb200-nvl72:1", &[], |communicator| run_forms(communicator, is_wanted, usize::MAX));
}

/// Its peers get a signal with a fence and then one without, from different threads.
#[test]
fn every_form_of_recursive_halving() {
    let is_wanted = |_, name: &str| name == "reduce_scatter_halving";
    on_machine("dgx-h100", &[], |communicator| run_forms(communicator, is_wanted, usize::MAX));
}

#[test]
fn some_algorithms_across_a_network() {
    on_machine(TWO_NODES, &[], |communicator| run_forms(communicator, |at, _| at % 4 == 1, 1));
}

#[test]
#[ignore = "it takes several minutes"]
fn every_algorithm_in_every_form_on_a_dgx() {
    on_machine("dgx-h100", &[], |communicator| run_forms(communicator, |_, _| true, usize::MAX));
}

#[test]
#[ignore = "it takes several minutes"]
fn every_algorithm_in_every_form_across_a_network() {
    on_machine(TWO_NODES, &[], |communicator| run_forms(communicator, |_, _| true, usize::MAX));
}

/// Each rank sends a short and a long message to each other rank, several times.
pub fn exchange(communicator: &mut Communicator) -> Result<(), Error> {
    let (rank, ranks) = (communicator.rank().0, communicator.ranks());
    for (round, len) in [7, 7, 20_001, 7, 20_001].into_iter().enumerate() {
        let message = |from: u32| (0..len as u32).map(move |at| at * 7 + from + round as u32);
        // A NIC reads the last long message straight from its window.
        let [from, to] = buffers(communicator, round == 4, DataType::U32, len * ranks as usize)?;
        from.slice(0..len).write(&message(rank).collect_vec())?;
        let part = |peer: u32| to.slice(len * peer as usize..len * (peer as usize + 1));
        communicator.group((0..ranks).flat_map(|peer| {
            [
                Operation::Send(from.slice(0..len), Rank(peer)),
                Operation::Receive(part(peer), Rank(peer)),
            ]
        }))?;
        assert!(to.view().read::<u32>()?.into_iter().eq((0..ranks).flat_map(message)));
    }
    Ok(())
}

#[test]
fn sends_and_receives_on_two_nodes() {
    on_machine(TWO_NODES, &[], exchange);
}

#[test]
fn sends_and_receives_without_peer_access() {
    on_machine(TWO_NODES, &[Fault::NoPeerAccess], exchange);
}

#[test]
fn sends_and_receives_keep_to_rails_that_are_not_joined() {
    on_machine(TWO_NODES, &[Fault::SeparateRails], exchange);
}
