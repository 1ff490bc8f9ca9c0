//! A schedule with a symmetry means, proves and predicts what it does with every rank written out.

use std::sync::Arc;
use std::time::Duration;

use hocket::{Algorithm, Backend, Call, DataType, Library, Rank, Target, Transport, Verified};
use hocket_dsl::Program;
use hocket_fuzz::{SymmetricProgram, expands_alike, symmetric_target};
use hocket_plan::abi::RankProgram;
use hocket_plan::{Proof, Schedule, Symmetry, verify};
use hocket_tuner::{Limits, Model, SimulatedMachine, Switching};
use itertools::{Itertools, chain, iproduct};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::mutations::{MUTATIONS, mutate};
use crate::support::*;

/// Numbers of nodes, each with the number of ranks on a node.
const SHAPES: [(u32, u32); 6] = [(1, 5), (1, 8), (4, 2), (3, 3), (6, 2), (2, 4)];

fn written_out(schedule: &Schedule) -> Schedule {
    schedule.restricted_to(Symmetry::default())
}

fn topology(name: &str) -> Arc<hocket::Topology> {
    Arc::new(hocket::load_topology(name).unwrap())
}

#[test]
fn built_in_programs_do_the_same_with_and_without_symmetry() {
    let library = Arc::new(Program::library(hocket_algorithms::files()).unwrap());
    let random = &mut SmallRng::seed_from_u64(0);
    let flat = SHAPES.map(|(nodes, width)| symmetric_target(nodes, width, random));
    let wired =
        ["torus:3x4", "hypercube:3", "dgx-1:2", "dgx-h100:4"].map(|it| topology(it).target());
    for (algorithm, mut target) in iproduct!(library.algorithms().collect_vec(), chain(flat, wired))
    {
        target.uses_symmetry = true;
        assert!(expands_alike(&algorithm, &target).is_some(), "{} on {target:?}", algorithm.name());
    }
}

#[test]
fn random_programs_do_the_same_with_and_without_symmetry() {
    let programs =
        (0..6000).map(|seed| SymmetricProgram::arbitrary(&mut SmallRng::seed_from_u64(seed)));
    let symmetric = programs.filter(SymmetricProgram::check_expansion).count();
    assert!((1000..5000).contains(&symmetric), "{symmetric} programs have a symmetry");
}

/// Panics unless the verifier also accepts the schedule of all ranks, with the same findings.
fn assert_same_proof(verified: &Verified) {
    let schedule = verified.schedule();
    let full = verify(written_out(schedule)).unwrap_or_else(|why| panic!("{why}\n{schedule:?}"));
    assert_eq!(verified.costs(), full.costs());
    assert_eq!(verified.reduction_order().ok(), full.reduction_order().ok(), "{}", schedule.name);
    for rank in (0..schedule.collective.ranks).map(Rank) {
        let [own, expected] = [verified, &full].map(|it| RankProgram::new(it, rank).unwrap());
        assert_eq!((&own.table, &own.peers), (&expected.table, &expected.peers));
        // A bundle has only the kernels of the representatives.
        let representative = RankProgram::new(verified, schedule.symmetry.split(rank).of).unwrap();
        assert_eq!(own.shape, representative.shape);
    }
}

/// Compiles the built-in algorithms and correct random programs, and keeps those with a symmetry.
fn symmetric_schedules(programs: u64) -> impl Iterator<Item = Arc<Verified>> {
    let built_in = iproduct!(crate::support::untyped_algorithms().collect_vec(), SHAPES).zip(0..);
    let built_in = built_in.map(|((algorithm, (nodes, width)), seed)| {
        (algorithm, symmetric_target(nodes, width, &mut SmallRng::seed_from_u64(seed)))
    });
    let random = (0..programs).map(|seed| {
        let program = SymmetricProgram::correct(&mut SmallRng::seed_from_u64(seed));
        program.check_expansion();
        (program.algorithm(), program.target)
    });
    let compiled = chain(built_in, random).map(|(algorithm, target)| {
        algorithm.compile(&target).unwrap_or_else(|error| panic!("{error}\n{target:?}"))
    });
    compiled.filter(|verified| !verified.schedule().symmetry.is_trivial())
}

