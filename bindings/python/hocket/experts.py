"""Dispatch and combine for mixtures of experts, with the arguments and results of DeepEP's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._errors import UsageError
from ._routing import Combine, Dispatch, Routing
from .torch import Communicator

__all__ = ["Buffer", "Event", "Routing"]

# The number of elements that share a scale.
_BLOCK = 128

Tokens = Tensor | tuple[Tensor, Tensor]
Hook = Callable[[], None] | None


class Event:
    """Stands for the end of a call. Calls run on the current stream, which so never has to wait."""

    def current_stream_wait(self) -> None:
        """Returns at once."""

    def __enter__(self) -> Event:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def _refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise UsageError(f"Hocket does not support `{name}`")


def _needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(it.requires_grad for it in tensors)


def _checked(handle: object, has_row_for_expert: bool) -> Routing:
    if not isinstance(handle, Routing) or handle.shape.has_row_for_expert != has_row_for_expert:
        method = "low_latency_dispatch" if has_row_for_expert else "dispatch"
        raise UsageError(f"the handle must be one that `{method}` has returned")
    return handle


def _histogram(experts: Tensor, count: int) -> Tensor:
    """Counts how often each expert occurs. Numbers that name no expert are left out."""
    bins = (experts.flatten() + 1).clamp(0, count + 1).to(torch.int64)
    counts = bins.new_zeros(count + 2, dtype=torch.int32)
    return counts.scatter_add_(0, bins, torch.ones_like(bins, dtype=torch.int32))[1:-1]


class Buffer:
    """Takes the place of DeepEP's `Buffer`. It needs no memory besides the communicator's.

    Hocket chooses the launch itself, and queues every call on the current stream. So it ignores the
    arguments that ask for a configuration, for another stream or for an event to wait for.
    """

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self.rank, self.group_size = communicator.rank, communicator.ranks

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Event | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, Event]:
        """Returns the tokens for each rank and for each expert, and each token's ranks."""
        ranks = torch.arange(self.group_size, device=topk_idx.device)
        is_in_rank = (topk_idx[..., None] // (num_experts // self.group_size) == ranks).any(1)
        per_rank = is_in_rank.sum(0, dtype=torch.int32)
        return per_rank, None, _histogram(topk_idx, num_experts), is_in_rank, Event()

    @torch.compiler.disable
    def dispatch(
        self,
        x: Tokens,
        handle: tuple[Routing, int] | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: object = None,
        previous_event: Event | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        *,
        num_experts: int | None = None,
        out: Tensor | None = None,
    ) -> tuple[Any, ...]:
        """Sends each token once to every rank that has any of its experts.

        Returns the rows, their experts, their weights, the number of rows for each of this rank's
        experts, a handle and an event. `num_experts` can replace the results of
        `get_dispatch_layout`. If `out` is given, the rows are its first ones. Peers write them
        directly if it is registered.
        """
        if handle is not None:
            rows = self._dispatch_rows(x, _checked(handle[0], False), handle[1], out)
            return rows, None, None, None, None, Event()
        if num_experts is None and num_tokens_per_expert is not None:
            num_experts = len(num_tokens_per_expert)
        if topk_idx is None or num_experts is None:
            raise UsageError("give a handle, or `topk_idx` with the layout or with `num_experts`")

        capacity = num_worst_tokens // self.group_size
        if not num_worst_tokens:
            own = torch.tensor([len(topk_idx)], device=topk_idx.device)
            capacity = int(self.communicator.run("allreduce", own, op="max"))
        routing = Routing(self.communicator, topk_idx, num_experts, capacity, False)
        count = num_worst_tokens or self._wait_for_count(routing)
        rows = self._dispatch_rows(x, routing, count, out)
        experts, weights = self._choices_of_rows(routing, count, topk_weights)
        counts = []
        if not num_worst_tokens:
            exact = _histogram(experts, num_experts // self.group_size).tolist()
            counts = [-(-it // expert_alignment) * expert_alignment for it in exact]
        return rows, experts, weights, counts, (routing, count), Event()

    def _wait_for_count(self, routing: Routing) -> int:
        count = int(routing.counts())
        # A routing that has failed has no count.
        self.communicator.synchronize()
        return count

    def _dispatch_rows(
        self, x: Tokens, routing: Routing, count: int, out: Tensor | None
    ) -> Tokens:
        if out is not None:
            if not isinstance(x, Tensor) or _needs_gradient(x, out):
                raise UsageError("a dispatch with `out` takes one tensor, and has no gradient")
            if not out.is_contiguous() or out.shape[1:] != x.shape[1:] or len(out) < count:
                raise UsageError(f"`out` must be contiguous, with at least {count} rows like `x`'s")
            torch.autograd.graph.increment_version(routing.dispatch(x, out))
            return out[:count]
        if isinstance(x, Tensor):
            rows: Tensor = Dispatch.apply(x, routing, (count,))
            return rows
        # A dispatch keeps all bits, so it can take pairs of 8-bit elements for wider ones.
        pairs, scales = x[0].contiguous().view(torch.bfloat16), x[1]
        pairs, scales = (
            routing.dispatch(it, it.new_empty(count, it.shape[-1])) for it in (pairs, scales)
        )
        return pairs.view(x[0].dtype), scales

    def _choices_of_rows(
        self, routing: Routing, count: int, weights: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns each row's choices among this rank's experts, and their weights."""
        rows, experts = routing.rows(), routing.own_choices()

        def of_rows(table: Tensor, unused: int) -> Tensor:
            # The additional first row takes the tokens that this rank does not get.
            all = table.new_full((1 + count, table.shape[1]), unused)
            return all.index_put_((rows,), table)[1:]

        if weights is not None:
            padded = pad(weights, (0, 0, 0, routing.shape.capacity - routing.tokens))
            gathered = self.communicator.run("allgather", padded)
            weights = of_rows(gathered.masked_fill(experts < 0, 0), 0)
        return of_rows(experts, -1).to(torch.int64), weights

    @torch.compiler.disable
    def combine(
        self,
        x: Tensor,
        handle: tuple[Routing, int],
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: object = None,
        previous_event: Event | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Event]:
        """Adds up the rows that the ranks have for each token, and likewise any `topk_weights`.

        `x` may have further rows, which are ignored. Peers read it directly if it is registered.
        """
        routing, count = handle if isinstance(handle, tuple) else (None, 0)
        routing = _checked(routing, False)

        def total(rows: Tensor) -> Tensor:
            if rows.dim() != 2 or len(rows) < count:
                raise UsageError(f"this handle needs {count} rows, not {tuple(rows.shape)}")
            result: Tensor = Combine.apply(rows, None, routing)
            return result

        tokens = total(x)
        if bias is not None:
            terms = bias if isinstance(bias, tuple) else (bias,)
            tokens = sum(terms, tokens.float()).to(x.dtype)
        return tokens, None if topk_weights is None else total(topk_weights), Event()

    @torch.compiler.disable
    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Tokens, Tensor, Routing, Event, Hook]:
        """Gives each of this rank's experts a row for each of its tokens, without waiting.

        Returns the rows, the number of each expert's rows, a handle, an event and a hook.
        """
        _refuse(dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats)
        _refuse(round_scale=round_scale, use_ue8m0=use_ue8m0)
        if use_fp8 and _needs_gradient(x):
            raise UsageError("a dispatch to FP8 has no gradient: pass use_fp8=False, or detach `x`")
        capacity = num_max_dispatch_tokens_per_rank
        routing = Routing(self.communicator, topk_idx, num_experts, capacity, True)
        experts, room = num_experts // self.group_size, capacity * self.group_size
        rows: Tokens
        if use_fp8:
            scales = x.new_empty(experts, x.shape[-1] // _BLOCK, room, dtype=torch.float32)
            quantised = x.new_empty(experts, room, x.shape[-1], dtype=torch.float8_e4m3fn)
            rows = routing.dispatch(x, quantised, scales, return_recv_hook), scales.mT
        elif _needs_gradient(x):
            rows = Dispatch.apply(x, routing, (experts, room))
        else:
            rows = x.new_empty(experts, room, x.shape[-1])
            routing.dispatch(x, rows, only_sends=return_recv_hook)
        if cumulative_local_expert_recv_stats is not None:
            cumulative_local_expert_recv_stats += routing.counts()
        hook = routing.receive_hook() if return_recv_hook else None
        return rows, routing.counts(), routing, Event(), hook

    @torch.compiler.disable
    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Routing,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
    ) -> tuple[Tensor, Event, Hook]:
        """Adds up the experts' rows for each token in f32, each multiplied by its weight.

        The choices are those from which the handle was made, so `topk_idx` is not read.
        """
        _refuse(combine_wait_recv_cost_stats=combine_wait_recv_cost_stats)
        _refuse(use_logfmt=use_logfmt, zero_copy=zero_copy)
        routing = _checked(handle, True)
        if not _needs_gradient(x, topk_weights):
            tokens = routing.combine(x, topk_weights, out, return_recv_hook)
        elif out is None:
            tokens = Combine.apply(x, topk_weights, routing)
        else:
            raise UsageError("a call with `out` has no gradient: leave it out, or use no_grad")
        return tokens, Event(), routing.receive_hook() if return_recv_hook else None
