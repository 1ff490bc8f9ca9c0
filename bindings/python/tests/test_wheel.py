"""The wheel's binaries, and the Python that the manual and the examples show."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import hocket

BINARIES = Path(hocket.__file__).parent / "lib"
COMMAND = Path(sys.executable).with_name("hocket")

NCCL_PROGRAM = r"""
#include <stdio.h>
typedef struct { char bytes[128]; } Id;
int ncclGetUniqueId(Id *);
int ncclCommInitRank(void **, int, Id, int);
int main(void) {
    Id id;
    void *communicator;
    return ncclGetUniqueId(&id) || ncclCommInitRank(&communicator, 1, id, 0);
}
"""


def output_of(*words, **keywords):
    return subprocess.check_output(words, text=True, timeout=600, **keywords)


def test_there_is_one_engine_and_it_needs_no_llvm():
    files = [path for path in BINARIES.parent.rglob("*") if path.is_file()]
    large = [path.name for path in files if path.stat().st_size > 8 << 20]
    assert large == ["libhocket_wheel.so"]
    assert not re.search("LLVM|python", output_of("readelf", "-d", BINARIES / large[0]))


@pytest.mark.parametrize("flags", [["--processes", "--backend=cpu"], ["--backend=virtual"]])
def test_the_command_runs(flags):
    topology = ["--topology=pcie-box"] if "--backend=virtual" in flags else []
    assert "every element is right" in output_of(COMMAND, "run", "allreduce", *flags, *topology)
    assert subprocess.run([COMMAND, "check", "missing"], capture_output=True).returncode == 2


def test_a_program_without_python_gets_hocket_as_its_nccl(monkeypatch):
    Path("main.c").write_text(NCCL_PROGRAM)
    Path("other.c").write_text(
        "int ncclGetUniqueId() { return 1; } int ncclCommInitRank() { return 1; }"
    )
    output_of("cc", "-shared", "-o", "libother.so", "other.c")
    output_of("cc", "main.c", "-L.", "-lother", "-Wl,-rpath,$ORIGIN")
    assert subprocess.run(["./a.out"]).returncode == 1
    monkeypatch.setenv("NCCL_DEBUG", "VERSION")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    assert "as NCCL version" in output_of(COMMAND, "exec", "--", "./a.out")


def test_the_module_takes_over_nccl_only_under_exec():
    script = """
import ctypes, hocket, os
hocket.check("allreduce_ring")
def has_nccl(name, mode):
    try:
        return hasattr(ctypes.CDLL(name, mode), "ncclAllReduce")
    except OSError:
        return False
print(has_nccl(None, 0), has_nccl("libnccl.so.2", os.RTLD_NOLOAD))
"""
    assert output_of(sys.executable, "-c", script) == "False False\n"
    assert output_of(COMMAND, "exec", "--", sys.executable, "-c", script) == "True True\n"


def test_the_stub_matches_the_native_module():
    pytest.importorskip("mypy")
    output_of(sys.executable, "-m", "mypy.stubtest", "hocket._native")


@pytest.mark.parametrize("page", ["tutorial.md", "python.md"])
def test_the_manual_runs(checkout, page):
    """Blocks that need a launcher are left out. A comment after `print` shows the output."""
    blocks = re.findall(r"```python\n(.*?)```", (checkout / "docs" / page).read_text(), re.DOTALL)
    script = "".join(block for block in blocks if "torch" not in block)
    shown = re.findall(r"^ *print\(.*\)  # (.*)$", script, re.MULTILINE)
    assert shown and output_of(sys.executable, "-c", script).splitlines() == shown


def test_the_sweep_draws_its_plot(checkout):
    pytest.importorskip("matplotlib")
    output = output_of(sys.executable, checkout / "examples/python/sweep_topologies.py", "out.png")
    assert output.count("GB/s") == 4 and Path("out.png").read_bytes().startswith(b"\x89PNG")
