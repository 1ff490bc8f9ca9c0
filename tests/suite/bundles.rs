//! Tests of valid bundles: which calls they cover, and that they need no compiler.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use hocket::{
    Algorithm, Backend, Call, Communicator, Config, DataType, Error, Hardware, Kind, Library,
    NicReach, Operation, Partition, Protocol, Rank, Registered, Target,
};
use hocket_engine::trial::Trial;
use hocket_kernels::{HostKernel, Processor};
use hocket_plan::Capability;
use hocket_plan::abi::{HostCode, KernelSpec, RankProgram};
use hocket_plan::{Collective, Lengths, Part, Preamble, ReductionOrder, Shape, verify};
use hocket_runtime::{Bundle, Choice, Programs, Query, Recipe, StoredFile};
use hocket_testing::ignore;
use itertools::{Itertools, iproduct};
use strum::VariantArray;
use tempfile::{NamedTempFile, TempPath};

use crate::command_line::json;
use crate::experts::check_split_calls;
use crate::support::{buffers, check, config, with_gpu};
use crate::tables::{allreduce, run};
use crate::uneven::check_host_counts;

/// Made by the first release of the format, with `tests/stored/table-1.ron` and `right.xml`.
pub const STORED: &str = "tests/stored/bundle-1.hocket";

pub fn make(arguments: &str) -> TempPath {
    let path = NamedTempFile::new().unwrap().into_temp_path();
    json(&format!("bundle {arguments} -o {}", path.display()));
    path
}

/// A source of programs that has only a bundle and no compiler. It uses LLVM only to link the CPU's
/// object files.
struct Alone(Bundle);

impl Programs for Alone {
    fn files(&self) -> Vec<StoredFile> {
        self.0.files()
    }
    fn admit(&self, hardware: &Hardware) -> Result<(), Error> {
        self.0.admit(hardware)
    }
    fn collective(&self, name: &str, hardware: &Hardware, root: Rank) -> Result<Collective, Error> {
        self.0.collective(name, hardware, root)
    }
    fn select(&self, query: &Query) -> Result<Choice, Error> {
        self.0.select(query)
    }
    fn program(
        &self,
        recipe: &Recipe,
        rank: Rank,
        order: Option<&ReductionOrder>,
        lengths: Lengths,
    ) -> Result<RankProgram, Error> {
        self.0.program(recipe, rank, order, lengths)
    }
    fn gpu_kernel(&self, spec: &KernelSpec, capability: Capability) -> Result<Vec<u8>, Error> {
        self.0.gpu_kernel(spec, capability)
    }
    fn host_kernel(&self, spec: &KernelSpec) -> Result<Arc<dyn HostCode>, Error> {
        // A GPU would use the general kernel, which the CPU does not have.
        let object = match spec.is_uneven {
            true => hocket_kernels::code(spec, Processor::Host).unwrap(),
            false => self.0.host_object(spec, &Processor::Host.description())?,
        };
        Ok(Arc::new(HostKernel::link(&object).unwrap()))
    }
}

pub fn on_cpu(nodes: u32) -> Config {
    let mut config = config(Backend::Cpu, Duration::from_secs(20));
    config.nodes = Some(nodes);
    config
}

pub fn alone<T: Send>(
    path: &Path,
    (ranks, config): (u32, &Config),
    work: impl Fn(&mut Communicator) -> Result<T, Error> + Sync,
) -> Result<Vec<T>, Error> {
    let programs = Arc::new(Alone(Bundle::open(path)?));
    hocket::on_each_rank(Communicator::local(ranks, config, programs)?, work)
}

fn every_call(own: &mut Communicator, kinds: &[Kind]) -> Result<(), Error> {
    for is_registered in [false, true] {
        let buffers = buffers(own, is_registered, DataType::F32, 1 << 16)?;
        for (&kind, bytes, in_place) in iproduct!(kinds, [100, 200_000], [false, true]) {
            for root in (0..if kind.has_root() { own.ranks() } else { 1 }).map(Rank) {
                let collective = Collective::standard(kind, own.ranks(), root);
                let trial = Trial { in_place, ..Trial::new(collective, DataType::F32, bytes) };
                check(own, Call::new(kind).root(root), &trial, &buffers)?;
            }
        }
    }
    own.barrier()
}

