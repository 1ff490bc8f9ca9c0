"""Trains a small transformer with PyTorch's `nccl` back end. Nothing in it knows of Hocket.

    torchrun --nproc-per-node 4 train.py
    hocket exec --algorithm ../grid.coll --select grid -- torchrun --nproc-per-node 4 train.py

The second sums the gradients by the allreduce in grid.coll, as NCCL_DEBUG=INFO shows.
"""
import argparse
import json
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

TOKENS, WIDTH, LAYERS, LENGTH, BATCH = 1024, 512, 4, 64, 8


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.layers = nn.Sequential(*(
            nn.TransformerEncoderLayer(WIDTH, 8, dropout=0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        ))
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.embedding(tokens)))


def train(scheme: str, steps: int) -> dict[str, object]:
    torch.manual_seed(0)
    transformer = Transformer().cuda()
    model: nn.Module = transformer
    if scheme == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        for part in [*transformer.layers, model]:
            fully_shard(part)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    data = torch.Generator("cuda").manual_seed(dist.get_rank())
    losses, seconds = [], []
    for _ in range(steps):
        start = time.perf_counter()
        tokens = torch.randint(TOKENS, (BATCH, LENGTH), generator=data, device="cuda")
        following = (7 * tokens + 1) % TOKENS
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), following.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return {"scheme": scheme, "step_ms": 1e3 * statistics.median(seconds), "losses": losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scheme", nargs="+", choices=["ddp", "fsdp"], default=["ddp"])
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", device_id=gpu)
    for scheme in arguments.scheme:
        result = train(scheme, arguments.steps)
        if dist.get_rank() == 0:
            print(json.dumps(result), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
