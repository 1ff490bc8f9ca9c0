//! Calls of collectives that have typed operands, and that compute on the way.

use std::time::Duration;

use half::bf16;
use hocket::{
    Algorithm, Arguments, Backend, Call, Communicator, DataType, Error, Given, Library, Operator,
    Protocol, Target, Transport, Tuning,
};
use hocket_engine::trial::Trial;
use itertools::{Itertools, iproduct, izip};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::support::*;

on_both!(
    the_library_is_within_its_proved_error,
    rows_of_any_length_with_infinities_and_zeros,
    the_norm_matches_its_formula_and_is_the_same_in_every_batch,
    fp8_gives_all_ranks_the_same_bits,
    lists_of_tensors_are_cut_and_padded,
);

/// One call of a typed algorithm.
#[derive(Clone, Copy)]
pub struct Case {
    pub data_type: DataType,
    pub protocol: Protocol,
    pub operator: Operator,
    pub rows: usize,
    pub row: usize,
    pub offset: usize,
    pub in_place: bool,
    pub blocks: u32,
    pub slice_bytes: Option<u64>,
}

impl Case {
    pub fn new(data_type: DataType) -> Self {
        let (protocol, operator) = (Protocol::Bulk, Operator::Sum);
        Self {
            data_type,
            protocol,
            operator,
            rows: 9,
            row: 768,
            offset: 0,
            in_place: false,
            blocks: 2,
            slice_bytes: None,
        }
    }
}

pub fn check_case(
    communicator: &mut Communicator,
    algorithm: &Algorithm,
    case: Case,
) -> Result<(), Error> {
    let (Case { operator, offset, in_place, .. }, target) =
        (case, communicator.hardware().target());
    let trial = Trial::of_algorithm(algorithm, &target, case.data_type, 0, Some(case.row))?;
    let mut trial = Trial { count: case.rows * case.row, operator, offset, in_place, ..trial };
    trial.typed.as_mut().unwrap().has_special_values = operator == Operator::Sum;
    let mut tuning = forcing(case.protocol);
    (tuning.blocks, tuning.slice_bytes) = (Some(case.blocks), case.slice_bytes);
    let buffers = buffers(communicator, false, trial.data_type, trial.capacity())?;
    check(communicator, Call::algorithm(algorithm.name()).tuning(tuning), &trial, &buffers)
}

fn the_library_is_within_its_proved_error(backend: Backend) {
    on_ranks(&Library::new(), backend, 2, |communicator| {
        for (algorithm, &protocol) in
            iproduct!(typed_algorithms().collect_vec(), protocols(communicator))
        {
            let case = Case { protocol, ..Case::new(DataType::Bf16) };
            check_case(communicator, &algorithm, case)?;
            check_case(communicator, &algorithm, Case { rows: 0, ..case })?;
            // On a GPU, several blocks share each of these rows.
            check_case(communicator, &algorithm, Case { rows: 3, row: 2880, blocks: 16, ..case })?;
            check_case(
                communicator,
                &algorithm,
                Case { row: 40, offset: 1, in_place: true, ..case },
            )?;
        }
        Ok(())
    });
}

fn rows_of_any_length_with_infinities_and_zeros(backend: Backend) {
    let names = ["allreduce_rmsnorm_fp8_two_shot", "allreduce_fp8", "ulysses_gather_heads"];
    on_ranks(&Library::new(), backend, 3, |communicator| {
        for (name, data_type) in
            names.into_iter().zip([DataType::F16, DataType::F32, DataType::Bf16])
        {
            let ways = iproduct!([(17, 2), (2, 8)], [Protocol::Bulk, Protocol::Packets]);
            for (row, (index, ((rows, blocks), protocol))) in
                iproduct!([1, 7, 257, 4096, 8193, 20_000], ways.enumerate())
            {
                let case = Case {
                    rows,
                    row,
                    blocks,
                    // The CPU's scratch has no room for such long rows of packets.
                    protocol: if row < 4000 { protocol } else { Protocol::Bulk },
                    in_place: index % 3 == 0,
                    slice_bytes: Some(25_000),
                    ..Case::new(data_type)
                };
                check_case(communicator, &Algorithm::load(name)?, case)?;
            }
        }
        Ok(())
    });
}