#[test]
fn a_bundle_alone_runs_every_call_however_the_ranks_are_numbered() {
    let path = make("--topology dgx-h100:2 --backend cpu --shapes 2x2,1x2+1x1 --dtype f32");
    let kinds = Kind::VARIANTS.iter().copied().filter(|&it| it != Kind::Barrier).collect_vec();
    let work = |own: &mut Communicator| {
        let rank = own.rank().0;
        let interleaved = own.split(Some(0), [0, 3, 1, 2][rank as usize])?;
        let with_the_smaller_node_first = own.split((rank > 0).then_some(0), 0)?;
        for mut part in [interleaved, with_the_smaller_node_first].into_iter().flatten() {
            every_call(&mut part, &kinds)?;
        }
        // Elements that are only copied may be of any type.
        let gather = (Kind::AllGather, Rank(0));
        run(own, Call::new(Kind::AllGather), gather, (DataType::U8, 7, false))?;

        let [sent, received] = buffers(own, false, DataType::U32, 1)?;
        sent.view().write(&[rank])?;
        own.group([
            Operation::Send(sent.view(), Rank((rank + 1) % 4)),
            Operation::Receive(received.view(), Rank((rank + 3) % 4)),
        ])?;
        received.view().read::<u32>()
    };
    assert_eq!(alone(&path, (4, &on_cpu(2)), work).unwrap(), [[3], [0], [1], [2]]);
}

#[test]
fn a_bundle_alone_runs_uneven_calls_however_the_ranks_are_numbered() {
    let arguments = "--topology dgx-h100:2 --backend cpu --shapes 2x2 --dtype i32";
    let path = make(&format!("{arguments} --collective alltoall,allgather,reduce_scatter"));
    let work = |own: &mut Communicator| {
        let key = [0, 3, 1, 2][own.rank().index()];
        check_host_counts(own, 70_001)?;
        check_host_counts(&mut own.split(Some(0), key)?.unwrap(), 70_001)
    };
    alone(&path, (4, &on_cpu(2)), work).unwrap();
}

#[test]
fn a_bundle_alone_routes_dispatches_and_combines() {
    let arguments = "dispatch combine --ranks 3 --backend cpu --dtype f32";
    let path = make(&format!("{arguments} --collective allgather"));
    let work = |own: &mut Communicator| {
        check_split_calls(own, ["dispatch", "combine"], Default::default())
    };
    alone(&path, (3, &on_cpu(1)), work).unwrap();
}

#[test]
fn a_bundle_alone_keeps_the_invariant_order_for_every_root() {
    let arguments = "--topology dgx-h100:2 --backend cpu --shapes 2x2 --dtype f32";
    let path = make(&format!("{arguments} --collective reduce --invariant"));
    let mut config = on_cpu(2);
    config.invariant = true;
    let work = |own: &mut Communicator| {
        let key = [0, 2, 1, 3][own.rank().index()];
        every_call(&mut own.split(Some(0), key)?.unwrap(), &[Kind::Reduce])
    };
    alone(&path, (4, &config), work).unwrap();

    // A schedule that serves another root by renumbering would reduce in another order.
    let path = make("--ranks 3 --backend cpu --dtype f32 --collective reduce");
    config.nodes = None;
    let ranks = Library::new().with_bundle(&path).unwrap().communicators(3, &config).unwrap();
    hocket::on_each_rank(ranks, |own| every_call(own, &[Kind::Reduce])).unwrap();
}

