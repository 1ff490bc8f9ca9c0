//! The library as programs for NCCL see it. Those are in C, and are built against the header of the
//! NCCL that `HOCKET_NCCL` names.

#[macro_use]
extern crate hocket_testing;

#[path = "interface/plugins.rs"]
mod plugins;
#[path = "interface/processes.rs"]
mod processes;
#[path = "interface/virtual_machines.rs"]
mod virtual_machines;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, OnceLock};

use hocket_testing::{ignore, main, required_variable};
use itertools::Itertools;

mod settings;

/// What PyTorch and nccl-tests import, and the calls with configs and the one-sided ones.
const NEEDED: &str = "AllGather AllReduce AlltoAll Bcast Broadcast Reduce ReduceScatter Gather \
    Scatter Send Recv GroupStart GroupEnd GroupSimulateEnd GetUniqueId CommInitAll CommInitRank \
    CommInitRankConfig CommInitRankScalable CommSplit CommShrink CommFinalize CommDestroy \
    CommAbort GetVersion GetErrorString GetLastError CommGetAsyncError CommCount CommUserRank \
    MemAlloc MemFree CommRegister CommDeregister CommWindowRegister CommWindowDeregister \
    RedOpCreatePreMulSum RedOpDestroy DevCommCreate DevCommDestroy CommQueryProperties TeamLsa \
    AllGatherConfig AllReduceConfig AlltoAllConfig BroadcastConfig ReduceConfig \
    ReduceScatterConfig GatherConfig ScatterConfig PutSignal Signal WaitSignal";

#[derive(Clone, Copy, PartialEq)]
enum Processor {
    Cpu,
    Gpu,
}

fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libhocket_nccl.so")
}

/// The path of NVIDIA's library. The test is ignored if there is none.
fn real_nccl() -> PathBuf {
    required_variable("HOCKET_NCCL")
}

/// Runs a command, and returns whether it succeeded and what it printed.
fn outcome(command: &mut Command) -> (bool, String) {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into();
    (output.status.success(), text)
}

fn printed(command: &mut Command) -> String {
    let (has_succeeded, text) = outcome(command);
    assert!(has_succeeded, "{command:?} failed:\n{text}");
    text
}

fn compiler(nccl: &Path) -> Command {
    let mut command = Command::new("cc");
    command
        .args(["-Wall", "-Werror", "-fgnu89-inline", "-Itests/c", "-isystem"])
        .arg(nccl.with_file_name("../include"));
    command
}

/// The command that runs a scenario. The program is linked to the real NCCL, and Hocket's library
/// is preloaded in its place.
fn scenario(name: &str, processor: Processor) -> Command {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let nccl = real_nccl();
    let program = PROGRAM.get_or_init(|| {
        let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("scenarios");
        printed(compiler(&nccl).arg("tests/c/scenarios.c").arg(&nccl).arg("-o").arg(&program));
        program
    });
    let mut command = preloaded(program, processor);
    command.arg(name);
    command
}

fn preloaded(program: &Path, processor: Processor) -> Command {
    let mut command = Command::new(program);
    command.env("LD_PRELOAD", library()).env("NCCL_SOCKET_IFNAME", "lo");
    match processor {
        Processor::Cpu => command.env("CUDA_VISIBLE_DEVICES", ""),
        Processor::Gpu
            if hocket_engine::Backend::Auto.resolved() == hocket_engine::Backend::Cpu =>
        {
            ignore("there is no GPU")
        }
        // The ranks may share one GPU, some with two communicators at once.
        Processor::Gpu => command.envs([
            ("ON_GPU", "1"),
            ("NCCL_MAX_CTAS", "8"),
            ("CUDA_DEVICE_MAX_CONNECTIONS", "16"),
        ]),
    };
    command
}

/// Lets one test at a time use the GPU. All blocks of a communicator's kernels must be resident at
/// once, and another test's kernels could prevent that.
static GPU: Mutex<()> = Mutex::new(());