#[test]
fn typed_chunks_cross_the_network() {
    let mut config = config(Backend::Cpu, Duration::from_secs(60));
    (config.nodes, config.transport) = (Some(2), Some(Transport::Tcp));
    let names = [
        "allreduce_rmsnorm_after",
        "allreduce_fp8",
        "reduce_scatter_f32_hierarchical",
        "allgather_from_f32_by",
        "ulysses_scatter_heads",
    ];
    let work = |communicator: &mut Communicator| {
        names.into_iter().try_for_each(|name| {
            let case = Case { row: 301, slice_bytes: Some(1500), ..Case::new(DataType::Bf16) };
            check_case(communicator, &Algorithm::load(name)?, case)
        })
    };
    hocket::on_each_rank(Library::new().communicators(4, &config).unwrap(), work).unwrap();
}

fn numbers(seed: u64, count: usize) -> Vec<bf16> {
    let mut random = SmallRng::seed_from_u64(seed);
    (0..count).map(|_| bf16::from_f32(random.random_range(-2.0..2.0))).collect()
}

const HIDDEN: usize = 5120;

/// Runs the fused norm in place on the last `tokens` of 12 tokens, and returns the last one's norm.
fn last_norm(
    communicator: &mut Communicator,
    call: Call,
    tokens: usize,
) -> Result<Vec<bf16>, Error> {
    let filled = |seed, count| {
        let buffer = communicator.allocate(DataType::Bf16, count)?;
        buffer.view().write(&numbers(seed, 12 * HIDDEN)[12 * HIDDEN - count..]).map(|()| buffer)
    };
    let data = filled(communicator.rank().0.into(), tokens * HIDDEN)?;
    let (residual, weight) = (filled(100, tokens * HIDDEN)?, filled(101, HIDDEN)?);
    let named = [
        ("residual", residual.view().into()),
        ("new_residual", residual.view().into()),
        ("weight", weight.view().into()),
        ("eps", 1e-5.into()),
    ];
    let arguments = Arguments { row: HIDDEN, named: &named };
    communicator.run_with(&call, Some(data.view()), Some(data.view()), &arguments)?;
    data.slice((tokens - 1) * HIDDEN..tokens * HIDDEN).read()
}

fn the_norm_matches_its_formula_and_is_the_same_in_every_batch(backend: Backend) {
    let names = ["allreduce_rmsnorm_one_shot", "allreduce_rmsnorm_two_shot"];
    let norms = on_ranks(&Library::new(), backend, 3, |communicator| {
        let mut norms = Vec::new();
        for (name, &protocol, tokens) in iproduct!(names, protocols(communicator), [1, 2, 12]) {
            let mut tuning = forcing(protocol);
            tuning.threads = (backend == Backend::Cuda && tokens == 2).then_some(288);
            norms.push(last_norm(communicator, Call::algorithm(name).tuning(tuning), tokens)?);
        }
        Ok(norms)
    });
    assert!(norms.iter().flatten().all_equal());

    let last =
        |seed| numbers(seed, 12 * HIDDEN)[11 * HIDDEN..].iter().map(|it| it.to_f64()).collect_vec();
    let [a, b, c, residual, weight] = [0, 1, 2, 100, 101].map(last);
    let z = (0..HIDDEN)
        .map(|at| bf16::from_f64(a[at] + b[at] + c[at] + residual[at]).to_f64())
        .collect_vec();
    let root = (z.iter().map(|z| z * z).sum::<f64>() / HIDDEN as f64 + 1e-5).sqrt();
    for (at, found) in norms[0][0].iter().enumerate() {
        let due = z[at] / root * weight[at];
        assert!((found.to_f64() - due).abs() <= due.abs() / 250.0, "{found} is not {due} at {at}");
    }
}