#[test]
fn a_bundle_keeps_to_its_topologys_links() {
    let path = make("--topology ring:4 --backend cpu --collective broadcast");
    let on = |topology: &str| {
        let mut config = config(Backend::Cpu, Duration::from_secs(20));
        config.topology = Some(hocket::load_topology(topology).unwrap().into());
        alone(&path, (4, &config), |own| every_call(own, &[Kind::Broadcast]))
    };
    on("ring:4").unwrap();
    assert!(on("mesh:2x2").unwrap_err().to_string().contains("made for other links"));
    let listed = json(&format!("bundle --list {}", path.display()));
    let schedules = listed["shapes"][0]["schedules"].as_array().unwrap();
    assert!(schedules.iter().all(|schedule| schedule["renumbers"] == false));
}

#[test]
fn a_bundle_says_what_it_runs_for_each_size() {
    let path = make("--ranks 2 --backend cpu --collective allreduce --dtype f32");
    let explain = |call: &str| -> serde_json::Value {
        let arguments = format!("explain {call} --ranks 2 --on cpu --json");
        let mut command = Command::new(env!("CARGO_BIN_EXE_hocket"));
        let output = command.args(arguments.split(' ')).env("HOCKET_BUNDLE", &path).output();
        serde_json::from_slice(&output.unwrap().stdout).unwrap()
    };
    let calls = ["allreduce", "allreduce --dtype f64", "allgather"];
    assert_eq!(calls.map(|call| explain(call)["is_precompiled"] == true), [true, false, false]);

    let listed = json(&format!("bundle --list {}", path.display()));
    let mut calls = listed["shapes"][0]["calls"].as_array().unwrap().iter();
    let plain = calls.find(|it| it["subject"] == "allreduce" && it["registered"]["input"] == false);
    let choices = plain.unwrap()["choices"].as_array().unwrap();
    let shape = Shape { ranks: 2, nodes: Partition::default(), domains: Partition::default() };
    let (bundle, hardware) = (Bundle::open(&path).unwrap(), Hardware::new(shape, false));
    assert!(choices.len() > 1);
    for bytes in (2..40).map(|power| 1_u64 << power) {
        let query = Query::new(&hardware, Some(Kind::AllReduce), DataType::F32, bytes);
        let recipe = bundle.select(&query).unwrap().recipe;
        let row = choices.iter().find(|it| it["up_to"].as_u64().is_none_or(|end| bytes <= end));
        assert_eq!(row.unwrap()["algorithm"], *recipe.algorithm, "{bytes} bytes");
    }
}

#[test]
fn renumbered_schedules_pass_the_verifier_and_keep_their_kernels() {
    let shape = |nodes: [u32; 8]| Shape {
        ranks: 8,
        nodes: Partition::by(nodes),
        domains: Partition::by(nodes),
    };
    let (old, new) = (shape([0, 0, 0, 0, 1, 1, 1, 1]), shape([0, 1, 1, 0, 0, 0, 1, 1]));
    let forms = [(Protocol::Bulk, true), (Protocol::Bulk, false), (Protocol::Packets, false)];
    for (algorithm, (protocol, is_registered)) in iproduct!(Algorithm::built_in(), forms) {
        let Some(kind) = algorithm.kind() else { continue };
        let mut target = Target::new(8).on_nodes(2).unwrap();
        (target.protocol, target.nic_reach) = (protocol, NicReach::Windows);
        if is_registered {
            target.registered = Registered::all_of(Some(kind));
        }
        let verified = algorithm.compile(&target).unwrap();
        let roots = kind.has_root().then_some((Rank(0), Rank(6)));
        let renumbering = old.renumbering(&new, roots).unwrap();
        let part = |rank| {
            let before = Part::new(&verified, renumbering.old_rank(Rank(rank)));
            let shape = RankProgram::encode(&Preamble::new(&verified), &before).unwrap().shape;
            let after = Preamble::new(&verified).renumbered(before, &renumbering).unwrap();
            let program = RankProgram::encode(&after.0, &after.1).unwrap();
            assert_eq!(program.shape, shape, "{} for {target:?}", algorithm.name());
            after
        };
        let (mut preambles, parts): (Vec<_>, _) = (0..8).map(part).unzip();
        let schedule = preambles.remove(0).join(parts);
        assert_eq!(schedule.collective, Collective::standard(kind, 8, Rank(6)));
        assert_eq!(schedule.domains, new.domains);
        verify(schedule).unwrap_or_else(|why| panic!("{}: {why}", algorithm.name()));
    }
}

