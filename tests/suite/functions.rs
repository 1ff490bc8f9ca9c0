//! Device functions, which `hocket compile --emit device` writes.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use hocket_testing::{ignore, required_variable};
use tempfile::TempDir;

use crate::support::{HOCKET, with_gpu};

fn folder() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn emit(arguments: &str, path: &Path) -> Output {
    let mut command = Command::new(HOCKET);
    command.arg("compile").args(arguments.split(' ')).args(["--emit", "device", "-o"]).arg(path);
    command.output().unwrap()
}

#[track_caller]
fn succeeds(output: std::io::Result<Output>) -> String {
    let output = output.unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into();
    assert!(output.status.success(), "{text}");
    text
}

/// Adds the flags with which a program finds NCCL's header and Hocket's library.
fn with_nccl<'c>(compiler: &'c mut Command, folder: &Path) -> &'c mut Command {
    let library = std::env::current_exe().unwrap().with_file_name("libhocket_nccl.so");
    fs::hard_link(&library, folder.join("libnccl.so.2")).unwrap();
    compiler.arg("-I").arg(required_variable("HOCKET_NCCL").with_file_name("../include"));
    compiler.arg("-I").arg(folder).arg(library).args(["-Xlinker", "-rpath", "-Xlinker"]).arg(folder)
}

/// Builds `functions.c` for an algorithm and its flags, and returns the command that runs it.
pub fn caller(algorithm: &str, ranks: u32, flags: &str) -> (TempDir, Command) {
    let folder = folder();
    let [module, program] = ["own.ptx", "caller"].map(|name| folder.path().join(name));
    succeeds(Ok(emit(&format!("{algorithm} --ranks {ranks} --dtype i32 {flags}"), &module)));
    let function = fs::read_to_string(&module).unwrap();
    let symbol = &function[function.find("own_").unwrap()..][.."own_".len() + 16];
    let kernel = include_str!("functions.ptx").replace("FUNCTION", symbol);
    fs::write(&module, format!("{function}{kernel}")).unwrap();

    let mut compiler = Command::new("cc");
    compiler.args(["-Wall", "-Werror", "-Wno-unused-function", "-Ibindings/nccl/tests/c"]);
    compiler.args(["tests/suite/functions.c", "-o"]).arg(&program);
    succeeds(with_nccl(&mut compiler, folder.path()).output());
    let mut command = Command::new(program);
    command.arg(module).arg(algorithm.rsplit_once('_').unwrap().0).arg(ranks.to_string());
    command.envs([("ON_GPU", "1"), ("NCCL_SOCKET_IFNAME", "lo")]);
    (folder, command)
}

/// The algorithms for one node, each with its number of ranks and its flags.
pub const CASES: [(&str, u32, &str); 4] = [
    ("reduce_scatter_direct", 4, "--protocol bulk"),
    ("allreduce_ring", 3, "--protocol packets"),
    ("allgather_direct", 3, "--protocol lines"),
    ("allreduce_nvls", 3, "--nvls"),
];

#[test]
fn a_function_assembles_and_any_name_stays_text() {
    let (folder, ptxas) = (folder(), required_variable("HOCKET_PTXAS"));
    let program = folder.path().join(r#"a "*??é\.coll"#);
    let text = "algorithm star: allreduce { for r in all { output[r] = reduce(input[all]) } }";
    fs::write(&program, text).unwrap();
    let module = folder.path().join("own.ptx");
    let mut command = Command::new(HOCKET);
    command.arg("compile").arg(&program).args(["--ranks", "8", "--nodes", "2", "--dtype", "bf16"]);
    succeeds(command.args(["--emit", "device", "-o"]).arg(&module).output());
    let flags = ["-arch=sm_90", "-c", "--warning-as-error", "-maxrregcount=128", "own.ptx"];
    succeeds(Command::new(ptxas).args(flags).current_dir(&folder).output());

    let source = "#include <stdio.h>\n#include \"own.h\"\n\
                  int main(void) { return fputs(own_function.schedule, stdout) < 0; }";
    let [printer, stored] = ["print.c", "own.ron"].map(|name| folder.path().join(name));
    fs::write(&printer, source).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-std=c99", "-Wall", "-Werror", "-Ibindings/nccl/tests/c"]).arg(&printer);
    succeeds(with_nccl(compiler.arg("-o").arg(&module), folder.path()).output());
    let schedule = succeeds(Command::new(&module).output());
    assert!(schedule.contains(r#"a \"*??é\\.coll"#), "{schedule}");
    fs::write(&stored, schedule).unwrap();
    assert_eq!(hocket::Algorithm::load(stored.to_str().unwrap()).unwrap().name(), "star");
}

#[test]
fn what_a_function_cannot_do_is_refused_and_nothing_is_written() {
    let folder = folder();
    for (arguments, name, cause) in [
        ("allreduce_direct", "my-own.ptx", "must be NAME.ptx"),
        ("allreduce_direct", "own.h", "must be NAME.ptx"),
        ("allreduce_direct --buffers registered", "own.ptx", "needs plain buffers"),
        ("allreduce_direct --op premulsum", "own.ptx", "cannot apply a factor"),
        ("allreduce_direct --tma", "own.ptx", "cannot use TMA"),
        ("examples/tutorial/norm.coll", "own.ptx", "cannot have types or formulas"),
    ] {
        let output = emit(arguments, &folder.path().join(name));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(cause), "{arguments}: {message}");
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

mod gpu {
    use super::*;

    #[test]
    fn a_kernel_calls_a_function_tile_by_tile() {
        with_gpu(|| {
            for (algorithm, ranks, flags) in CASES {
                let text = succeeds(caller(algorithm, ranks, flags).1.output());
                assert!(text.contains("has no NVLS") || !text.contains("hocketBind"), "{text}");
            }
        });
    }

    #[test]
    fn the_example_gives_the_same_product_either_way() {
        with_gpu(|| {
            if Command::new("nvcc").arg("--version").output().is_err() {
                ignore("there is no nvcc");
            }
            let folder = folder();
            let [module, object, program] =
                ["scatter.ptx", "scatter.o", "matmul"].map(|it| folder.path().join(it));
            succeeds(Ok(emit("reduce_scatter_direct --ranks 2 --dtype bf16", &module)));
            let nvcc = || {
                let mut command = Command::new("nvcc");
                command.args(["-arch=native", "-maxrregcount=128"]);
                command
            };
            succeeds(nvcc().args(["-dc", "-o"]).args([&object, &module]).output());
            let mut compiler = nvcc();
            compiler
                .args(["-rdc=true", "examples/device/matmul.cu", "-o"])
                .args([&program, &object]);
            succeeds(with_nccl(&mut compiler, folder.path()).output());
            let text =
                succeeds(Command::new(program).args(["2", "8", "512", "512", "64"]).output());
            assert!(text.contains("overlapped"), "{text}");
        });
    }
}
