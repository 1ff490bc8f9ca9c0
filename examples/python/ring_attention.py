"""Trains causal self-attention over a sequence that is divided among the ranks.

Each rank keeps its own queries, and the keys and values travel around a ring. The collective that
passes them on is three lines long, and Hocket derives its backward pass. The losses and gradients
are compared with those of ordinary attention over the whole sequence in one process.

    torchrun --nproc-per-node 4 examples/python/ring_attention.py
"""

import argparse
import copy
import os

import torch
import torch.distributed
from torch import Tensor, nn

import hocket
import hocket.torch

PASS_ON = hocket.parse("""
collective pass_on: input[1] -> output[1] {
    for r in all { output[(r + 1) % ranks] = input[r] }
}
""")

HEADS, WIDTH, TOKENS_PER_RANK = 4, 128, 64


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.combine = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens: Tensor, ring: hocket.torch.Communicator | None = None) -> Tensor:
        projected = self.project(tokens).view(len(tokens), 3, HEADS, -1).permute(1, 2, 0, 3)
        if ring is None:
            query, key, value = projected
            mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            mixed = ring_attention(projected[0], projected[1:].contiguous(), ring)
        result: Tensor = self.combine(mixed.transpose(0, 1).reshape(tokens.shape))
        return result


def ring_attention(queries: Tensor, keys_values: Tensor, ring: hocket.torch.Communicator) -> Tensor:
    """Attends to one rank's keys and values at a time, and keeps a running softmax."""
    tokens = queries.shape[1]
    offsets = torch.arange(tokens, device=queries.device)
    mixed = torch.zeros_like(queries)
    log_total = torch.full_like(queries[..., :1], -torch.inf)
    for hops in range(ring.ranks):
        if hops > 0:
            keys_values = ring.run(PASS_ON, keys_values)
        keys, values = keys_values
        owner = (ring.rank - hops) % ring.ranks
        is_later = owner * tokens + offsets > ring.rank * tokens + offsets[:, None]
        scores = (queries @ keys.mT / queries.shape[-1] ** 0.5).masked_fill(is_later, -1e30)
        log_new = torch.logaddexp(log_total, scores.logsumexp(-1, keepdim=True))
        mixed = mixed * (log_total - log_new).exp() + (scores - log_new).exp() @ values
        log_total = log_new
    return mixed


def train(ring: hocket.torch.Communicator, steps: int, mode: str) -> None:
    torch.manual_seed(0)
    model = Attention().to(ring.device)
    reference = copy.deepcopy(model)
    tokens = torch.randn(ring.ranks * TOKENS_PER_RANK, WIDTH).to(ring.device)
    targets = tokens.cumsum(0) / torch.arange(1, len(tokens) + 1, device=ring.device)[:, None]
    own = slice(ring.rank * TOKENS_PER_RANK, (ring.rank + 1) * TOKENS_PER_RANK)

    def own_loss(tokens: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.mse_loss(model(tokens, ring), targets)

    compiled = own_loss if mode == "eager" else torch.compile(own_loss, fullgraph=True, mode=mode)
    optimizer = torch.optim.SGD([*model.parameters(), *reference.parameters()], lr=5)
    for step in range(steps):
        optimizer.zero_grad()
        loss = compiled(tokens[own], targets[own])
        loss.backward()
        expected = nn.functional.mse_loss(reference(tokens), targets)
        expected.backward()

        loss = ring.run("allreduce", loss.detach(), op="avg")
        torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
        error = 0.0
        for ours, theirs in zip(model.parameters(), reference.parameters()):
            assert ours.grad is not None and theirs.grad is not None
            ring.run("allreduce", ours.grad, out=ours.grad, op="avg")
            error = max(error, float((ours.grad - theirs.grad).norm() / theirs.grad.norm()))
        assert error < 1e-4, f"the gradients differ from the reference's by {error:.1e}"
        optimizer.step()
        if ring.rank == 0:
            print(f"step {step}: loss {loss:.6f}, relative error of the gradients {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--mode", default="default", help="a mode of torch.compile, or `eager`")
    arguments = parser.parse_args()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    # The group only introduces the ranks to each other, so any back end will do.
    torch.distributed.init_process_group("gloo")
    with hocket.torch.Communicator() as ring:
        train(ring, arguments.steps, arguments.mode)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