#[test]
fn a_bundle_for_gpus_holds_the_compilers_kernels_and_is_always_the_same() {
    let arguments = "--topology dgx-a100:1 --shapes 1x4 --collective reduce --dtype bf16 \
                     --capability 80";
    let [path, again] = [1, 3].map(|jobs| make(&format!("{arguments} -j {jobs}")));
    assert!(std::fs::read(&path).unwrap() == std::fs::read(again).unwrap());

    let (bundle, compiler) = (Bundle::open(&path).unwrap(), Library::new().programs());
    let shape = Shape { ranks: 4, nodes: Partition::default(), domains: Partition::default() };
    let hardware = Hardware::new(shape, true);
    bundle.admit(&hardware).unwrap();
    let uses_lines = |keeps_lines_whole| {
        let mut hardware = hardware.clone();
        hardware.keeps_lines_whole = keeps_lines_whole;
        let query =
            |power| Query::new(&hardware, Some(Kind::Reduce), DataType::Bf16, 1_u64 << power);
        let protocol = |power: u32| bundle.select(&query(power)).unwrap().recipe.target.protocol;
        (1..40).map(protocol).any(|it| it == hocket::Protocol::Lines)
    };
    assert_eq!([true, false].map(uses_lines), [true, false]);
    for (bytes, rank) in iproduct!([2, 1 << 20, 1 << 40], (0..4).map(Rank)) {
        let query = Query::new(&hardware, Some(Kind::Reduce), DataType::Bf16, bytes);
        let recipe = bundle.select(&query).unwrap().recipe;
        let [stored, fresh] = [&bundle, &*compiler as &dyn Programs]
            .map(|source| source.program(&recipe, rank, None, Lengths::Even).unwrap());
        assert_eq!(stored.digest, fresh.digest);
        assert!(
            bytemuck::cast_slice::<_, u8>(&stored.table)
                == bytemuck::cast_slice::<_, u8>(&fresh.table)
        );
        let is_long = bytes == 1 << 40 && stored.scratch.slots_of(hocket_plan::Area::Scratch) > 0;
        let spec = KernelSpec {
            is_long,
            ..KernelSpec::new(stored.shape, query.data_type, query.operator)
        };
        // A later GPU's driver compiles the same PTX.
        assert!(
            bundle.gpu_kernel(&spec, 86.into()).unwrap()
                == compiler.gpu_kernel(&spec, 80.into()).unwrap()
        );
        let older = bundle.gpu_kernel(&spec, 70.into()).unwrap_err().to_string();
        assert!(older.contains("--capability 80,70"), "{older}");
    }
}