#[test]
fn both_verifiers_accept_what_the_compiler_makes() {
    let count = symmetric_schedules(1000).inspect(|verified| assert_same_proof(verified)).count();
    assert!(count > 800, "only {count} schedules have a symmetry");
}

#[test]
fn forwarding_keeps_the_symmetry_of_a_torus() {
    for (name, machine) in
        iproduct!(["allreduce_direct", "alltoall_direct"], ["torus:4x6", "dgx-1:4"])
    {
        let target = topology(machine).target();
        let verified = Algorithm::load(name).unwrap().compile(&target).unwrap();
        assert!(verified.schedule().ranks.len() <= 8, "{name} on {machine}");
        assert_same_proof(&verified);
    }
}

#[test]
fn both_verifiers_agree_on_ten_thousand_mutants() {
    let mut verdicts = Vec::new();
    for (verified, seed) in symmetric_schedules(400).zip(0..) {
        let random = &mut SmallRng::seed_from_u64(seed);
        for kind in (0..2 * MUTATIONS).map(|round| round % MUTATIONS) {
            let mut mutant = verified.schedule().clone();
            if mutate(&mut mutant, kind, random).is_some() {
                let verdict = |it| verify(it).err().map(|rejection| rejection.findings[0].proof);
                let (full, own) = (verdict(written_out(&mutant)), verdict(mutant.clone()));
                assert_eq!(own.is_some(), full.is_some(), "{own:?}, {full:?}: {}", mutant.to_ron());
                verdicts.push(own);
            }
        }
    }
    assert!(verdicts.len() >= 10_000, "there are only {} mutants", verdicts.len());
    for verdict in [Proof::Bounds, Proof::Progress, Proof::Race, Proof::Result].map(Some) {
        assert!(verdicts.iter().filter(|&&it| it == verdict).count() > 100, "{verdict:?}");
    }
    assert!(verdicts.iter().filter(|it| it.is_none()).count() > 100);
}

#[test]
fn a_symmetry_that_the_machine_or_the_collective_lacks_is_refused() {
    let compiled = |name: &str, target: Target| {
        Algorithm::load(name).unwrap().compile(&target).unwrap().schedule().clone()
    };
    let mut on_nodes = compiled("allgather_pat", Target::new(24));
    on_nodes.domains = hocket::Partition::even(24, 3).unwrap();
    let mut on_torus = compiled("alltoall_direct", topology("torus:4x6").target());
    let hocket_plan::Links::Only(links) = &mut on_torus.links else { panic!("it has gaps") };
    links.pop();
    let mut rooted = compiled("allreduce_one_shot", Target::new(24));
    rooted.collective = hocket_plan::Collective::standard(hocket::Kind::Reduce, 24, Rank(0));
    let cases =
        [(on_nodes, "domains to domains"), (on_torus, "links to links"), (rooted, "reduce")];
    for (schedule, cause) in cases {
        assert!(verify(schedule).unwrap_err().to_string().contains(cause), "{cause}");
    }
}

#[test]
fn the_main_algorithms_have_at_most_two_nodes_of_representatives() {
    let target = topology("dgx-h100:64").target();
    for algorithm in
        crate::support::untyped_algorithms().filter(|it| it.kind().is_some_and(|it| !it.has_root()))
    {
        let is_irregular = ["tree", "swing"].iter().any(|it| algorithm.name().contains(it));
        if !is_irregular {
            let representatives = algorithm.compile(&target).unwrap().schedule().ranks.len();
            assert!(representatives <= 16, "{} has {representatives}", algorithm.name());
        }
    }
}

