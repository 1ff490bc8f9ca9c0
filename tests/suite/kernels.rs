//! Generated code as NVIDIA's assembler sees it, and the cache that keeps it.

use std::collections::HashSet;
use std::path::Path;
use std::process::Command;

use hocket::{Algorithm, DataType, Operator, Protocol, Rank, Registered, Target};
use hocket_kernels::{Cache, Processor};
use hocket_plan::abi::{KernelKind, KernelSpec, RankProgram};
use hocket_testing::required_variable;
use itertools::{Itertools, iproduct};
use strum::VariantArray;

fn spec(
    name: &str,
    target: &Target,
    rank: u32,
    data_type: DataType,
    operator: Operator,
) -> KernelSpec {
    let verified = Algorithm::load(name).unwrap().compile(target).unwrap();
    KernelSpec::new(RankProgram::new(&verified, Rank(rank)).unwrap().shape, data_type, operator)
}

#[test]
fn ptx_assembles_without_spills() {
    let ptxas = required_variable("HOCKET_PTXAS");
    let forms = [
        (Registered::BOTH, Protocol::Bulk),
        (Registered::NEITHER, Protocol::Bulk),
        (Registered::NEITHER, Protocol::Packets),
        (Registered::NEITHER, Protocol::Lines),
    ];
    let target = |ranks, (registered, protocol)| {
        let mut target = Target::new(ranks);
        (target.registered, target.protocol) = (registered, protocol);
        target
    };
    let mut specs = Vec::new();
    for (algorithm, form) in iproduct!(Algorithm::built_in().collect_vec(), forms) {
        specs
            .push((spec(algorithm.name(), &target(8, form), 0, DataType::Bf16, Operator::Sum), 90));
    }
    // Its moves are as wide as the ranks are many, and each width fills the registers differently.
    for (ranks, form) in iproduct!(2..8, forms) {
        let direct =
            spec("allreduce_direct", &target(ranks, form), 0, DataType::F16, Operator::Sum);
        specs.push((direct, 90));
    }
    for (name, form, operator) in [
        ("allreduce_ring", forms[1], Operator::Sum),
        ("allreduce_direct", forms[3], Operator::Avg),
        ("reduce_scatter_direct", forms[3], Operator::PreMulSum),
    ] {
        specs.push((spec(name, &target(8, form), 0, DataType::F8E4M3, operator), 90));
    }
    for name in ["allreduce_direct", "allgather_ring", "alltoall_direct"] {
        let spec = spec(name, &Target::new(8), 0, DataType::F32, Operator::Sum);
        specs.push((KernelSpec { is_long: true, ..spec.clone() }, 90));
        specs.push((KernelSpec { has_segments: true, ..spec.clone() }, 90));
        specs.push((KernelSpec { is_uneven: true, ..spec.clone() }, 90));
        specs.push((KernelSpec { uses_tma: true, ..spec }, 90));
    }
    for (name, nodes) in [("allreduce_direct", 2), ("allreduce_ring", 8), ("alltoall_direct", 2)] {
        let spec =
            spec(name, &Target::new(8).on_nodes(nodes).unwrap(), 0, DataType::Bf16, Operator::Sum);
        specs.extend([false, true].map(|is_timed| (KernelSpec { is_timed, ..spec.clone() }, 90)));
    }
    let switched = iproduct!(DataType::VARIANTS, [Operator::Avg, Operator::Min]);
    for ((&data_type, operator), form) in switched.zip(forms[..3].iter().cycle()) {
        let spec = spec("allreduce_nvls", &target(8, *form), 1, data_type, operator);
        specs.push((KernelSpec { uses_multicast: true, ..spec }, 90));
    }
    let operators = Operator::VARIANTS.iter().cycle();
    let shapes = iproduct!([2, 8, 12], forms).collect_vec().into_iter().cycle().step_by(5);
    for ((&data_type, round), (&operator, (ranks, form))) in
        iproduct!(DataType::VARIANTS, 0..5).zip(operators.zip(shapes))
    {
        specs.push((
            spec("allreduce_direct", &target(ranks, form), 1, data_type, operator),
            if round == 0 { 80 } else { 90 },
        ));
    }

    specs.extend(iproduct!(
        [
            KernelSpec::general(),
            KernelSpec::transfers(),
            KernelSpec::probe(),
            KernelSpec::routing(),
            KernelSpec::counts(),
            KernelSpec::signals()
        ],
        [80, 90]
    ));
    let posting = |spec| (KernelSpec { posting: hocket_plan::abi::Posting::Mlx5, ..spec }, 90);
    specs.extend([KernelSpec::general(), KernelSpec::transfers()].map(posting));

    // The general kernel calls its arithmetic, and saves some registers around that. A kernel that
    // keeps rows in its registers may set a few values aside.
    assemble_all(&ptxas, specs, |spec| match spec.kind {
        KernelKind::General => u32::MAX,
        _ if spec.shape.typing().is_some_and(|typing| typing.has_rows) => 96,
        _ => 0,
    });
}

