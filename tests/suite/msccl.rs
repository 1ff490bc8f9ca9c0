//! Imports and exports of MSCCL's XML. Some tests use published files, from `HOCKET_CORPUS`.

use std::path::{Path, PathBuf};
use std::process::Command;

use hocket::{
    Algorithm, Backend, Call, DataType, Direction, Error, Kind, Library, Operator, Protocol, Rank,
    Registered, Target,
};
use hocket_engine::msccl::{Export, Options, Runtime};
use hocket_engine::trial::Trial;
use hocket_fuzz::{RandomProgram, random_target};
use hocket_testing::required_variable;
use itertools::{Itertools, iproduct};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::support::{buffers, check, forcing, on_both, on_ranks, protocols, trial};

on_both!(imports_run_in_every_way, corpus_files_run);

const RIGHT: &str = include_str!("../msccl/right.xml");

fn load(path: impl AsRef<Path>) -> Result<Algorithm, Error> {
    Algorithm::load(path.as_ref().to_str().unwrap())
}

fn import(contents: impl AsRef<[u8]>) -> Result<Algorithm, Error> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("f.xml"), contents).unwrap();
    load(folder.path().join("f.xml"))
}

fn warnings(algorithm: &Algorithm) -> String {
    algorithm.imported().unwrap().warnings.join("\n")
}