#[test]
fn a_bundle_of_the_first_version_runs_as_it_is_and_gets_new_kernels() {
    let work = |own: &mut Communicator| {
        let (call, kind) = (Call::algorithm("right"), (Kind::AllReduce, Rank(0)));
        run(own, call, kind, (DataType::F32, 1000, false))?;
        Ok([allreduce(own, 256, false)?, allreduce(own, 999, true)?].map(|it| it.recipe.algorithm))
    };
    let by_its_table = ["allreduce_ring", "allreduce_tree"];
    let ranks = Library::new().with_bundle(STORED).unwrap().communicators(2, &on_cpu(1)).unwrap();
    assert_eq!(hocket::on_each_rank(ranks, work).unwrap()[0], by_its_table);

    // Its parts lack the counts that an average needs, which are worked out again.
    let (bundle, compiler) = (Bundle::open(STORED).unwrap(), Library::new().programs());
    let communicator = Library::new().communicators(2, &on_cpu(1)).unwrap().remove(0);
    let query = Query::new(communicator.hardware(), Some(Kind::AllReduce), DataType::F32, 1024);
    let recipe = bundle.select(&query).unwrap().recipe;
    let [old, new] = [&bundle as &dyn Programs, &*compiler]
        .map(|it| it.program(&recipe, Rank(1), None, Lengths::Even));
    let [old, new] = [old, new].map(|program| program.unwrap().table);
    assert_eq!(bytemuck::cast_slice::<_, u32>(&old), bytemuck::cast_slice::<_, u32>(&new));

    let refusal = alone(STORED.as_ref(), (2, &on_cpu(1)), work).unwrap_err().to_string();
    assert!(refusal.contains(&format!("`hocket bundle --refresh {STORED} -o ")), "{refusal}");
    let renewed = make(&format!("--refresh {STORED}"));
    assert_eq!(alone(&renewed, (2, &on_cpu(1)), work).unwrap()[0], by_its_table);
    let [old, new] = [STORED, renewed.to_str().unwrap()].map(|path| {
        let mut list = json(&format!("bundle --list {path}"));
        // Parts have grown since.
        for shape in list["shapes"].as_array_mut().unwrap() {
            let schedules = shape["schedules"].as_array_mut().unwrap();
            schedules.iter_mut().for_each(|schedule| schedule["part_bytes"] = 0.into());
        }
        list
    });
    assert_eq!((&old["shapes"], &old["table_rows"]), (&new["shapes"], &4.into()));
}

/// The program that links only the runtime, which `cargo test --workspace` builds.
fn example() -> PathBuf {
    let path = Path::new(env!("CARGO_BIN_EXE_hocket")).with_file_name("examples/bundled");
    if !path.exists() {
        ignore("the runtime's example is not built");
    }
    path
}

#[test]
fn a_program_with_only_the_runtime_opens_a_bundle_and_has_no_llvm() {
    let program = example();
    let mentions_llvm = |path: &Path| {
        let grep = Command::new("grep").args(["-qF", "LLVMContextCreate"]).arg(path).status();
        grep.unwrap().success()
    };
    assert!(mentions_llvm(env!("CARGO_BIN_EXE_hocket").as_ref()) && !mentions_llvm(&program));
    let output = Command::new(program).args(["Cargo.toml", "2"]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "error: Cargo.toml is not a bundle\n");
}

mod gpu {
    use super::*;

    #[test]
    fn a_program_with_only_the_runtime_runs_a_bundle() {
        with_gpu(|| {
            let program = example();
            let path = make("--ranks 2 --collective allreduce --capability 70 --max-blocks 8");
            let output = Command::new(program).arg(&path).arg("2").output().unwrap();
            let said = String::from_utf8_lossy(&output.stdout);
            assert_eq!(said.matches("every element is 1\n").count(), 2, "{output:?}");
        });
    }
}

#[test]
fn a_bundle_of_version_2_still_opens() {
    let library = Library::new().with_bundle("tests/stored/bundle-2.hocket").unwrap();
    let work = |own: &mut Communicator| Ok(allreduce(own, 256, false)?.recipe.algorithm);
    let ranks = library.communicators(2, &on_cpu(1)).unwrap();
    assert_eq!(hocket::on_each_rank(ranks, work).unwrap()[0], "allreduce_ring");
}

#[test]
fn a_bundle_of_version_3_gives_every_rank_its_part_of_a_symmetric_schedule() {
    let library = Library::new().with_bundle("tests/stored/bundle-3.hocket").unwrap();
    let ranks = library.communicators(18, &on_cpu(1)).unwrap();
    let work = |own: &mut Communicator| Ok(allreduce(own, 256, false)?.recipe.algorithm);
    assert_eq!(hocket::on_each_rank(ranks, work).unwrap()[17], "allreduce_direct");
}