/// CUDA 13 has dropped Volta, so this uses the assembler of CUDA 12.
#[test]
fn ptx_assembles_for_every_generation() {
    let (ptxas, mut specs) = (required_variable("HOCKET_PTXAS_12"), Vec::new());
    for capability in [70, 75, 80, 86, 89, 90, 100, 103, 120] {
        let forms = [
            ("allreduce_nvls", Protocol::Bulk, DataType::Bf16, Operator::Sum),
            ("allreduce_direct", Protocol::Packets, DataType::F8E4M3, Operator::Avg),
            ("allreduce_ring", Protocol::Lines, DataType::F16, Operator::Max),
            ("allgather_direct", Protocol::Bulk, DataType::F32, Operator::Sum),
        ];
        for (name, protocol, data_type, operator) in forms {
            let mut target =
                Target::new(4).on_nodes(1 + u32::from(name.ends_with("ring"))).unwrap();
            target.protocol = protocol;
            let mut spec = spec(name, &target, 0, data_type, operator);
            spec.uses_multicast = capability >= 90 && name.ends_with("nvls");
            spec.is_long = protocol == Protocol::Bulk;
            spec.uses_tma = capability >= 90 && name.starts_with("allgather");
            specs.push((spec, capability));
        }
        specs.extend([KernelSpec::transfers(), KernelSpec::probe()].map(|it| (it, capability)));
    }
    // The general kernel is slow to assemble, and the test above covers Ampere and Hopper.
    specs.extend([70, 100, 120].map(|capability| (KernelSpec::general(), capability)));
    assemble_all(&ptxas, specs, |_| u32::MAX);
}

/// Assembles each kernel for its compute capability. Panics at any warning, and if a kernel spills
/// more bytes than `most_spilled` allows.
fn assemble_all(ptxas: &Path, specs: Vec<(KernelSpec, u32)>, most_spilled: fn(&KernelSpec) -> u32) {
    let assemble = |(spec, capability): &(KernelSpec, u32)| {
        let folder = tempfile::tempdir().unwrap();
        let ptx = hocket_kernels::code(spec, Processor::Gpu((*capability).into())).unwrap();
        std::fs::write(folder.path().join("kernel.ptx"), ptx).unwrap();
        let output = Command::new(ptxas)
            .args([&format!("-arch=sm_{capability}"), "--warning-as-error", "-v", "kernel.ptx"])
            .current_dir(&folder)
            .output()
            .unwrap();
        let what = (spec.data_type, spec.operator, capability, spec.shape.moves());
        let report = String::from_utf8_lossy(&output.stderr);
        let spilled = report.split(", ").filter_map(|it| it.strip_suffix(" bytes spill stores"));
        let spilled = spilled.map(|bytes| bytes.parse::<u32>().unwrap()).max();
        let is_fine = output.status.success() && spilled.unwrap() <= most_spilled(spec);
        (!is_fine).then(|| format!("{what:?}\n{report}"))
    };
    let specs = specs.into_iter().unique().collect_vec();
    let (first, second) = specs.split_at(specs.len() / 2);
    let failures = |specs: &[_]| specs.iter().filter_map(assemble).collect::<String>();
    let failures = std::thread::scope(|scope| {
        let other = scope.spawn(|| failures(first));
        failures(second) + &other.join().unwrap()
    });
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn a_ring_has_one_kernel_whatever_the_rank_and_the_size() {
    let shapes = [16, 128].into_iter().flat_map(|ranks| {
        let ring = Algorithm::load("allreduce_ring").unwrap().compile(&Target::new(ranks)).unwrap();
        (0..ranks).map(move |rank| RankProgram::new(&ring, Rank(rank)).unwrap().shape)
    });
    assert_eq!(shapes.collect::<HashSet<_>>().len(), 1);
}

#[test]
fn the_cache_survives_races_damage_a_useless_folder_and_a_stopped_job() {
    let spec = spec("broadcast_direct", &Target::new(2), 0, DataType::F32, Operator::Sum);
    let expected = hocket_kernels::code(&spec, Processor::Gpu(90.into())).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let check =
        |cache: Cache| assert!(cache.code(&spec, Processor::Gpu(90.into())).unwrap() == expected);
    std::thread::scope(|scope| {
        (0..4).for_each(|_| drop(scope.spawn(|| check(Cache(folder.path().into())))))
    });

    let files = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let entry = files.filter(|path| path.extension().is_none()).exactly_one().unwrap();
    let whole = std::fs::read(&entry).unwrap();
    for damaged in [&whole[..whole.len() / 2], &[], &whole.to_ascii_uppercase()] {
        std::fs::write(&entry, damaged).unwrap();
        check(Cache(folder.path().into()));
        assert!(std::fs::read(&entry).unwrap() == whole);
    }
    check(Cache(entry.join("below a file")));

    // As a job that was stopped while it compiled would.
    let lock = std::fs::File::create(entry.with_extension("lock")).unwrap();
    lock.lock().and_then(|()| std::fs::remove_file(&entry)).unwrap();
    check(Cache(folder.path().into()));
    assert!(std::fs::read(&entry).unwrap() == whole);
}
