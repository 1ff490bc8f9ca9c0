//! The simulator's choice for a call, and `hocket explain`.

use std::path::Path;

use hocket::{Algorithm, DataType, Engine, Hardware, Kind, Library, Partition, Registered};
use hocket_plan::Shape;
use hocket_runtime::Query;
use itertools::Itertools;
use serde_json::Value;

use crate::simulation::json;

/// On a full mesh, this uses all of the root's links.
const SPREAD: &str = "algorithm spread: broadcast(chunks = ranks - 1) {
    output[root] = input[root]
    for (c, relay) in enumerate(rotate(all, root)[1..]) {
        output[relay][c] = input[root][c]
        for to in all { if to != root and to != relay { output[to][c] = output[relay][c] } }
    }
}";

fn explain(arguments: &str) -> Value {
    json(Path::new(env!("CARGO_MANIFEST_DIR")), &format!("explain {arguments}"))
}

fn candidate<'a>(explained: &'a Value, algorithm: &str) -> &'a Value {
    let mut all = explained["candidates"].as_array().unwrap().iter();
    all.find(|it| it["algorithm"] == algorithm).unwrap()
}

fn sharing_an_h100(ranks: u32, nodes: u32) -> Hardware {
    let nodes = Partition::even(ranks, nodes).unwrap();
    let mut hardware = Hardware::new(Shape { ranks, domains: nodes.clone(), nodes }, true);
    (hardware.gpus, hardware.blocks) = (1, 128 / ranks);
    (hardware.keeps_lines_whole, hardware.has_tma) = (true, true);
    if !hardware.nodes.is_whole() {
        hardware.network = hocket::NetworkKind::Tcp;
    }
    hardware
}

/// A change to the model must not move these choices unless they are timed again.
#[test]
fn the_choices_behind_the_published_figures_stay() {
    let programs = Library::new().without_files().programs();
    let lines = include_str!("../selection/choices.txt").lines().filter(|it| !it.starts_with('#'));
    let mut changed = Vec::new();
    for line in lines {
        let (call, expected) = line.split_once(": ").unwrap();
        let (ranks, nodes, blocks, buffers, kind) = call.split(' ').collect_tuple().unwrap();
        let hardware = sharing_an_h100(ranks.parse().unwrap(), nodes.parse().unwrap());
        let choose = |(power, _)| {
            let mut query = Query::new(&hardware, kind.parse().ok(), DataType::F32, 1_u64 << power);
            query.max_blocks = blocks.parse().unwrap();
            if buffers == "registered" {
                (query.registered, query.in_place) = (Registered::BOTH, false);
            }
            let choice = programs.select(&query).unwrap();
            let target = &choice.recipe.target;
            let is_tiled = choice.slice_bytes < query.bytes / u64::from(choice.blocks);
            let words = [
                Some(choice.recipe.algorithm.replace(&format!("{kind}_"), "")),
                Some(format!("{} {}", target.protocol, choice.blocks)),
                target.direction.map(|it| it.to_string()),
                is_tiled.then(|| format!("{}K", choice.slice_bytes >> 10)),
                (choice.engine == Engine::Tma).then(|| "tma".into()),
            ];
            words.into_iter().flatten().join(" ")
        };
        let chosen = [10, 15, 20, 24, 28].into_iter().zip(expected.split(", ")).map(choose);
        let chosen = chosen.format(", ").to_string();
        changed.extend((chosen != expected).then(|| format!("{call}: {chosen}")));
    }
    assert!(changed.is_empty(), "the choices are now\n{}", changed.join("\n"));
}

#[test]
fn the_choice_follows_the_links_the_size_and_the_type() {
    let chosen = |arguments: &str| explain(arguments)["chosen"].clone();
    assert_eq!(chosen("allreduce --topology dgx-1 --size 1GiB")["algorithm"], "allreduce_rings");
    let short = chosen("allreduce --topology dgx-h100 --size 1KiB");
    assert!(short["algorithm"] == "allreduce_one_shot" && short["protocol"] == "packets");
    let long = "allreduce --topology dgx-h100 --size 1GiB --buffers registered";
    assert_eq!(chosen(long)["algorithm"], "allreduce_nvls");
    // The switch cannot reduce bytes.
    assert_eq!(chosen(&format!("{long} --dtype u8"))["algorithm"], "allreduce_direct");
    let few = chosen(&format!("{long} --max-blocks 3 --protocol packets"));
    assert!(few["launch"]["blocks"] == 3 && few["protocol"] == "packets", "{few}");
}