#[test]
fn an_invariant_communicator_chooses_only_algorithms_with_the_bits_of_the_definition() {
    let mut config = config(Backend::Cpu, Duration::from_secs(60));
    (config.nodes, config.invariant) = (Some(2), true);
    let work = |communicator: &mut Communicator| {
        [1, 12]
            .into_iter()
            .map(|it| last_norm(communicator, Call::algorithm("allreduce_rmsnorm"), it))
            .try_collect()
    };
    let norms: Vec<Vec<_>> =
        hocket::on_each_rank(Library::new().communicators(4, &config).unwrap(), work).unwrap();
    assert!(norms.iter().flatten().all_equal());
}

fn lists_of_tensors_are_cut_and_padded(backend: Backend) {
    on_ranks(&Library::new(), backend, 3, scatter_and_gather_lists);
}

/// Adds up gradients of awkward lengths, and gathers the sums into tensors of the same lengths.
pub fn scatter_and_gather_lists(communicator: &mut Communicator) -> Result<(), Error> {
    const GAP: usize = 3;
    let (ranks, rank) = (communicator.ranks() as usize, communicator.rank().0 as usize);
    let lengths = [4096 * ranks, 1, 0, 1001, 7, 64 * ranks];
    let starts = lengths
        .iter()
        .scan(0, |end, len| Some(std::mem::replace(end, *end + len + GAP)))
        .collect_vec();
    let (total, pieces) =
        (lengths.iter().map(|len| len + GAP).sum(), lengths.map(|len| len.div_ceil(ranks)));
    let sum = |at: usize| (at % 11 * ranks + (0..ranks).sum::<usize>()) as f32;

    for &protocol in protocols(communicator) {
        let [gradients, gathered] =
            [(); 2].map(|()| communicator.allocate(DataType::Bf16, total).unwrap());
        let shard = communicator.allocate(DataType::F32, pieces.iter().sum())?;
        gradients
            .view()
            .write(&(0..total).map(|at| bf16::from_f32((at % 11 + rank) as f32)).collect_vec())?;
        gathered.view().write(&vec![bf16::NEG_ONE; total])?;
        let [from, to] = [&gradients, &gathered].map(|buffer| {
            izip!(&starts, lengths, pieces)
                .map(|(&start, len, piece)| (buffer.slice(start..start + len), piece))
                .collect_vec()
        });
        let call = |name| Call::algorithm(name).tuning(forcing(protocol));
        let named = &[("input", Given::List(&from)), ("factor", 0.5.into())];
        communicator.run_with(
            &call("reduce_scatter_f32"),
            None,
            Some(shard.view()),
            &Arguments { row: 0, named },
        )?;
        let own = izip!(&starts, lengths, pieces).flat_map(|(start, len, piece)| {
            (rank * piece..(rank + 1) * piece)
                .map(move |at| if at < len { sum(start + at) / 2.0 } else { 0.0 })
        });
        assert_eq!(shard.view().read::<f32>()?, own.collect_vec());

        let named = &[("output", Given::List(&to))];
        communicator.run_with(
            &call("allgather_from_f32"),
            Some(shard.view()),
            None,
            &Arguments { row: 0, named },
        )?;
        let all = starts.iter().zip(lengths).flat_map(|(&start, len)| {
            (start..start + len).map(|at| bf16::from_f32(sum(at) / 2.0)).chain([bf16::NEG_ONE; GAP])
        });
        assert_eq!(gathered.view().read::<bf16>()?, all.collect_vec());
    }
    Ok(())
}