#[test]
fn a_mistake_on_one_of_many_ranks_is_found() {
    let text = "algorithm wrong: allgather {\n\
                for r in all { if r != 37 { output[all][r] = input[r] } }\n}";
    let algorithm = Algorithm::parse("wrong.coll", text).unwrap();
    let error = |ranks| algorithm.compile(&Target::new(ranks)).unwrap_err().to_string();
    assert!(error(64).contains("output[0][37] is never written"), "{}", error(64));
    assert!(error(50_000).contains("wrong.coll:2 does not treat the ranks alike"));
}

#[test]
fn simulating_the_representatives_predicts_the_time_of_all_ranks() {
    let leaves = tempfile::NamedTempFile::with_suffix(".ron").unwrap();
    let text = topology("dgx-h100:8").to_ron();
    let text = text.replace("oversubscription: 1.0", "nodes_per_leaf: 2, oversubscription: 4.0");
    assert!(text.contains("nodes_per_leaf: 2"));
    std::fs::write(leaves.path(), text).unwrap();
    let names = ["allreduce_rings", "allreduce_nvls_ring", "allgather_pat", "alltoall_two_step"];
    let machines = ["dgx-h100:6", "aws-p4d:4", leaves.path().to_str().unwrap()];
    let mut errors = Vec::new();
    for (name, machine, bytes) in iproduct!(names, machines, [4 << 10, 1 << 30]) {
        let machine = SimulatedMachine::new(topology(machine));
        let verified =
            Algorithm::load(name).unwrap().compile(&machine.hardware().target()).unwrap();
        let full = verify(written_out(verified.schedule())).unwrap();
        let [own, full] =
            [&*verified, &full].map(|it| Model::new(it, &machine, Switching::Reduces).unwrap());
        let best = full.best_launch(bytes, Limits::up_to(32)).unwrap();
        let ratio = own.simulate(bytes, best.launch).unwrap().time_us / best.time_us;
        // Ranks that are ready together take their turns in another order than representatives do.
        let name = format!("{name} of {bytes} on {}", machine.topology().name());
        assert!((ratio - 1.0).abs() < 0.15, "{name}: {ratio}");
        errors.push((ratio - 1.0).abs());
    }
    assert!(errors.iter().sum::<f64>() < 0.03 * errors.len() as f64, "{errors:?}");
}

on_both!(instantiated_schedules_run_right);

fn instantiated_schedules_run_right(backend: Backend) {
    // At most 16 ranks can share a GPU, and so few have no symmetry unless it is asked for.
    let (nodes, width) = (4, 2);
    let mut target = Target::new(nodes * width).on_nodes(nodes).unwrap();
    target.uses_symmetry = true;
    let folder = tempfile::tempdir().unwrap();
    let stored = crate::support::untyped_algorithms().filter_map(|algorithm| {
        let (verified, path) = (algorithm.compile(&target).unwrap(), folder.path().join("it.ron"));
        std::fs::write(&path, verified.schedule().to_ron()).unwrap();
        (!verified.schedule().symmetry.is_trivial())
            .then(|| Algorithm::load(path.to_str().unwrap()).unwrap())
    });
    let stored = stored.collect_vec();
    assert!(stored.len() > 30);
    let mut config = config(backend, Duration::from_secs(60));
    (config.transport, config.nodes) = (Some(Transport::Shuffled), Some(nodes));
    let library = stored.iter().cloned().fold(Library::new(), Library::with);
    hocket::on_each_rank(library.communicators(target.ranks, &config).unwrap(), |communicator| {
        let buffers = buffers(communicator, false, DataType::F32, 1 << 13)?;
        for algorithm in stored.iter().filter(|it| !it.name().starts_with("barrier")) {
            let trial = trial(algorithm, target.ranks, Rank(0), DataType::F32, 777);
            check(communicator, Call::algorithm(algorithm.name()), &trial, &buffers)?;
        }
        Ok(())
    })
    .unwrap();
}
