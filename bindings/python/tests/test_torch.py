"""Collectives on PyTorch's tensors. Processes that share a GPU need MPS."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def torchrun(ranks, *words):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    local = ["--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return subprocess.check_output(
        [*launcher, *local, *words], env=environment, text=True, timeout=900
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_calls(device):
    torchrun(3, Path(__file__).with_name("torch_job.py"), device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_experts(device):
    torchrun(3, Path(__file__).with_name("experts_job.py"), device)


@pytest.mark.parametrize("mode", ["default", pytest.param("reduce-overhead", marks=needs_gpu)])
def test_ring_attention_trains_as_one_process_does(checkout, mode, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "graphs"))
    # The second job takes its graphs from the compiler's cache.
    for _ in range(2):
        output = torchrun(3, checkout / "examples/python/ring_attention.py", "--mode", mode)
        losses = [float(line.split()[3].rstrip(",")) for line in output.splitlines()]
        assert len(losses) == 10 and losses[-1] < 0.9 * losses[0]


def test_a_tensor_parallel_llama_decodes_the_same_tokens(checkout):
    pytest.importorskip("transformers")
    output = torchrun(2, checkout / "examples/python/llama.py", "--tokens", "16")
    whole, parallel = (line.split(": ")[1].split() for line in output.splitlines())
    assert whole == parallel and len(set(whole)) > 8


def test_the_tutorial_runs(checkout):
    blocks = re.findall(
        r"```python\n(.*?)```", (checkout / "docs/tutorial.md").read_text(), re.DOTALL
    )
    Path("shift.py").write_text(next(block for block in blocks if "torch" in block))
    assert sorted(torchrun(2, "shift.py").splitlines()) == [
        "rank 0 got [1.0] and has the gradient [20.0]",
        "rank 1 got [0.0] and has the gradient [10.0]",
    ]