fn fp8_gives_all_ranks_the_same_bits(backend: Backend) {
    const COUNT: usize = 30_001;
    let sums = on_ranks(&Library::new(), backend, 3, |communicator| {
        let data = communicator.allocate(DataType::Bf16, COUNT)?;
        data.view().write(&numbers(communicator.rank().0.into(), COUNT))?;
        communicator.run(
            &Call::algorithm("allreduce_fp8"),
            Some(data.view()),
            Some(data.view()),
        )?;
        data.view().read::<bf16>()
    });
    assert!(sums.iter().all_equal());
    let inputs = [0, 1, 2].map(|seed| numbers(seed, COUNT));
    let exact = (0..COUNT).map(|at| inputs.iter().map(|input| input[at].to_f64()).sum::<f64>());
    let squares =
        exact.zip(&sums[0]).map(|(due, found)| ((found.to_f64() - due).powi(2), due * due));
    let (error, size) = squares.fold((0.0, 0.0), |total, it| (total.0 + it.0, total.1 + it.1));
    assert!((0.02..0.04).contains(&(error / size).sqrt()), "{}", (error / size).sqrt());
}

#[test]
fn fp8_sends_just_over_half_and_runs_only_when_it_is_named() {
    let traffic =
        |name| Algorithm::load(name).unwrap().compile(&Target::new(8)).unwrap().costs().traffic;
    assert_eq!(traffic("allreduce_fp8") / traffic("allreduce_direct"), 264.0 / 512.0);
    let arguments = "explain allreduce --topology dgx-h100 --size 1GiB --dtype bf16 --json";
    let output = std::process::Command::new(HOCKET).args(arguments.split(' ')).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("allreduce_ring") && !text.contains("allreduce_fp8"), "{output:?}");
}

#[test]
fn a_call_that_does_not_fit_its_signature_is_refused() {
    on_ranks(&Library::new(), Backend::Cpu, 1, |communicator| {
        let (memory, floats) = (
            communicator.allocate(DataType::Bf16, 400)?,
            communicator.allocate(DataType::F32, 64)?,
        );
        let at = |start: usize, len: usize| Given::from(memory.slice(start..start + len));
        let right = [
            ("residual", at(64, 64)),
            ("new_residual", at(128, 64)),
            ("weight", at(192, 16)),
            ("eps", 0.5.into()),
        ];
        let mut run = |row, tuning, named: &[(&str, Given)]| {
            let (call, data) =
                (Call::algorithm("allreduce_rmsnorm").tuning(tuning), Some(memory.slice(0..64)));
            communicator
                .run_with(&call, data, data, &Arguments { row, named })
                .map_err(|it| it.to_string())
        };
        run(16, Tuning::default(), &right).unwrap();
        let changes = [
            (0, ("residue", at(64, 64)), "`residue` is not in the collective's header"),
            (0, ("residual", at(64, 48)), "a part of `residual` has 48 elements"),
            (0, ("residual", floats.view().into()), "`residual` must hold bf16, not f32"),
            (0, ("residual", 1.0.into()), "`residual` is not a scalar"),
            (0, ("residual", Given::RowStride(16)), "is not declared `strided`"),
            (1, ("new_residual", at(80, 64)), "`new_residual` overlaps `residual`"),
            (1, ("new_residual", at(0, 64)), "`new_residual` overlaps `input`"),
            (2, ("weight", at(192, 15)), "`weight` must have 16 elements"),
            (2, ("weight", at(128, 16)), "overlaps `weight`"),
            (2, ("eps", 0.5.into()), "`eps` is given twice"),
        ];
        for (position, change, message) in changes {
            let mut named = right;
            named[position] = change;
            let error = run(16, Tuning::default(), &named).unwrap_err();
            assert!(error.contains(message), "{error}");
        }
        let with_row = |row| [right[0], right[1], ("weight", at(192, row)), right[3]];
        let errors = [
            (run(16, Tuning::default(), &right[..3]), "does not give `eps`"),
            (run(0, Tuning::default(), &right), "needs the length of a row"),
            (run(24, Tuning::default(), &with_row(24)), "would cut a row of 24 in two"),
        ];
        for (outcome, message) in errors {
            assert!(outcome.as_ref().is_err_and(|error| error.contains(message)), "{outcome:?}");
        }
        Ok(())
    });
}

