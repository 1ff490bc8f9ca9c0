//! What the manual and the examples show is what happens.

use hocket::{Algorithm, Protocol, Target};
use itertools::Itertools;

#[path = "../../examples/communicator.rs"]
mod communicator;
#[path = "../../examples/generated.rs"]
mod generated;

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let opening = format!("```{language}\n");
    let found = page.split(&opening).skip(1).map(|rest| rest.split("```").next().unwrap());
    let found = found.collect_vec();
    assert!(!found.is_empty());
    found
}

/// Runs the commands of a page, and compares their output with what it shows.
fn commands_of(page: &str) {
    std::fs::create_dir_all("target").unwrap();
    let hocket = std::path::Path::new(env!("CARGO_BIN_EXE_hocket"));
    trycmd::TestCases::new().register_bin("hocket", hocket).case(page).run();
}

#[test]
fn the_examples_in_rust_run() {
    crate::support::with_any_backend(|| communicator::main().unwrap());
    generated::main().unwrap();
}

#[test]
fn the_tutorial_shows_the_examples_and_their_output() {
    let files = [
        include_str!("../../examples/tutorial/first_try.coll"),
        include_str!("../../examples/grid.coll"),
        include_str!("../../examples/tutorial/norm.coll"),
    ];
    assert_eq!(blocks(include_str!("../../docs/tutorial.md"), "coll"), files);
    let mended = files[0].replace("reduce(input[column])", "reduce(output[column])");
    Algorithm::parse("mended.coll", &mended).unwrap().compile(&Target::new(4)).unwrap();

    crate::support::with_any_backend(|| commands_of("docs/tutorial.md"));
}

#[test]
fn the_page_on_synthesis_shows_its_output() {
    commands_of("docs/synthesis.md");
}

#[test]
fn the_pages_on_algorithms_show_their_output() {
    for page in ["docs/algorithms.md", "docs/msccl.md", "docs/schedules.md"] {
        commands_of(page);
    }
}

#[test]
fn the_expressions_in_the_reference_have_the_values_shown() {
    let tables = include_str!("../../docs/language.md").split("| Expression | Value |").skip(1);
    let rows = tables.flat_map(|rest| rest.lines().skip(2).take_while(|row| !row.is_empty()));
    let requirement = |row: &str| {
        let (expression, value) = row.split('`').skip(1).step_by(2).next_tuple().unwrap();
        format!("require ({expression}) == ({value}), \"the manual shows another value\"\n")
    };
    let body: String = rows.map(requirement).collect();
    assert!(!body.is_empty());
    let program = format!("algorithm values: broadcast {{\n{body}output = input[root]\n}}");
    let outcome = Algorithm::parse("values.coll", &program)
        .and_then(|algorithm| algorithm.compile(&Target::new(4).on_nodes(2).unwrap()));
    outcome.unwrap_or_else(|error| panic!("{error}"));
}

#[test]
fn the_programs_in_the_reference_verify() {
    for page in [
        include_str!("../../README.md"),
        include_str!("../../docs/architecture.md"),
        include_str!("../../docs/experts.md"),
        include_str!("../../docs/formulas.md"),
        include_str!("../../docs/introduction.md"),
        include_str!("../../docs/language.md"),
    ] {
        for example in blocks(page, "coll") {
            let outcome = Algorithm::parse("example.coll", example)
                .and_then(|algorithm| algorithm.compile(&Target::new(4).on_nodes(2).unwrap()));
            outcome.unwrap_or_else(|error| panic!("{error}"));
        }
    }
}

#[test]
fn the_catalogue_has_every_algorithm_with_its_costs() {
    let catalogue = include_str!("../../docs/algorithms.md");
    let row = |algorithm: Algorithm| {
        let costs = |nodes| {
            let mut target = Target::new(16).on_nodes(nodes).unwrap();
            target.protocol = Protocol::Packets;
            algorithm.compile(&target).unwrap().costs()
        };
        let (near, far) = (costs(1), costs(4));
        format!(
            "| [`{}`](../algorithms/library/{}) | {} | {:.2} | {} | {} |",
            algorithm.name(),
            algorithm.sources(&algorithm.compile(&Target::new(1)).unwrap())[0].0,
            near.steps,
            near.traffic,
            far.steps,
            far.messages,
        )
    };
    let missing = Algorithm::built_in().map(row).filter(|row| !catalogue.contains(row)).join("\n");
    assert!(missing.is_empty(), "the catalogue lacks\n{missing}");
    assert_eq!(catalogue.matches("../algorithms/library/").count(), Algorithm::built_in().count());
}
