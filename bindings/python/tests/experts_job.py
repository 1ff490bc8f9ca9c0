"""One rank of a job that checks dispatch and combine. The argument is the device."""

import sys

import pytest
import torch
import torch.distributed as dist

import hocket
import hocket.experts
import hocket.torch

HIDDEN, OWN, CHOICES, CAPACITY = 256, 3, 2, 7


def batch(buffer, seed, dtype=torch.bfloat16):
    """The tokens, choices and weights of every rank. The last rank has no tokens."""
    generator, ranks = torch.Generator().manual_seed(seed), buffer.group_size
    all = []
    for rank in range(ranks):
        count = CAPACITY * (ranks - 1 - rank) // (ranks - 1)
        scores = torch.rand(count, ranks * OWN + 1, generator=generator)
        weights, choices = scores.topk(CHOICES)
        tokens = torch.randn(count, HIDDEN, generator=generator).to(dtype)
        all.append([it.to(buffer.communicator.device) for it in (tokens, choices - 1, weights)])
    return all


def a_row_for_each_rank_matches_pytorch(buffer):
    all = batch(buffer, 1)
    (x, choices, weights), experts = all[buffer.rank], buffer.group_size * OWN
    every_x, every_choice, every_weight = (torch.cat(it) for it in zip(*all))
    is_own = every_choice // OWN == buffer.rank
    is_sent = is_own.any(1)
    local = torch.where(is_own, every_choice % OWN, -1)[is_sent]

    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(choices, experts)
    assert per_expert.tolist() == [(choices == it).sum() for it in range(experts)]
    layout = dict(num_tokens_per_rank=per_rank, is_token_in_rank=in_rank)
    layout |= dict(num_tokens_per_expert=per_expert, topk_idx=choices, topk_weights=weights)
    rows, own, own_weights, counts, handle, _ = buffer.dispatch(x, expert_alignment=2, **layout)
    assert torch.equal(rows, every_x[is_sent]) and torch.equal(own, local)
    assert torch.equal(own_weights, (every_weight * is_own)[is_sent])
    assert counts == [((local == it).sum() + 1) // 2 * 2 for it in range(OWN)]

    total, summed, _ = buffer.combine(rows, handle, own_weights, bias=x)
    torch.testing.assert_close(total, x * (1 + in_rank.sum(1, keepdim=True)))
    assert torch.equal(summed, weights * (choices >= 0))

    fp8 = torch.float8_e4m3fn
    (quantised, scales), *_ = buffer.dispatch((x.to(fp8), weights), handle)
    assert torch.equal(quantised.float(), every_x[is_sent].to(fp8).float())
    assert torch.equal(scales, every_weight[is_sent])

    worst = CAPACITY * buffer.group_size
    padded, own, _, counts, *_ = buffer.dispatch(x, num_worst_tokens=worst, **layout)
    assert len(padded) == worst and torch.equal(padded[: len(rows)], rows) and counts == []
    assert torch.equal(own[: len(rows)], local) and own[len(rows) :].eq(-1).all()

    window = buffer.communicator.empty((worst, HIDDEN), x.dtype)
    assert torch.equal(buffer.dispatch(x, handle, out=window)[0], rows)
    torch.testing.assert_close(buffer.combine(window, handle)[0], x * in_rank.sum(1, keepdim=True))


def a_row_for_each_expert_matches_pytorch(buffer):
    all = batch(buffer, 2)
    (x, choices, weights), experts = all[buffer.rank], buffer.group_size * OWN
    every_x, every_choice, _ = (torch.cat(it) for it in zip(*all))
    rows, counts, handle, *_ = buffer.low_latency_dispatch(
        x, choices, CAPACITY, experts, use_fp8=False
    )
    (quantised, scales), *_ = buffer.low_latency_dispatch(x, choices, CAPACITY, experts)
    assert scales.shape == (*rows.shape[:2], HIDDEN // 128) and scales.stride(1) == 1
    for expert, count in enumerate(counts.tolist()):
        due = every_x[(every_choice == buffer.rank * OWN + expert).any(1)]
        assert torch.equal(rows[expert, :count], due)
        own_scales, blocks = scales[expert, :count], due.float().unflatten(1, (-1, 128))
        torch.testing.assert_close(own_scales, blocks.abs().amax(2) / 448)
        restored = quantised[expert, :count].float() * own_scales.repeat_interleave(128, 1)
        torch.testing.assert_close(restored, due.float(), rtol=1 / 16, atol=1e-4)
        rows[expert] *= 2 ** (buffer.rank * OWN + expert)
    total, *_ = buffer.low_latency_combine(rows, choices, weights, handle)
    factors = (weights * 2.0**choices * (choices >= 0)).sum(1, keepdim=True)
    torch.testing.assert_close(total, (x * factors).to(x.dtype))


def hooks_do_the_receiving(buffer):
    (x, choices, weights), experts = batch(buffer, 5)[buffer.rank], buffer.group_size * OWN
    arguments = dict(use_fp8=False, return_recv_hook=True)
    expected = (x * (weights * (choices >= 0)).sum(1, keepdim=True)).to(x.dtype)
    for is_hook_late in (False, True):
        rows, _, handle, _, first = buffer.low_latency_dispatch(
            x, choices, CAPACITY, experts, **arguments
        )
        if not is_hook_late:
            first()
        out = torch.full_like(x, 9)
        *_, second = buffer.low_latency_combine(
            rows, choices, weights, handle, return_recv_hook=True, out=out
        )
        first()
        assert out.eq(9).all()
        second()
        torch.testing.assert_close(out, expected)


def counts_on_the_device_match_pytorch(communicator):
    rank, ranks, device = communicator.rank, communicator.ranks, communicator.device
    counts = torch.randint(6, (ranks, ranks), generator=torch.Generator().manual_seed(6))
    inputs = [torch.arange(6 * ranks * 5.0).view(-1, 5) + 1000 * it for it in range(ranks)]
    parts = [it[: own.sum()].split(own.tolist()) for it, own in zip(inputs, counts)]
    start = counts[0, :rank].sum()
    total = sum(inputs)[start : start + counts[0, rank]]
    for name, own, due in [
        ("alltoall", counts[rank], [it[rank] for it in parts]),
        ("allgather_ring", counts[rank, :1], [it[0] for it in parts]),
        ("reduce_scatter", counts[0], [total]),
    ]:
        out, received = communicator.run_uneven(name, inputs[rank].to(device), own.to(device), 5)
        assert received.tolist() == [len(it) for it in due]
        assert torch.equal(out[: received.sum()].cpu(), torch.cat(due))
    with pytest.raises(hocket.UsageError, match="only alltoall, allgather and reduce_scatter"):
        communicator.run_uneven("allreduce", out, received, 5)


def bad_arguments_are_exceptions(buffer):
    (x, choices, weights), experts = batch(buffer, 3)[0], buffer.group_size * OWN
    rows, _, handle, *_ = buffer.low_latency_dispatch(x, choices, CAPACITY, experts, use_fp8=False)
    for call, cause in [
        (lambda: buffer.low_latency_dispatch(x, choices, 2, experts), "the capacity is 2"),
        (lambda: buffer.low_latency_dispatch(x, choices, 9, experts + 1), "a multiple of the"),
        (lambda: buffer.low_latency_dispatch(x[1:], choices, 9, experts), "each of the 7 tokens"),
        (lambda: buffer.low_latency_dispatch(x, choices, 9, experts, use_ue8m0=True), "use_ue8m0"),
        (lambda: buffer.low_latency_combine(rows[1:], choices, weights, handle), "rows, not"),
        (lambda: buffer.combine(rows, handle), "that `dispatch` has returned"),
        (lambda: buffer.dispatch(x), "give a handle"),
    ]:
        with pytest.raises(hocket.UsageError, match=cause):
            call()


def without_communication(buffer, x, choices, weights, matrices):
    results = torch.einsum("th,tkhg->tkg", x, matrices[choices]).tanh()
    return (results * weights[..., None]).sum(1)


def by_rank(buffer, x, choices, weights, matrices):
    rows, own, weights, _, handle, _ = buffer.dispatch(
        x, topk_idx=choices, topk_weights=weights, num_experts=buffer.group_size * OWN
    )
    return buffer.combine(without_communication(buffer, rows, own, weights, matrices), handle)[0]


def by_expert(buffer, x, choices, weights, matrices):
    experts = buffer.group_size * OWN
    rows, _, handle, *_ = buffer.low_latency_dispatch(x, choices, CAPACITY, experts, use_fp8=False)
    return buffer.low_latency_combine((rows @ matrices).tanh(), choices, weights, handle)[0]


def losses(buffer, layer):
    """Trains a projection, a router and experts. Without communication, a rank does it all."""
    communicator, is_alone = buffer.communicator, layer is without_communication
    torch.manual_seed(0)
    shapes = [(HIDDEN, 16), (16, buffer.group_size * OWN), (buffer.group_size * OWN, 16, 16)]
    project, router, matrices = (torch.randn(it).to(communicator.device) / 8 for it in shapes)
    batches = [it[0] for it in batch(buffer, 4, torch.float32)]
    x = torch.cat(batches) if is_alone else batches[buffer.rank]
    if not is_alone:
        matrices = matrices.chunk(buffer.group_size)[buffer.rank].clone()
    parameters = [it.requires_grad_() for it in (project, router, matrices)]
    optimiser, all = torch.optim.SGD(parameters, lr=0.01), []
    for _ in range(12):
        hidden = x @ project
        weights, choices = (hidden @ router).softmax(1).topk(CHOICES)
        loss = (layer(buffer, hidden, choices, weights, matrices) - x[:, :16].tanh()).square().sum()
        optimiser.zero_grad()
        loss.backward()
        loss = loss.detach().view(1)
        for shared in () if is_alone else (project.grad, router.grad, loss):
            communicator.run("allreduce", shared, shared)
        optimiser.step()
        all.append(loss.item())
    return all


def a_model_trains_as_one_process_does(buffer):
    expected = losses(buffer, without_communication)
    assert expected[-1] < 0.8 * expected[0], expected
    for layer in (by_rank, by_expert):
        assert losses(buffer, layer) == pytest.approx(expected, rel=1e-4)


def a_graph_replays_with_new_routing(buffer, replays=10_000):
    device, experts = buffer.communicator.device, buffer.group_size * OWN
    x = torch.randint(-8, 8, (CAPACITY, HIDDEN), device=device).bfloat16()
    every_choice = torch.rand(replays, CAPACITY, experts, device=device).topk(CHOICES).indices
    every_choice[buffer.rank :: 5] = -1
    every_choice[::7] = torch.tensor([1, -1], device=device)
    choices, weights = every_choice[0].clone(), torch.tensor([[1.0, 0.25]] * CAPACITY).to(device)
    factors = (1 + buffer.rank * OWN + torch.arange(OWN, device=device)).view(-1, 1, 1)

    def layer():
        rows, _, handle, *_ = buffer.low_latency_dispatch(
            x, choices, CAPACITY, experts, use_fp8=False
        )
        return buffer.low_latency_combine(rows * factors, choices, weights, handle)[0]

    layer()
    torch.cuda.synchronize()
    graph, wrong = torch.cuda.CUDAGraph(), torch.zeros((), device=device)
    with torch.cuda.graph(graph):
        total = layer()
        results = (x[:, None] * (choices[..., None] + 1)).float()
        wrong += (total != (results * weights[..., None]).sum(1).bfloat16()).sum()
    for own in every_choice:
        choices.copy_(own)
        graph.replay()
    assert wrong.item() == 0 and total.any() == (choices >= 0).any()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with hocket.torch.Communicator(device=sys.argv[1], timeout=120) as communicator:
        buffer = hocket.experts.Buffer(communicator)
        a_row_for_each_rank_matches_pytorch(buffer)
        a_row_for_each_expert_matches_pytorch(buffer)
        hooks_do_the_receiving(buffer)
        counts_on_the_device_match_pytorch(communicator)
        bad_arguments_are_exceptions(buffer)
        a_model_trains_as_one_process_does(buffer)
        if communicator.device.type == "cuda":
            a_graph_replays_with_new_routing(buffer)
    dist.destroy_process_group()