fn run(name: &str, processor: Processor) {
    let _turn = (processor == Processor::Gpu).then(|| GPU.lock());
    printed(&mut scenario(name, processor));
}

fn pytorch() {
    let _turn = GPU.lock();
    let mut python = preloaded("python3".as_ref(), Processor::Gpu);
    if !outcome(Command::new("python3").args(["-c", "import torch"])).0 {
        ignore("there is no PyTorch");
    }
    python.args("-m torch.distributed.run --standalone --local-addr 127.0.0.1".split(' '));
    python.args(["--nproc-per-node", "4", "tests/torch_distributed.py"]).env("NCCL_DEBUG", "INFO");
    for lazily in ["", "1"] {
        let log = printed(python.env("LAZY", lazily));
        assert!(log.contains("Hocket") && log.matches("is right").count() == 4, "{log}");
    }
}

/// NVIDIA's compiler, with NCCL's headers. The test is ignored if there is none.
fn nvcc() -> Command {
    if Command::new("nvcc").arg("--version").output().is_err() {
        ignore("there is no nvcc");
    }
    let mut command = Command::new("nvcc");
    command
        .args(["-arch=native", "-std=c++17", "-I"])
        .arg(real_nccl().with_file_name("../include"));
    command
}

fn device_kernels() {
    let (_turn, mut scenario) = (GPU.lock(), scenario("device_kernels", Processor::Gpu));
    let module = Path::new(env!("CARGO_TARGET_TMPDIR")).join("device.cubin");
    printed(nvcc().args(["-cubin", "tests/c/device.cu", "-o"]).arg(&module));
    printed(scenario.env("KERNELS", module));
}

macro_rules! scenarios {
    (both: $($both:ident),*; gpu: $($gpu:ident),*) => {
        const SCENARIOS: &[&str] = &[$(stringify!($both)),*, $(stringify!($gpu)),*];

        mod cpu {$(
            #[test]
            fn $both() {
                super::run(stringify!($both), super::Processor::Cpu);
            }
        )*}
        mod gpu {
            scenarios!(@gpu $($both),*, $($gpu),*);

            #[test]
            fn pytorch() {
                super::pytorch();
            }

            #[test]
            fn device_kernels() {
                super::device_kernels();
            }
        }
    };
    (@gpu $($name:ident),*) => {$(
        #[test]
        fn $name() {
            super::run(stringify!($name), super::Processor::Gpu);
        }
    )*};
}

scenarios!(
    both: bad_arguments, collectives, types_and_operators, call_configs, transfers,
        one_thread_for_all_ranks, non_blocking, split, shrink_after_a_death, grow, revoke_and_go_on,
        abort_from_another_thread, ranks_that_finish_first_fail_nobody, windows, suspension,
        a_half_precision_average;
    gpu: device_windows, device_proxy, one_sided_calls_in_graphs, streams, a_pending_receive_stalls_nothing, graphs, windows_during_a_capture,
        an_early_receive, opposite_orders
);

fn symbols(library: &Path) -> BTreeSet<String> {
    let listing = printed(Command::new("nm").args(["-D", "--defined-only", "-j"]).arg(library));
    listing.lines().map(Into::into).collect()
}

#[test]
fn it_is_named_as_nccl_and_exports_only_nccls_symbols() {
    let own = symbols(&library());
    for name in NEEDED.split(' ') {
        assert!(
            own.contains(&format!("nccl{name}")) && own.contains(&format!("pnccl{name}")),
            "{name}"
        );
    }
    // A program may have an LLVM of its own.
    let strays = own.iter().filter(|it| !it.trim_start_matches('p').starts_with("nccl"));
    assert_eq!(strays.collect_vec(), ["hocketBind"]);
    assert!(
        printed(Command::new("readelf").arg("-d").arg(library()))
            .contains("soname: [libnccl.so.2]")
    );
}