#[test]
fn a_trial_notices_a_slightly_wrong_result_and_a_stray_write() {
    let parse = |factor| {
        let text =
            format!("collective scaled: input[1] -> output[1] {{ output = input * {factor} }}");
        Algorithm::parse("scaled.coll", &text).unwrap()
    };
    on_ranks(&Library::new().with(parse("1.02")), Backend::Cpu, 1, |communicator| {
        for (factor, is_right) in [("1.02", true), ("1.0", false)] {
            let trial =
                Trial::of_algorithm(&parse(factor), &Target::new(1), DataType::Bf16, 2000, None)?;
            let buffers = buffers(communicator, false, DataType::Bf16, trial.capacity())?;
            let own = trial.set_up(communicator.rank(), &buffers)?;
            own.run(communicator, &Call::algorithm("scaled"))?;
            assert_eq!(own.wrong()?, if is_right { 0 } else { 1000 });
            buffers[1].slice(0..1).write(&[bf16::ONE])?;
            assert_eq!(own.wrong()?, if is_right { 1 } else { 1001 });
        }
        Ok(())
    });
}

#[test]
fn the_commands_serve_typed_programs_or_say_why_not() {
    let folder = tempfile::tempdir().unwrap();
    let run = |arguments: &str| {
        let mut command = std::process::Command::new(HOCKET);
        let output = command.current_dir(&folder).args(arguments.split(' ')).output().unwrap();
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
    };
    let cases = [
        ("compile allreduce_fp8 --emit ptx --dtype i32 -o k.ptx", "needs bf16, f16 or f32"),
        ("compile allreduce_fp8 --emit msccl -o k.xml", "neither types nor formulas"),
        ("check allreduce_rmsnorm --transposed", "has no transpose"),
        ("run allreduce_fp8 --backend cpu --op avg", "within the proved error"),
        ("sim allreduce_rmsnorm_two_shot --topology dgx-h100:2 --size 1MiB", "simulated"),
        (
            "bundle allreduce_rmsnorm --ranks 2 --collective barrier --dtype bf16,i32 --backend cpu -o k.bundle",
            "wrote k.bundle",
        ),
        ("bundle --list k.bundle", "allreduce_rmsnorm_two_shot"),
        ("sim allreduce_rmsnorm --topology dgx-h100 --size 64MiB", "allreduce_rmsnorm_two_shot"),
        (
            "tune --collective allreduce_rmsnorm --ranks 2 --backend cpu --dtype bf16 --size 4KiB --row 512 --rounds 1 -o t.ron",
            "wrote t.ron",
        ),
        ("tune --collective allreduce_ring --backend cpu -o t.ron", "nor one with a signature"),
    ];
    for (arguments, expected) in cases {
        let text = run(arguments);
        assert!(text.contains(expected), "{arguments}: {text}");
    }
}

#[test]
fn a_table_chooses_among_the_algorithms_for_a_signature() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let row = r#"(when: (call: "allreduce_rmsnorm"), run: (algorithm: "allreduce_rmsnorm_nvls"))"#;
    std::fs::write(
        &file,
        format!(r#"(version: 1, sections: [(shape: "1x2", gpus: 0, rows: [{row}])])"#),
    )
    .unwrap();
    on_ranks(&Library::new().with_table(&file).unwrap(), Backend::Cpu, 2, |communicator| {
        let (norm, target) = (Algorithm::load("allreduce_rmsnorm")?, Target::new(2));
        let trial = Trial::of_algorithm(&norm, &target, DataType::Bf16, 4096, Some(512))?;
        let buffers = buffers(communicator, false, trial.data_type, trial.capacity())?;
        let (own, call) =
            (trial.set_up(communicator.rank(), &buffers)?, Call::algorithm(norm.name()));
        assert_eq!(own.choice(communicator, &call)?.recipe.algorithm, "allreduce_rmsnorm_nvls");
        check(communicator, call, &trial, &buffers)
    });
}
