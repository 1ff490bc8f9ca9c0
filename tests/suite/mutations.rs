//! The verifier rejects every damaged schedule that exhaustive exploration shows to be bad.

use hocket::{Algorithm, Protocol, Rank, Registered, Target};
use hocket_fuzz::{RandomProgram, random_target};
use hocket_plan::{Links, Move, NicReach, Proof, Schedule, Signal, SignalKind, Step, verify};
use itertools::{Itertools, iproduct};
use rand::rngs::SmallRng;
use rand::seq::{IndexedMutRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};

use crate::explorer::finds_fault;

pub const MUTATIONS: usize = 13;

/// Damages one lane, if it has what this kind of mutation needs.
pub fn mutate(schedule: &mut Schedule, kind: usize, random: &mut SmallRng) -> Option<()> {
    let rank = Rank(random.random_range(0..schedule.collective.ranks));
    let lane = schedule.ranks.iter_mut().flatten().choose(random)?;
    match kind {
        0 => return lane.closing.pop().map(drop),
        1 => return lane.agree_first.pop().map(drop),
        2 => {
            let first = (1..lane.steps.len()).choose(random)?;
            lane.steps.swap(first - 1, first);
            return Some(());
        }
        _ => {}
    }
    let step = lane.steps.choose_mut(random)?;
    match kind {
        3 => _ = step.waits.remove((0..step.waits.len()).choose(random)?),
        4 => _ = step.signals.remove((0..step.signals.len()).choose(random)?),
        5 => step.waits.choose_mut(random)?.credit ^= true,
        6 => step.moves.choose_mut(random)?.from.choose_mut(random)?.chunk ^= 1,
        7 => step.moves.choose_mut(random)?.to.choose_mut(random)?.chunk ^= 1,
        8 => step.waits.choose_mut(random)?.rank = rank,
        9 => step.moves.choose_mut(random)?.to.choose_mut(random)?.rank = rank,
        10 => step.moves.choose_mut(random)?.from.choose_mut(random)?.rank = rank,
        11 => step.waits.choose_mut(random)?.step.0 ^= 1,
        _ => {
            let Move { from: sources, keeps_order, .. } = step.moves.choose_mut(random)?;
            *keeps_order = Default::default();
            sources.push(sources[random.random_range(0..sources.len())]);
        }
    }
    Some(())
}

#[test]
fn bad_mutants_are_rejected() {
    let built_in = iproduct!(crate::support::untyped_algorithms().collect_vec(), [2, 2, 3]);
    let random = (0..150)
        .map(|seed| RandomProgram::new(seed, 3, 4))
        .map(|program| (program.algorithm(), program.ranks));
    let mut caught = [0; MUTATIONS];
    for ((algorithm, ranks), seed) in built_in.chain(random).zip(0..) {
        let random = &mut SmallRng::seed_from_u64(seed);
        let original = algorithm.compile(&random_target(ranks, random)).unwrap().schedule().clone();
        let Some(is_bad) = finds_fault(&original) else { continue };
        assert!(!is_bad, "seed {seed}: a verified schedule goes wrong\n{}", original.to_ron());
        for kind in (0..3 * MUTATIONS).map(|round| round % MUTATIONS) {
            let mut mutant = original.clone();
            if mutate(&mut mutant, kind, random).is_some() && finds_fault(&mutant) == Some(true) {
                assert!(
                    verify(mutant.clone()).is_err(),
                    "seed {seed}: a bad schedule passes\n{}",
                    mutant.to_ron()
                );
                caught[kind] += 1;
            }
        }
    }
    assert!(
        caught.iter().all(|&count| count >= 10),
        "too few bad mutants of some kind: {caught:?}"
    );
}

fn compiled(name: &str, ranks: u32, registered: Registered, protocol: Protocol) -> Schedule {
    let mut target = Target::new(ranks);
    (target.registered, target.protocol) = (registered, protocol);
    let algorithm = Algorithm::load(name).unwrap();
    algorithm.compile(&target).unwrap().schedule().clone()
}

#[test]
fn no_wait_of_a_built_in_algorithm_is_redundant() {
    let names = crate::support::untyped_algorithms()
        .map(|algorithm| algorithm.name().to_string())
        .collect_vec();
    for (name, registered, protocol) in iproduct!(
        &names,
        [Registered::NEITHER, Registered::BOTH],
        [Protocol::Bulk, Protocol::Packets]
    ) {
        let original = compiled(name, 4, registered, protocol);
        for (rank, id, lane) in original.lanes() {
            let waits = lane
                .steps
                .iter()
                .enumerate()
                .flat_map(|(at, step)| (0..step.waits.len()).map(move |wait| (Some(at), wait)));
            for (step, wait) in waits.chain((0..lane.closing.len()).map(|wait| (None, wait))) {
                let mut mutant = original.clone();
                let lane = &mut mutant.ranks[rank.index()][id.index()];
                let dropped = match step {
                    Some(step) => lane.steps[step].waits.remove(wait),
                    None => lane.closing.remove(wait),
                };
                assert!(
                    verify(mutant).is_err(),
                    "{name}, {registered:?}, {protocol}: rank {rank} does not need {dropped:?}"
                );
            }
        }
    }
}