#[test]
fn a_users_own_files_compete_or_are_ruled_out_with_a_reason() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("spread.coll"), SPREAD).unwrap();
    let call = "explain broadcast --topology mi300x --root 3 --with spread.coll";
    let chosen = |size| json(folder.path(), &format!("{call} --size {size}"))["chosen"].clone();
    assert_eq!(chosen("1GiB")["algorithm"], "spread");
    assert_eq!(chosen("1KiB")["algorithm"], "broadcast_direct");

    let file = Algorithm::load("tests/msccl/right.xml").unwrap();
    let (kind, ranks) = (file.kind().unwrap(), file.fixed_collective().unwrap().ranks);
    let with = |ranks| explain(&format!("{kind} --ranks {ranks} --with tests/msccl/right.xml"));
    assert_ne!(candidate(&with(ranks), file.name())["verdict"], "ruled out");
    let why = candidate(&with(5), file.name())["why"].clone();
    assert_eq!(why, format!("this schedule is for {ranks} ranks, not 5"));
}

#[test]
fn a_stored_schedule_that_does_not_suit_the_buffers_is_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    json(folder.path(), "compile allreduce_tree --ranks 4 --buffers registered -o own.ron");
    let explained = json(folder.path(), "explain allreduce --size 1GiB --with own.ron");
    let mut all = explained["candidates"].as_array().unwrap().iter();
    let own = all.find(|it| it["is_built_in"] == false).unwrap();
    assert!(own["why"].as_str().unwrap().ends_with("needs registered buffers"), "{own}");
}

#[test]
fn the_invariant_mode_rules_out_other_orders() {
    let call = "allreduce --topology dgx-h100:2 --size 1GiB";
    assert_ne!(candidate(&explain(call), "allreduce_rings")["verdict"], "ruled out");
    let explained = explain(&format!("{call} --invariant"));
    for name in ["allreduce_rings", "allreduce_nvls_tree", "allreduce_direct"] {
        assert!(candidate(&explained, name)["why"].as_str().unwrap().contains("invariant"));
    }
}

#[test]
fn libraries_choose_alike_whatever_they_were_given_or_asked_first() {
    let copy = |name| Algorithm::parse("own.coll", &SPREAD.replace("spread", name)).unwrap();
    let hardware = sharing_an_h100(4, 2);
    let choices = |names: [&'static str; 3], powers: Vec<u32>| {
        let programs = names.map(copy).into_iter().fold(Library::new(), Library::with).programs();
        let query =
            |power| Query::new(&hardware, Some(Kind::Broadcast), DataType::F32, 1_u64 << power);
        let all = powers.into_iter().map(|power| (power, programs.select(&query(power)).unwrap()));
        all.sorted_by_key(|(power, _)| *power).collect_vec()
    };
    let forwards = choices(["a", "b", "c"], (0..35).collect());
    assert_eq!(forwards, choices(["c", "b", "a"], (0..35).rev().collect()));
}

#[test]
fn on_a_large_machine_every_candidate_is_simulated_or_has_a_reason() {
    let call = "--topology dgx-h100:64 --size 1KiB";
    let explained = explain(&format!("allreduce {call}"));
    let tree = candidate(&explained, "allreduce_tree")["time_us"].as_f64().unwrap();
    let simulated = json(Path::new("."), &format!("sim allreduce_tree {call}"));
    assert!((tree / simulated["time_us"].as_f64().unwrap() - 1.0).abs() < 0.06, "{tree}");
    let why = candidate(&explained, "allreduce_ring")["why"].clone();
    assert!(why.as_str().unwrap().starts_with("its data makes over 256 hops"), "{why}");
}