/// Runs the command, and returns its exit status and everything that it printed.
fn hocket(arguments: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hocket"));
    let output = command.args(arguments.split(' ')).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn commands_give_each_file_its_verdict() {
    let cases = [
        ("check right", 0, "right is a correct allreduce on 2 ranks"),
        (
            "check race",
            1,
            "gpu 0, tb 1, step 0 (race.xml:11) reads s[0], and nothing orders that before \
             gpu 0, tb 0, step 1 (race.xml:6) writes it",
        ),
        (
            "check deadlock",
            1,
            "deadlock: gpu 0, tb 0, step 0 (deadlock.xml:5) waits for gpu 1, tb 0, step 0",
        ),
        (
            "check wrong_result",
            1,
            "o[0] of gpu 0 lacks rank 0's input; \
             last written at gpu 0, tb 1, step 0 (wrong_result.xml:11)",
        ),
        ("check fifo_hang", 0, "would hang above 3.0 MiB: gpu 0, tb 0, step 0 (fifo_hang.xml:5)"),
        ("check shift", 0, "its result is not judged"),
        ("run shift", 0, "held to its own steps' result"),
        ("run --ranks 3 right", 2, "is for 2 ranks, not 3"),
        ("run --nodes 2 --size 1001 right", 0, "every element is right"),
        ("compile -o /dev/stdout --emit graph right", 0, "right.xml:11"),
    ];
    for (command, status, expected) in cases {
        let (flags, name) = command.rsplit_once(' ').unwrap();
        let (found, text) = hocket(&format!("{flags} tests/msccl/{name}.xml"));
        assert!(found == status && text.contains(expected), "{command}: {found}, {text}");
    }
}

#[test]
fn a_slip_is_named_with_its_step() {
    let cases = [
        (r#"hasdep="1""#, r#"hasdep="0""#, "tb 0, step 1, but no step from there on has hasdep=1"),
        (r#"depid="1""#, r#"depid="7""#, "gpu 0, tb 0, step 2 (f.xml:7) waits for tb 7"),
        (r#"s_chunks="1""#, r#"s_chunks="0""#, "step 1 (f.xml:6) uses s[0], but that buffer has 0"),
        (r#"cnt="1""#, r#"cnt="2""#, "has cnt=1, but gpu 0, tb 0, step 0 (f.xml:5) sends 2"),
        (r#"send="1""#, r#"send="-1""#, "step 0 (f.xml:5) needs a `send` peer"),
        (
            r#"type="s""#,
            r#"type="nop""#,
            "step 3 (f.xml:19) waits for a message that nothing sends",
        ),
        (r#"inplace="1""#, r#"inplace="0""#, "o[0] of gpu 0 is never written"),
        (r#"inplace="1""#, r#"inplace="1" outofplace="1""#, "o[0] of gpu 0 is never written"),
    ];
    for (right, slip, expected) in cases {
        let error = import(RIGHT.replacen(right, slip, 1)).unwrap_err();
        assert!(matches!(&error, Error::Algorithm(text) if text.contains(expected)), "{error}");
    }
}

#[test]
fn what_stops_only_the_runtimes_is_a_warning() {
    let nops = |count| r#"<step type="nop" depid="0" deps="1"/>"#.repeat(count);
    let before = |step: &str, added: String| RIGHT.replacen(step, &(added + step), 1);
    let reduction = r#"<step s="0" type="re""#;
    let cases = [
        (before(reduction, nops(64)), "65 steps in a tb, and RCCL's limit is 64"),
        (before(reduction, nops(256)), "257 steps in a tb, and MSCCL's limit is 256"),
        (before(r#"<step s="3""#, nops(1)), "step 4 (f.xml:8) follows a nop"),
        (RIGHT.replace(r#"chan="0""#, r#"chan="32""#), "33 channels, and MSCCL's limit is 32"),
        (RIGHT.replace(r#"i_chunks="2""#, r#"i_chunks="0""#), "gpu 0 (f.xml:3) has i_chunks=0"),
    ];
    for (text, expected) in cases {
        let found = warnings(&import(text).unwrap());
        assert!(found.contains(expected), "{found}");
    }
    let hangs = include_str!("../msccl/fifo_hang.xml");
    for spared in [r#"proto="LL""#, r#"proto="Simple" maxBytes="65536""#] {
        assert_eq!(warnings(&import(hangs.replace(r#"proto="Simple""#, spared)).unwrap()), "");
    }
}

#[test]
fn files_as_people_save_them_give_the_same_schedule() {
    let text = RIGHT.replace("Each gpu", "Écrit à la main: each gpu").replace("\"right", "\"für");
    let declared = |name| format!("<?xml version=\"1.0\" encoding=\"{name}\"?>{text}");
    let marked = format!("\u{feff}{}", declared("UTF-16"));
    let variants: [Vec<u8>; 12] = [
        text.replace('\n', "\r").into(),
        text.replace('\n', "\r\n").into(),
        format!("\u{feff}{text}").into(),
        text.replace(' ', "\t").into(),
        text.replace('"', "'").into(),
        text.replace(r#"cnt="1""#, "").replace("<step", r#"<step redop="sum" cnt = " 1 ""#).into(),
        text.replace("</gpu>", r#"<copy i_off="0" o_off="0"><tb/></copy></gpu>"#).into(),
        declared("UTF-8").into(),
        declared("UTF-16").into(),
        declared("ISO-8859-1").chars().map(|letter| letter as u8).collect(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    let compiled = |bytes: &[u8]| import(bytes).unwrap().compile(&Target::new(2)).unwrap();
    let clean = compiled(text.as_bytes());
    for variant in variants {
        assert_eq!(compiled(&variant).schedule(), clean.schedule());
    }
}

#[test]
fn damaged_and_absurd_files_are_refused_with_the_position() {
    let refusal = |text: &str| match import(text) {
        Err(Error::Usage(message)) => message,
        other => panic!("{other:?}"),
    };
    for length in (0..RIGHT.trim_end().len()).step_by(7) {
        let line = RIGHT[..length].matches('\n').count() + 1;
        let message = refusal(&RIGHT[..length]);
        assert!(message.starts_with(&format!("f.xml:{line}: ")), "{message}");
    }
    let cases = [
        ("<a>".repeat(1_000_000), "f.xml:1: elements nest at most 64 deep"),
        (RIGHT.replace("ngpus=\"2", "ngpus=\"99999999999"), "f.xml:2: <algo> has ngpus="),
        (RIGHT.replace("ngpus=\"2", "ngpus=\"3"), "f.xml:2: <algo> has no <gpu> with the id 2"),
        (RIGHT.replace("<tb id=\"1", "<tb id=\"0"), "f.xml:10: <tb> repeats the id 0"),
        (RIGHT.replace("\"re\"", "\"ra\""), "f.xml:11: <step> has type=\"ra\""),
        (RIGHT.replace("\"right", "\"&laugh;"), "f.xml:2: <algo>"),
        (RIGHT.replace("s_chunks=\"1", "s_chunks=\"4000000"), "the limit is 4194304"),
        (RIGHT.repeat(2), "f.xml:27: <algo> is the second"),
    ];
    for (text, expected) in cases {
        let message = refusal(&text);
        assert!(message.contains(expected), "{message}");
    }
    let huge = tempfile::Builder::new().suffix(".xml").tempfile().unwrap();
    huge.as_file().set_len(1 << 30).unwrap();
    assert!(load(huge.path()).unwrap_err().to_string().contains("at most 256 MiB"));
}

fn imports_run_in_every_way(backend: Backend) {
    for (name, ranks) in [("right", 2), ("fifo_hang", 2), ("shift", 3)] {
        let algorithm = load(format!("tests/msccl/{name}.xml")).unwrap();
        on_ranks(&Library::new().with(algorithm.clone()), backend, ranks, |communicator| {
            let buffers = buffers(communicator, false, DataType::F32, 1 << 21)?;
            let ways = iproduct!(protocols(communicator), [1, 1_000_003], [false, true]);
            for (&protocol, count, in_place) in ways {
                let trial = trial(&algorithm, ranks, Rank(0), DataType::F32, count);
                let operator = algorithm.kind().map_or(Operator::Sum, |_| Operator::Avg);
                let trial = Trial { in_place, operator, ..trial };
                check(
                    communicator,
                    Call::algorithm(name).tuning(forcing(protocol)),
                    &trial,
                    &buffers,
                )?;
            }
            Ok(())
        });
    }
}

/// A row of the corpus's index.
struct Published {
    path: PathBuf,
    verdict: String,
    hangs: bool,
}

impl Published {
    /// The race that the verifier should report in this file, if any. The index does not list these
    /// races, because its verdicts come from running one interleaving.
    fn race(&self) -> Option<&'static str> {
        match self.path.file_stem()?.to_str()? {
            // tb 3 sends o[2] and o[3], but waits only for the tb that receives o[3].
            "allgather_recursive_doubling_8_2_LL" => Some("o[2], and nothing orders"),
            // It says inplace="1", but one tb receives into `o` while another sends `i`.
            "alltonext_forward_3_2" => Some("(in place, also o[8]), and nothing orders"),
            _ => None,
        }
    }
}

fn corpus() -> Vec<Published> {
    let folder = required_variable("HOCKET_CORPUS").join("msccl");
    let index = std::fs::read_to_string(folder.join("index.tsv")).unwrap();
    let published = |row: &str| {
        let (file, verdict, hangs) = row.split('\t').next_tuple().unwrap();
        Published { path: folder.join(file), verdict: verdict.into(), hangs: hangs == "yes" }
    };
    index.lines().skip(1).map(published).collect()
}

#[test]
fn corpus_files_get_their_verdicts() {
    for file in corpus() {
        let name = file.path.display();
        match (load(&file.path), file.race()) {
            (Err(Error::Algorithm(text)), Some(race)) => assert!(text.contains(race), "{text}"),
            (Err(Error::Algorithm(text)), None) => assert_eq!(file.verdict, "wrong", "{text}"),
            (Ok(algorithm), None) => {
                let is_judged = algorithm.imported().unwrap().is_result_verified;
                assert_eq!(
                    file.verdict,
                    if is_judged { "correct" } else { "unspecified" },
                    "{name}"
                );
                assert_eq!(warnings(&algorithm).contains("would hang above"), file.hangs, "{name}");
            }
            (outcome, _) => panic!("{name}: {:?}", outcome.err()),
        }
    }
}

fn corpus_files_run(backend: Backend) {
    let files = corpus().into_iter();
    for file in files.filter(|file| file.verdict != "wrong" && file.race().is_none()) {
        let algorithm = load(&file.path).unwrap();
        let ranks = algorithm.fixed_collective().unwrap().ranks;
        if backend == Backend::Cuda && ranks != 8 {
            continue;
        }
        let trials = [(7, false), (10_007, true)].map(|(count, in_place)| Trial {
            in_place,
            ..trial(&algorithm, ranks, Rank(0), DataType::F32, count)
        });
        on_ranks(&Library::new().with(algorithm.clone()), backend, ranks, |communicator| {
            let buffers = buffers(communicator, false, DataType::F32, trials[1].capacity())?;
            let call = Call::algorithm(algorithm.name()).tag(file.path.to_str().unwrap());
            trials.iter().try_for_each(|trial| check(communicator, call, trial, &buffers))
        });
    }
}

fn export(algorithm: &Algorithm, target: &Target, runtime: Runtime) -> Result<Export, Error> {
    let options = Options { runtime, protocol: target.protocol, in_place: target.in_place };
    hocket_engine::msccl::export(&*algorithm.compile(target)?, options)
}

/// Exports an algorithm, and checks that the file imports as the same collective with no warning.
fn round_trip(algorithm: &Algorithm, target: &Target) -> String {
    let is_rccls = matches!(algorithm.kind(), Some(Kind::Gather | Kind::Scatter));
    let runtime = if is_rccls { Runtime::Rccl } else { Runtime::Msccl };
    let case = format!("{} for {target:?}", algorithm.name());
    let export = export(algorithm, target, runtime).unwrap_or_else(|why| panic!("{case}: {why}"));
    let before = algorithm.collective(target).unwrap();
    // A file that serves both kinds of call has the result of an out-of-place one.
    let in_place = target.in_place.then(|| export.xml.replace("outofplace=\"1", "outofplace=\"0"));
    for xml in in_place.iter().chain([&export.xml]) {
        let imported = import(xml).unwrap_or_else(|why| panic!("{case}: {why}"));
        assert_eq!(warnings(&imported), "", "{case}");
        let after = imported.collective(target).unwrap();
        for (rank, part) in iproduct!((0..target.ranks).map(Rank), 0..before.output_parts()) {
            let required = before.required(rank, part);
            assert!(required.is_empty() || required == after.required(rank, part), "{case}");
        }
    }
    export.xml
}

fn exportable() -> impl Iterator<Item = Algorithm> {
    crate::support::untyped_algorithms().filter(|algorithm| algorithm.kind() != Some(Kind::Barrier))
}

/// What `hocket compile --emit msccl` compiles for, on two nodes.
fn pushing(ranks: u32, in_place: bool) -> Target {
    let mut target = Target::new(ranks);
    target.nodes = target.clone().on_nodes(2).unwrap().nodes;
    (target.root, target.in_place, target.direction) = (Rank(1), in_place, Some(Direction::Push));
    target
}

#[test]
fn every_built_in_survives_export_and_import() {
    for algorithm in exportable() {
        for (ranks, in_place) in iproduct!([8, 16], [false, true]) {
            round_trip(&algorithm, &pushing(ranks, in_place));
        }
    }
}

#[test]
fn schedules_that_pull_flag_or_put_are_exported_too() {
    for algorithm in exportable() {
        let [mut pulling, mut direct, mut flagged] = [(); 3].map(|()| pushing(4, true));
        pulling.direction = Some(Direction::Pull);
        (direct.registered, direct.direction) = (Registered::all_of(algorithm.kind()), None);
        flagged.protocol = Protocol::Packets;
        for target in [pulling, direct, flagged, pushing(4, true).on_nodes(2).unwrap()] {
            round_trip(&algorithm, &target);
        }
    }
}

#[test]
fn random_programs_survive_export_and_import() {
    for seed in 0..200 {
        let program = RandomProgram::new(seed, 6, 30);
        let target = random_target(program.ranks, &mut SmallRng::seed_from_u64(seed));
        round_trip(&program.algorithm(), &target);
    }
}

#[test]
fn exports_fuse_steps_and_join_chunks_where_no_fifo_fills() {
    let ring = round_trip(&Algorithm::load("allreduce_ring").unwrap(), &pushing(8, true));
    let types = ring.split("type=\"").skip(1).filter_map(|rest| rest.split('"').next()).counts();
    let expected = [("s", 8), ("rrs", 48), ("rrcs", 8), ("rcs", 48), ("r", 8)];
    assert_eq!((types, ring.matches("<tb").count()), (expected.into(), 8));

    let program = "algorithm wide: allgather(chunks = 5) {
        for r in all { output[all][5 * r..5 * r + 5] = input[r] }
    }";
    let wide = round_trip(&Algorithm::parse("wide.coll", program).unwrap(), &pushing(2, false));
    assert!(wide.contains(r#"cnt="5""#), "{wide}");
}

#[test]
fn a_long_reduction_is_cut_where_the_runtimes_need_it() {
    let program = "collective fold: input[40] -> output[1] {
        output[0][0] = input[0][0]
        for c in 1..40 { output[0][0] = reduce(output[0][0], input[0][c]) }
    }";
    let xml = round_trip(&Algorithm::parse("fold.coll", program).unwrap(), &pushing(2, false));
    let uncut = import(xml.replace(r#"hasdep="1""#, r#"hasdep="0""#)).unwrap();
    assert!(warnings(&uncut).contains("23 `re` steps in a row"));
}

#[test]
fn an_export_keeps_to_its_runtime_or_names_the_limit() {
    let cases = [
        ("reduce_scatter_ring", 0, r#"coll="reduce_scatter" inplace="0" outofplace="1""#),
        ("reduce_scatter_ring --runtime rccl --in-place", 0, r#""reducescatter" inplace="1""#),
        ("gather_direct --runtime rccl", 0, r#"nchunksperloop="1" ngpus="4" coll="gather""#),
        ("allreduce_ring --protocol packets", 0, r#"proto="LL""#),
        ("alltoall_direct --ranks 40", 0, r#"nchannels="2""#),
        ("allreduce_ring --ranks 40", 0, "warning: it needs 79 steps in a tb, and RCCL's limit"),
        ("allreduce_ring --ranks 40 --runtime rccl", 2, "79 steps in a tb, and RCCL's limit is 64"),
        ("gather_direct", 2, "MSCCL has no gather"),
        ("barrier_direct --runtime rccl", 2, "RCCL has no barrier"),
    ];
    for (arguments, status, expected) in cases {
        let (found, text) = hocket(&format!("compile {arguments} --emit msccl -o /dev/stdout"));
        assert!(found == status && text.contains(expected), "{arguments}: {found}, {text}");
    }
}

#[test]
fn a_name_stays_text() {
    let imported = import(RIGHT.replace("\"right\"", "'&lt;/algo> \"&amp;'")).unwrap();
    let xml = export(&imported, &Target::new(2), Runtime::Msccl).unwrap().xml;
    assert_eq!(import(xml).unwrap().name(), "</algo> \"&");
}