/// Faults that no interleaving on a sequentially consistent machine would show.
#[test]
fn fences_links_and_averages_are_checked_too() {
    let first_finding = |damage: &dyn Fn(&mut Schedule)| {
        let mut schedule = compiled("allreduce_ring", 3, Registered::NEITHER, Protocol::Bulk);
        damage(&mut schedule);
        let finding = verify(schedule).unwrap_err().findings.remove(0);
        (finding.proof, finding.message)
    };
    type Damage = &'static dyn Fn(&mut Schedule);
    let cases: [(Damage, _, _); 5] = [
        (
            &|schedule| schedule.ranks[0][0].steps[0].signals[0].kind = SignalKind::Done,
            Proof::Race,
            "nothing orders that",
        ),
        (&|schedule| schedule.ranks[1][0].agree_first.clear(), Proof::Race, "without agreeing"),
        (
            &|schedule| schedule.links = Links::Only(vec![(Rank(0), Rank(1)), (Rank(2), Rank(1))]),
            Proof::Bounds,
            "0 and 2",
        ),
        (
            &|schedule| {
                schedule.ranks[0][0].steps[1].moves[0].applies = hocket_plan::Function::Finish
            },
            Proof::Result,
            "averages",
        ),
        (&|schedule| schedule.ranks[0][0].steps[0].moves[0].piece ^= 2, Proof::Bounds, "piece"),
    ];
    for (damage, proof, words) in cases {
        let found = first_finding(damage);
        assert!(found.0 == proof && found.1.contains(words), "{found:?}");
    }
}

#[test]
fn what_a_network_or_a_switch_cannot_do_is_rejected() {
    let reject = |text: &str, nodes, damage: &dyn Fn(&mut Schedule), words: &str| {
        let mut target = Target::new(3).on_nodes(nodes).unwrap();
        (target.registered, target.nic_reach, target.in_place) =
            (Registered::BOTH, NicReach::Windows, false);
        let verified = Algorithm::parse("test.coll", text).unwrap().compile(&target).unwrap();
        let mut schedule = verified.schedule().clone();
        damage(&mut schedule);
        let message = verify(schedule).unwrap_err().findings.remove(0).message;
        assert!(message.contains(words), "{message}");
    };
    let fork = "collective fork: input[1] -> output[1] { output[[1, 2]] = input[0] }";
    reject(
        fork,
        3,
        &|schedule| schedule.nic_reach = NicReach::Scratch,
        "needs the network to reach",
    );
    let write_here =
        |schedule: &mut Schedule| schedule.ranks[0][0].steps[0].moves[0].to[0].rank = Rank(0);
    reject(fork, 3, &write_here, "neither a put nor a get");

    // Rank 1's word that rank 0 has finished does not follow rank 0's put to rank 2.
    let hearsay = |schedule: &mut Schedule| {
        let wait = schedule.ranks[1][0].closing.remove(0);
        let signals = [Signal { to: Rank(2), kind: SignalKind::Data }].into_iter().collect();
        schedule.ranks[1][0].steps.push(Step {
            waits: [wait].into_iter().collect(),
            signals,
            ..Step::default()
        });
        schedule.ranks[2][0].closing[0].rank = Rank(1);
        schedule.ranks[2][0].agree_first.push(Rank(1));
    };
    reject(fork, 3, &hearsay, "rank 2 can finish the call before that");
    reject(
        fork,
        1,
        &|schedule| schedule.ranks[0][0].steps[0].moves[0].multicast.to = true,
        "multicasts something other",
    );
}

#[test]
fn the_nvls_algorithms_use_the_switch_on_any_buffers() {
    let cases =
        [("allreduce_nvls", [4, 4]), ("allgather_nvls", [0, 4]), ("reduce_scatter_nvls", [4, 0])];
    for ((name, expected), registered) in iproduct!(cases, [Registered::NEITHER, Registered::BOTH])
    {
        let schedule = compiled(name, 4, registered, Protocol::Bulk);
        let moves =
            schedule.lanes().flat_map(|(.., lane)| &lane.steps).flat_map(|step| &step.moves);
        let count = |[from, to]: [u32; 2], one: &Move| {
            [from + u32::from(one.multicast.from), to + u32::from(one.multicast.to)]
        };
        assert_eq!(moves.fold([0, 0], count), expected, "{name}, {registered:?}");
    }
}

#[test]
fn reading_an_input_after_an_in_place_write_is_rejected() {
    let text = "collective swap: input[2] -> output[2] { output[0] = input[0][[1, 0]] }";
    let mut target = Target::new(1);
    target.in_place = false;
    let mut schedule =
        Algorithm::parse("swap.coll", text).unwrap().compile(&target).unwrap().schedule().clone();
    let steps = &mut schedule.ranks[0][0].steps;
    let moves = steps[0].moves.split_off(1);
    steps.push(Step { moves, ..Step::default() });
    assert!(verify(schedule.clone()).is_ok());
    schedule.in_place = true;
    assert!(verify(schedule).unwrap_err().findings[0].message.contains("in an in-place call"));
}
