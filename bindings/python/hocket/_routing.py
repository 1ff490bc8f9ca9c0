"""Routes tokens to experts, and runs the collectives that follow a routing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _rank, _tensors
from ._engine import request
from ._errors import UsageError
from .torch import Communicator

_NO_ARRAY = (0, 0, -1, "")


class Shape(NamedTuple):
    """What all ranks have to agree on."""

    experts: int
    choices: int
    capacity: int
    has_row_for_expert: bool


@functools.lru_cache(maxsize=4096)
def _tables(shape: Shape, ranks: int) -> dict[str, slice]:
    """Where each table of a routing lies."""
    row_for = "expert" if shape.has_row_for_expert else "rank"
    experts = dict(zip(("count", "choices", "capacity", "row_for"), (*shape[:3], row_for)))
    layout: dict[str, Any] = request("routing", experts=experts, ranks=ranks)
    names = ("choices", "rows", "counts", "weights")
    return {name: slice(layout[name]["start"], layout[name]["end"]) for name in names}


class Routing:
    """Says which ranks each token goes to. All ranks make a routing together."""

    def __init__(
        self,
        communicator: Communicator,
        choices: Tensor,
        experts: int,
        capacity: int,
        has_row_for_expert: bool,
    ) -> None:
        if choices.dim() != 2:
            raise UsageError("`topk_idx` must have a row for each token")
        self.communicator, self.tokens = communicator, len(choices)
        self.shape = Shape(experts, choices.shape[1], capacity, has_row_for_expert)
        self._tables = _tables(self.shape, communicator.ranks)
        self._memory = choices.new_empty(self._tables["weights"].stop, dtype=torch.int32)
        self._run("", choices.to(torch.int64))

    def _run(
        self,
        subject: str,
        input: Tensor,
        output: Tensor | None = None,
        scales: Tensor | None = None,
        is_weighted: bool = False,
        only_sends: bool = False,
    ) -> None:
        input = input.contiguous()
        memory = _tensors.elements(self._memory, "routing")
        routing = (*memory, *self.shape, is_weighted, only_sends)
        names: list[tuple[str, _rank.Given]] = [("routing", routing)]
        if scales is not None:
            names.append(("scales", _tensors.elements(scales, "scales")))
        source = _tensors.elements(input, "input")
        target = _NO_ARRAY if output is None else _tensors.elements(output, "output")
        stream, number = _tensors.current_stream(source[2]), self.communicator._number
        _rank.run(number, subject, "sum", 0, source, target, stream, input.shape[-1], names)
        self.communicator._unreceived = (input, output, scales, self._memory) if only_sends else ()

    def receive_hook(self) -> Callable[[], None]:
        """Returns a function that completes the latest call, if that has only sent so far."""
        communicator, tensors = self.communicator, self.communicator._unreceived
        device = _tensors.elements(self._memory, "routing")[2]

        def receive() -> None:
            if tensors and communicator._unreceived is tensors:
                stream = _tensors.current_stream(device)
                _rank.run(communicator._number, "", "sum", 0, _NO_ARRAY, _NO_ARRAY, stream)
                communicator._unreceived = ()

        return receive

    def _check_tokens(self, tensor: Tensor, name: str) -> None:
        if tensor.dim() != 2 or len(tensor) != self.tokens:
            raise UsageError(
                f"`{name}` must have a row for each of the {self.tokens} tokens, "
                f"and not the shape {tuple(tensor.shape)}"
            )

    def dispatch(
        self, tokens: Tensor, rows: Tensor, scales: Tensor | None = None, only_sends: bool = False
    ) -> Tensor:
        """Writes the tokens that this rank gets to `rows`. With `scales`, they are quantised."""
        self._check_tokens(tokens, "x")
        subject = "dispatch" if scales is None else "dispatch_fp8"
        self._run(subject, tokens, rows, scales, only_sends=only_sends)
        return rows

    def combine(
        self,
        rows: Tensor,
        weights: Tensor | None = None,
        out: Tensor | None = None,
        only_sends: bool = False,
    ) -> Tensor:
        """Returns the sum of all ranks' rows for each of this rank's tokens."""
        out = rows.new_empty(self.tokens, rows.shape[-1]) if out is None else out
        self._check_tokens(out, "out")
        if weights is not None:
            self.weigh(weights)
        subject = "combine_weighted" if self.shape.has_row_for_expert else "combine"
        self._run(subject, rows, out, is_weighted=weights is not None, only_sends=only_sends)
        return out

    def weigh(self, weights: Tensor) -> Tensor:
        """Returns the weights of all ranks' choices. Those of missing tokens are unspecified."""
        self._check_tokens(weights, "topk_weights")
        self._run("", weights, is_weighted=True)
        return self._memory[self._tables["weights"]].view(torch.float32)

    def counts(self) -> Tensor:
        """The number of rows that this rank gets, or that each of its experts gets."""
        return self._memory[self._tables["counts"]]

    def _of_tokens(self, table: Tensor) -> Tensor:
        tokens = self.communicator.ranks * self.shape.capacity
        return table.view(tokens, len(table) // tokens if tokens else self.shape.choices)

    def own_choices(self) -> Tensor:
        """The choices of each token of each rank, as i32 numbers among this rank's experts. Any
        other choice is -1."""
        stored = self._of_tokens(self._memory[self._tables["choices"]].view(torch.uint16))
        own = self.shape.experts // self.communicator.ranks
        choices = stored[:, : self.shape.choices].to(torch.int32)
        choices.sub_(1 + self.communicator.rank * own)
        return choices.masked_fill_(choices >= own, -1).clamp_min_(-1)

    def rows(self) -> Tensor:
        """This rank's row plus one, or else zero, for each token or each choice of all ranks."""
        stored = self._of_tokens(self._memory[self._tables["rows"]])
        return stored[:, : self.shape.choices].flatten().to(torch.int64)


class Dispatch(torch.autograd.Function):
    """Its backward pass is a combine without weights."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, routing: Routing, shape: tuple[int, ...]) -> Tensor:
        ctx.routing = routing
        # A NaN in an unused row would spoil the gradients of the experts' parameters.
        make = tokens.new_zeros if ctx.needs_input_grad[0] else tokens.new_empty
        return routing.dispatch(tokens, make(*shape, tokens.shape[-1]))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return Combine.apply(gradients[0], None, ctx.routing), None, None


class Combine(torch.autograd.Function):
    """Its backward pass is a dispatch."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor | None, routing: Routing) -> Tensor:
        ctx.routing, ctx.shape = routing, tuple(rows.shape[:-1])
        ctx.save_for_backward(*(() if weights is None else (rows, weights)))
        return routing.combine(rows, weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        routing, gradient = ctx.routing, gradients[0]
        if not ctx.saved_tensors and gradient.requires_grad:
            return Dispatch.apply(gradient, routing, ctx.shape), None, None
        spread = routing.dispatch(gradient, gradient.new_zeros(*ctx.shape, gradient.shape[-1]))
        if not ctx.saved_tensors:
            return spread, None, None
        if torch.is_grad_enabled():
            raise UsageError("a weighted combine has no second derivative")
        (rows, weights), positions = ctx.saved_tensors, routing.rows()
        # The first item stands for the choices that have no row on this rank.
        of_rows = weights.new_zeros(1 + spread.shape[:-1].numel())
        of_rows.scatter_(0, positions, routing.weigh(weights))
        of_weights = None
        if ctx.needs_input_grad[1]:
            products = torch.linalg.vecdot(spread.float(), rows.float()).flatten()
            own = torch.nn.functional.pad(products, (1, 0))[positions]
            total = routing.communicator.run("reduce_scatter", own)
            of_weights = total[: weights.numel()].view(weights.shape)
        return spread.mul_(of_rows[1:].view(*ctx.shape, 1)), of_weights, None
