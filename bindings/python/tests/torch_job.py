"""One rank of the job that `test_torch.py` starts. The argument is the device."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import hocket
import hocket.fsdp
import hocket.torch
from hocket.inference import allreduce_fusion

# Rank 0's input is used three times, part of the last rank's is unused, and most outputs are
# undefined.
UNEVEN = """collective uneven: input[2] -> output[3] {
    output[all][0] = reduce(input[0][1], input[0][1], input[1][0])
    output[1][2] = input[ranks - 1][0]
}"""


def inputs(communicator, shape=(6, 5), seed=0):
    generator = torch.Generator().manual_seed(seed)
    whole = torch.randint(-9, 9, (communicator.ranks, *shape), generator=generator)
    return whole.to(communicator.device, torch.float64)


def references(ranks):
    """For each call, what it does to the stacked inputs of all ranks."""

    def only_root(result):
        return torch.stack([result * (rank == 1) for rank in range(ranks)])

    def everywhere(result):
        return result.expand(ranks, *result.shape)

    def uneven(x):
        result = x.new_zeros(ranks, 9, 5)
        result[:, :3] = 2 * x[0, 3:] + x[1, :3]
        result[1, 6:] = x[-1, :3]
        return result

    parts = (ranks, -1, 5)
    return [
        ("allreduce", "sum", lambda x: everywhere(x.sum(0))),
        ("allreduce_ring", "avg", lambda x: everywhere(x.mean(0))),
        ("allgather", "sum", lambda x: everywhere(x.flatten(0, 1))),
        (hocket.load("allgather_ring"), "sum", lambda x: everywhere(x.flatten(0, 1))),
        ("reduce_scatter", "avg", lambda x: x.mean(0).view(parts)),
        ("alltoall", "sum", lambda x: x.view(ranks, *parts).transpose(0, 1).reshape(parts)),
        ("broadcast_direct", "sum", lambda x: everywhere(x[1])),
        ("reduce", "sum", lambda x: only_root(x.sum(0))),
        ("gather", "sum", lambda x: only_root(x.flatten(0, 1))),
        ("scatter", "sum", lambda x: x[1].view(parts)),
        (hocket.parse(UNEVEN), "sum", uneven),
    ]


def results_and_gradients_match(communicator):
    rank = communicator.rank
    for subject, op, reference in references(communicator.ranks):
        whole = inputs(communicator).requires_grad_()
        own = whole[rank].detach().requires_grad_()
        result, expected = communicator.run(subject, own, op=op, root=1), reference(whole)
        torch.testing.assert_close(result, expected[rank])
        weights = inputs(communicator, result.shape, seed=1)
        (result * weights[rank]).square().sum().backward()
        (expected * weights).square().sum().backward()
        torch.testing.assert_close(own.grad, whole.grad[rank])


def gradients_have_gradients(communicator):
    whole = inputs(communicator).requires_grad_()
    own = whole[communicator.rank].detach().requires_grad_()
    subject, _, reference = references(communicator.ranks)[-1]
    for leaf, result in [(own, communicator.run(subject, own)), (whole, reference(whole))]:
        (gradient,) = torch.autograd.grad(result.pow(3).sum(), leaf, create_graph=True)
        gradient.square().sum().backward()
    torch.testing.assert_close(own.grad, whole.grad[communicator.rank])


def compiled_calls_match(communicator):
    def step(x, total):
        communicator.run("allreduce", total, total)
        gathered = communicator.run("allgather", (x * 2).T.contiguous())
        # Only the root uses this result, but all ranks have to make the call.
        on_root = communicator.run("reduce", x.detach())
        # The ranks need these two results in opposite orders.
        pair = [communicator.run("allreduce", x * scale) for scale in (3, 5)]
        first, second = pair if communicator.rank == 0 else reversed(pair)
        rest = (first.cos() @ second.T).sum() + (on_root.sum() if communicator.rank == 0 else 0)
        return gathered.sin().sum() + rest

    compiled = torch.compile(step, fullgraph=True)
    for rows in (6, 7, 9):
        outcomes = []
        for function in (step, compiled):
            own = inputs(communicator, (rows, 5))[communicator.rank].requires_grad_()
            total = torch.ones(3, device=communicator.device)
            loss = function(own, total)
            loss.backward()
            outcomes.append((loss, own.grad, total))
        torch.testing.assert_close(*outcomes)
        assert total.tolist() == [communicator.ranks] * 3


def the_fused_norm_matches_pytorch(communicator):
    whole, rank = inputs(communicator, (2, 3, 64)).bfloat16(), communicator.rank
    residual, weight = whole[0] / 4, whole[1, 0, 0] / 8
    total = whole.sum(0) + residual
    expected = torch.nn.functional.rms_norm(total.float(), [64], weight.float(), 1e-6).bfloat16()

    def in_place(x, residual):
        named = {"residual": residual, "weight": weight, "eps": 1e-6}
        return communicator.call("allreduce_rmsnorm", x, output=x, new_residual=residual, **named)

    result = communicator.allreduce_residual_rmsnorm(whole[rank], residual, weight)
    torch.testing.assert_close(result, (expected, total))
    for function in (in_place, torch.compile(in_place, fullgraph=True)):
        tensors = whole[rank].clone(), residual.clone()
        function(*tensors)
        torch.testing.assert_close(tensors, (expected, total))

    named = {"residual": residual, "weight": weight, "eps": 1e-6}
    small, _, scale = communicator.call("allreduce_rmsnorm_fp8", whole[rank], **named)
    assert (small.dtype, scale.shape) == (torch.float8_e4m3fn, (2, 3, 1))
    torch.testing.assert_close(small.float() * scale, expected.float(), rtol=0.07, atol=1e-4)
    cases = [
        ({"residual": residual, "weight": weight}, "does not give `eps`"),
        ({**named, "weight": weight.float()}, "must hold bf16"),
        ({**named, "residual": residual.transpose(0, 1)}, "not contiguous"),
        ({**named, "weight": weight.clone().requires_grad_()}, "no gradient"),
    ]
    for wrong, cause in cases:
        with pytest.raises(hocket.UsageError, match=cause):
            communicator.call("allreduce_rmsnorm", whole[rank], **wrong)


def flashinfers_arguments_work(communicator):
    whole, rank = inputs(communicator, (5, 512)).bfloat16(), communicator.rank
    residual, gamma = whole[0] / 4, whole[1, 0] / 8
    total = whole.sum(0) + residual
    norm = torch.nn.functional.rms_norm(total.float(), [512], gamma.float() + 1, 1e-5).bfloat16()
    common = {"workspace": communicator, "rms_gamma": gamma, "rms_eps": 1e-5, "weight_bias": 1.0}
    common |= {"launch_with_pdl": True, "use_oneshot": True, "fp32_acc": True, "layout_code": 0}

    x, own = whole[rank].clone(), residual.clone()
    allreduce_fusion(x, pattern=1, residual_in=own, residual_out=own, norm_out=x, **common)
    torch.testing.assert_close((x, own), (norm, total))
    x = whole[rank].clone()
    result = allreduce_fusion(x, pattern=1, residual_in=residual, residual_out=x, **common)
    torch.testing.assert_close((result, x), (norm, total))

    x, scale = whole[rank], torch.full([1], 0.25, device=x.device)
    static = allreduce_fusion(x, pattern=2, residual_in=residual, scale_factor=scale, **common)
    assert static.dtype == torch.float8_e4m3fn
    torch.testing.assert_close(static.float() * scale, norm.float(), rtol=0.07, atol=1e-3)
    scales = torch.empty(5, 1, device=x.device)
    dynamic = allreduce_fusion(x, pattern=10, residual_in=residual, scale_out=scales, **common)
    torch.testing.assert_close(dynamic.float() * scales, norm.float(), rtol=0.07, atol=1e-4)
    assert allreduce_fusion(x, communicator, 0).equal(whole.sum(0))
    with pytest.raises(hocket.UsageError, match="no pattern 3"):
        allreduce_fusion(x, communicator, 3)


def fsdp_gets_the_mean_of_narrow_gradients_in_f32(communicator):
    torch.manual_seed(0)
    device, ranks = communicator.device, communicator.ranks
    model = torch.nn.Sequential(torch.nn.Linear(7, 50), torch.nn.Linear(50, 4)).to(device)
    batches, expected = torch.randn(ranks, 9, 7, device=device), []
    for batch in batches:
        narrow = copy.deepcopy(model).bfloat16()
        narrow(batch.bfloat16()).square().sum().backward()
        expected.append([it.grad.float() for it in narrow.parameters()])

    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model.set_custom_all_gather(hocket.fsdp.AllGather(communicator))
    model.set_custom_reduce_scatter(hocket.fsdp.ReduceScatter(communicator, torch.bfloat16))
    model(batches[communicator.rank]).square().sum().backward()
    for parameter, gradients in zip(model.parameters(), zip(*expected)):
        piece = -(-len(parameter) // ranks)
        own = torch.stack(gradients).mean(0)[piece * communicator.rank :][:piece]
        torch.testing.assert_close(parameter.grad.to_local(), own)


def casts_and_layouts_match_pytorch(communicator):
    ranks, rank = communicator.ranks, communicator.rank
    whole = inputs(communicator, (2 * ranks, 5)).float() / 7
    (shard,) = communicator.call("reduce_scatter_f32", whole[rank].bfloat16(), factor=1 / ranks)
    torch.testing.assert_close(shard, whole.bfloat16().float().mean(0).chunk(ranks)[rank])
    (gathered,) = communicator.call("allgather_from_f32", whole[rank])
    assert torch.equal(gathered, whole.flatten(0, 1).bfloat16())

    # The ranks divide neither tensor's first dimension, so the last pieces are padded.
    tensors = [inputs(communicator, shape).bfloat16() for shape in [(ranks + 1, 3), (1,)]]
    (flat,) = communicator.call("reduce_scatter_f32", [it[rank] for it in tensors], factor=1)
    filled = [torch.zeros_like(it[0]) for it in tensors]
    communicator.call("allgather_from_f32", flat.split([6, 1]), output=filled)
    torch.testing.assert_close(filled, [it.sum(0) for it in tensors])

    # The keys are a view of packed queries, keys and values.
    keys = inputs(communicator, (4, 3, 2 * ranks, 8)).half()[:, :, 1]
    (heads,) = communicator.call("ulysses_scatter_heads", keys[rank])
    assert torch.equal(heads, keys.flatten(0, 1).chunk(ranks, dim=1)[rank])
    assert torch.equal(communicator.call("ulysses_gather_heads", heads)[0], keys[rank])


def registered_memory_works(communicator):
    for dtype in (torch.bfloat16, torch.int32):
        window = communicator.empty((2, 1000), dtype)
        window[0] = communicator.rank
        communicator.run("allreduce", window[0], window[1])
        assert window[1].eq(sum(range(communicator.ranks))).all()
    assert communicator.empty(0).shape == (0,)


def bad_arguments_are_exceptions(communicator):
    good = inputs(communicator)[0].clone()
    freed = good.clone()
    freed.untyped_storage().resize_(0)
    cases = [
        ([good.T], "not contiguous"),
        ([good[:1].expand(3, 5)], "not contiguous"),
        ([good > 0], "torch.bool"),
        ([good, good.float()], "different types"),
        ([good, good[:3].clone()], "the buffers have 30 and 15"),
        ([good.clone().requires_grad_(), good], "no gradient"),
        ([freed], "no memory"),
    ]
    if good.is_cuda:
        cases += [([good.cpu()], "input is on cpu"), ([good, good.cpu()], "output is on cpu")]
    for arguments, cause in cases:
        with pytest.raises(hocket.UsageError, match=cause):
            communicator.run("allreduce", *arguments)
    with pytest.raises(TypeError):
        communicator.run("allreduce", good.tolist())
    with pytest.raises((hocket.UsageError, RuntimeError)):
        communicator.run("allreduce", good.to_sparse())
    with pytest.raises(hocket.UsageError, match="`max` has none"):
        communicator.run("allreduce", good.clone().requires_grad_(), op="max").sum().backward()
    product = good.clone().requires_grad_() * good
    communicator.run("allreduce", good, good)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
    assert copy.deepcopy(communicator) is communicator


def calls_follow_the_current_stream(communicator):
    data = torch.zeros(1 << 20, device=communicator.device)
    communicator.run("allreduce", data, data)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        data += 1
        assert communicator.run("allreduce", data, data).eq(communicator.ranks).all()


def graphs_replay(communicator):
    shift = hocket.parse(
        "collective shift: input[1] -> output[1] { output[rotate(all, 1)] = input }"
    )
    data, graph = torch.zeros(5000, device=communicator.device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = communicator.run(shift, data) + communicator.run("allreduce", data)
    ranks, rank = communicator.ranks, communicator.rank
    for scale in range(1, 4):
        data.fill_(scale * rank)
        graph.replay()
        assert result.eq(scale * ((rank - 1) % ranks + sum(range(ranks)))).all()


def subgroups_have_their_own_ranks(device):
    group = dist.new_group([0, 2])
    if dist.get_rank() == 1:
        with pytest.raises(hocket.UsageError, match="not in the group"):
            hocket.torch.Communicator(group, device)
        return
    with hocket.torch.Communicator(group, device) as pair:
        own = torch.tensor([dist.get_rank()], device=pair.device)
        assert pair.run("allgather", own).tolist() == [0, 2]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    communicator = hocket.torch.Communicator(device=sys.argv[1], timeout=120)
    results_and_gradients_match(communicator)
    gradients_have_gradients(communicator)
    registered_memory_works(communicator)
    bad_arguments_are_exceptions(communicator)
    compiled_calls_match(communicator)
    the_fused_norm_matches_pytorch(communicator)
    flashinfers_arguments_work(communicator)
    casts_and_layouts_match_pytorch(communicator)
    fsdp_gets_the_mean_of_narrow_gradients_in_f32(communicator)
    if communicator.device.type == "cuda":
        calls_follow_the_current_stream(communicator)
        graphs_replay(communicator)
    subgroups_have_their_own_ranks(sys.argv[1])
    dist.destroy_process_group()
    # The communicator is left open, as many programs leave it.
