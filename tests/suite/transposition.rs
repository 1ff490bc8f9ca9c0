//! A program's transpose is verified against the transpose of its collective's definition.

use hocket::{Algorithm, Error, Rank, Target};
use hocket_fuzz::{RandomProgram, random_target};
use hocket_plan::{Collective, Custom, Definition, Kind};
use itertools::iproduct;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use strum::VariantArray;

use crate::command_line::json;

/// The same collective, with its outputs written out.
fn as_custom(collective: &Collective) -> Collective {
    let (input_parts, output_parts) = (collective.input_parts(), collective.output_parts());
    let parts = iproduct!(0..collective.ranks, 0..output_parts);
    let outputs = parts.map(|(rank, part)| collective.required(Rank(rank), part)).collect();
    let custom =
        Custom { name: String::new(), input_parts, output_parts, outputs, ..Custom::default() };
    Collective { ranks: collective.ranks, definition: Definition::Custom(custom) }
}

#[test]
fn the_standard_collectives_are_each_others_transposes() {
    for &kind in Kind::VARIANTS {
        let forward = Collective::standard(kind, 5, Rank(3));
        assert_eq!(as_custom(&as_custom(&forward).transposed()), as_custom(&forward.transposed()));
    }
}

#[test]
fn every_built_in_algorithm_has_a_verified_transpose() {
    for (forward, (ranks, nodes)) in
        iproduct!(crate::support::untyped_algorithms(), [(4, 1), (8, 2), (24, 3)])
    {
        let mut target = Target::new(ranks).on_nodes(nodes).unwrap();
        target.root = Rank(1);
        match forward.transposed().unwrap().compile(&target) {
            Ok(verified) => {
                assert_eq!(
                    verified.schedule().collective.kind(),
                    forward.kind().map(Kind::transposed)
                );
            }
            Err(Error::Usage(_)) => assert!(forward.compile(&target).is_err()),
            Err(error) => panic!("{}: {error}", forward.name()),
        }
    }
}

#[test]
fn random_programs_have_verified_transposes() {
    for seed in 0..1000 {
        let program = RandomProgram::new(seed, 6, 12);
        let target = random_target(program.ranks, &mut SmallRng::seed_from_u64(seed));
        let outcome = program.algorithm().transposed().unwrap().compile(&target);
        outcome.unwrap_or_else(|error| panic!("{target:?}:\n{}\n{error}", program.text));
    }
}

#[test]
fn a_transpose_keeps_the_routes() {
    let costs = |name| {
        let check = json(&format!("check {name} --ranks 8"));
        [check["steps"].clone(), check["traffic"].clone()]
    };
    assert_eq!(costs("allgather_ring --transposed"), costs("reduce_scatter_ring"));
    assert_eq!(costs("allreduce_ring --transposed"), costs("allreduce_ring"));
    assert_eq!(json("run allgather_ring --transposed --backend cpu")["wrong"], 0);
}

#[test]
fn the_transpose_of_a_wrong_program_is_refused() {
    let wrong = Algorithm::load("tests/programs/wrong/ring.coll").unwrap();
    let outcome = wrong.transposed().unwrap().compile(&Target::new(4));
    assert!(matches!(outcome, Err(Error::Algorithm(_))));
}
