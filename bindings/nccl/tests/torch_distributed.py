"""Every call of torch.distributed's `nccl` back end, checked. Run it under torchrun on 4 ranks."""
import os

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
from torch.testing import assert_close

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
everyone = range(ranks)


def of(owner, count, dtype=torch.float32):
    """Small whole numbers, so that every order of summing gives the same."""
    return ((torch.arange(count, device=gpu) * (owner + 3) + owner) % 4).to(dtype)


def stacked(count, dtype=torch.float32, owners=everyone):
    return torch.stack([of(owner, count, dtype) for owner in owners])


def reductions(count):
    op = dist.ReduceOp
    for how, expected in [(op.SUM, torch.sum), (op.PRODUCT, torch.prod), (op.MIN, torch.amin),
                          (op.MAX, torch.amax), (op.AVG, torch.mean)]:
        own = of(rank, count)
        dist.all_reduce(own, how)
        assert_close(own, expected(stacked(count), 0))
    for dtype in [torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8]:
        own = of(rank, count, dtype)
        dist.all_reduce(own, async_op=True).wait()
        assert_close(own, stacked(count).sum(0).to(dtype))
    for factor in [0.5, torch.tensor([0.5], device=gpu)]:
        own = of(rank, count)
        dist.all_reduce(own, dist._make_nccl_premul_sum(factor))
        assert_close(own, stacked(count).sum(0) / 2)

    own, total = of(rank, count), stacked(count * ranks).sum(0)
    dist.reduce(own, 1)
    assert_close(own, stacked(count).sum(0) if rank == 1 else of(rank, count))
    dist.reduce_scatter_tensor(own, of(rank, count * ranks))
    assert_close(own, total.chunk(ranks)[rank])
    dist.reduce_scatter(own.zero_(), list(of(rank, count * ranks).chunk(ranks)))
    assert_close(own, total.chunk(ranks)[rank])
    with dist._coalescing_manager(device=gpu):
        pair = [of(rank, count), of(rank, count * ranks)]
        for tensor in pair:
            dist.all_reduce(tensor)
    assert_close(pair, [stacked(count).sum(0), total])


def copies(count):
    own, whole = of(rank, count), torch.zeros(ranks, count, device=gpu)
    dist.all_gather_into_tensor(whole, own)
    assert_close(whole, stacked(count))
    dist.all_gather(list(whole.zero_()), own)
    assert_close(whole, stacked(count))
    whole.zero_()
    dist.gather(own, list(whole) if rank == 2 else None, 2)
    assert_close(whole, stacked(count) * (rank == 2))
    dist.scatter(own.zero_(), list(stacked(count)) if rank == 3 else None, 3)
    assert_close(own, of(rank, count))
    dist.broadcast(own, 1)
    assert_close(own, of(1, count))
    mine = stacked(count * ranks).chunk(ranks, 1)[rank]
    dist.all_to_all_single(whole.zero_().view(-1), of(rank, count * ranks))
    assert_close(whole, mine)
    dist.all_to_all(list(whole.zero_()), list(of(rank, count * ranks).chunk(ranks)))
    assert_close(whole, mine)


def uneven(count):
    def part(sender, receiver):
        return of(sender + 5 * receiver, count * ((sender + 2 * receiver) % 3))

    out, into = [part(rank, peer) for peer in everyone], [part(peer, rank) for peer in everyone]
    found = torch.zeros_like(torch.cat(into))
    dist.all_to_all_single(found, torch.cat(out), [*map(len, into)], [*map(len, out)])
    assert_close(found, torch.cat(into))
    parts = [torch.zeros(count + peer, device=gpu) for peer in everyone]
    dist.all_gather(parts, of(rank, count + rank))
    assert_close(parts, [of(peer, count + peer) for peer in everyone])


def point_to_point(count):
    left, right = (rank - 1) % ranks, (rank + 1) % ranks
    found = torch.zeros(2, count, device=gpu)
    batch = [dist.P2POp(dist.irecv, into, peer) for into, peer in zip(found, [left, right])]
    batch += [dist.P2POp(dist.isend, of(rank, count), peer) for peer in [right, left]]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_close(found, stacked(count, owners=[left, right]))
    own = of(rank, count)
    dist.recv(own, rank - 1) if rank % 2 else dist.send(own, rank + 1)
    assert_close(own, of(rank - rank % 2, count))


def subgroups():
    for owners in [[0, 2], [1, 2, 3], [1]]:
        group = dist.new_group(owners)
        if rank in owners:
            own = of(rank, 70001)
            dist.all_reduce(own, group=group)
            assert_close(own, stacked(70001, owners=owners).sum(0))
            dist.barrier(group)
            dist.destroy_process_group(group)


def objects():
    found = [None] * ranks
    dist.all_gather_object(found, {"rank": rank})
    assert found == [{"rank": owner} for owner in everyone]
    dist.broadcast_object_list(found := ["x" * rank], 2)
    assert found == ["xx"]
    dist.barrier()


def in_a_graph():
    own, graph = torch.zeros(12345, dtype=torch.int32, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(own)
        dist.all_reduce(own, async_op=True).wait()
    for _ in range(3):
        own.copy_(of(rank, 12345))
        graph.replay()
        assert_close(own, (ranks * stacked(12345).sum(0)).int())


def symmetric_memory():
    """PyTorch's own kernels reach the peers, through NCCL's device API."""
    count, name, ops = 4096, dist.group.WORLD.group_name, torch.ops.symm_mem
    symmetric.set_backend("NCCL")
    own = symmetric.empty(count, device=gpu).copy_(of(rank, count))
    handle = symmetric.rendezvous(own, name)
    dist.barrier()
    for peer in everyone:
        assert_close(handle.get_buffer(peer, [count], own.dtype), of(peer, count))
    assert_close(ops.one_shot_all_reduce(own, "sum", name), stacked(count).sum(0))
    if rank == 1:
        ops.nccl_put_with_signal(own, 5, 0)
    if rank == 0:
        ops.nccl_wait_for_signal(own, 5)
    if rank == 2:
        ops.nccl_get(own, 3)
    assert_close(own, of(rank | 1, count))
    dist.barrier()
    dist.all_reduce(own)
    assert_close(own, 2 * stacked(count, owners=[1, 3]).sum(0))


torch.cuda.set_device(gpu)
# With a device, PyTorch splits its subgroups from the world. Without, it makes each from an id.
dist.init_process_group("nccl", device_id=None if os.environ.get("LAZY") else gpu)
for count in [5, 1000003]:
    for check in [reductions, copies, uneven, point_to_point]:
        check(count)
for check in [subgroups, objects, in_a_graph, symmetric_memory]:
    check()
dist.destroy_process_group()
print(f"rank {rank} is right")