#[test]
fn no_entry_point_is_left_to_the_real_nccl() {
    let nccl = real_nccl();
    assert_eq!(symbols(&nccl).difference(&symbols(&library())).collect_vec(), [""; 0]);
}

#[test]
fn the_layouts_and_numbers_are_the_headers() {
    let nccl = real_nccl();
    let assertion =
        |(theirs, ours): (String, i64)| format!("_Static_assert({theirs} == {ours}, \"\");\n");
    let text: String = hocket_nccl::layout().into_iter().map(assertion).collect();
    let file = tempfile::NamedTempFile::with_suffix(".c").unwrap();
    std::fs::write(&file, format!("#include \"device_api.h\"\n{text}")).unwrap();
    printed(compiler(&nccl).arg("-fsyntax-only").arg(file.path()));
}

fn with_variables(name: &str, variables: &[(&str, &str)]) -> (bool, String) {
    outcome(scenario(name, Processor::Cpu).envs(variables.iter().copied()))
}

#[test]
fn the_log_says_what_ran() {
    let (_, log) = with_variables("call_configs", &[("NCCL_DEBUG", "info")]);
    for line in [
        "as NCCL version 2.32.7",
        "rank 1 of 2: allreduce of up to 256.0 KiB of i32 runs allreduce_ring (",
        "runs allreduce_swing (",
        "2 blocks)",
        "runs allgather_direct (bulk, copy",
        "no algorithm named `none_such`",
    ] {
        assert!(log.contains(line), "`{line}` is not in:\n{log}");
    }
    assert_eq!(with_variables("call_configs", &[]), (true, String::new()));

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("%h.%p.log");
    let variables = [("NCCL_DEBUG", "VERSION"), ("NCCL_DEBUG_FILE", file.to_str().unwrap())];
    assert_eq!(with_variables("call_configs", &variables), (true, String::new()));
    let lines =
        |file: std::fs::DirEntry| std::fs::read_to_string(file.path()).unwrap().lines().count();
    assert_eq!(folder.path().read_dir().unwrap().flatten().map(lines).collect_vec(), [1, 1]);
}

#[test]
fn the_environment_is_obeyed_or_named_as_the_fault() {
    let own = [("HOCKET_ALGORITHMS", "../../examples/grid.coll"), ("HOCKET_SELECT", "grid")];
    let cases: [(&[_], _, _); 10] = [
        (&own, true, "of i32 runs grid ("),
        (&own[1..], false, "no algorithm named `grid`"),
        (&[("NCCL_MIN_CTAS", "4"), ("NCCL_MAX_CTAS", "4")], true, " 4 blocks)"),
        (&[("NCCL_MAX_CTAS", "many")], true, "NCCL_MAX_CTAS is `many`, which counts as 0"),
        (&[("NCCL_SOCKET_IFNAME", "=none,lo"), ("NCCL_IB_HCA", "^=mlx5_0:1")], true, "runs"),
        (&[("NCCL_IB_TC", "0x6a"), ("NCCL_IB_SL", "-1")], true, "runs"),
        (&[("NCCL_IB_TC", "0x100")], true, "NCCL_IB_TC is passed over"),
        (&[("NCCL_SOCKET_IFNAME", "=l")], false, "no network interface that is up matches `=l`"),
        (&[("HOCKET_BUNDLE", "absent.hocket")], false, "cannot read the bundle absent.hocket"),
        (&[("HOCKET_TIMEOUT", "-1")], false, "HOCKET_TIMEOUT is in seconds"),
    ];
    for (variables, succeeds, words) in cases {
        let variables = [variables, &[("NCCL_DEBUG", "INFO")]].concat();
        let (has_succeeded, log) = with_variables("one_allreduce", &variables);
        assert!(has_succeeded == succeeds && log.contains(words), "with {variables:?}:\n{log}");
    }
}
