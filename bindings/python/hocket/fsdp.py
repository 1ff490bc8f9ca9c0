"""Custom collectives for PyTorch's FSDP2, which is `fully_shard`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from ._errors import UsageError
from .torch import Communicator

__all__ = ["AllGather", "ReduceScatter"]


class _Collective:
    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator

    def _check(self, group: ProcessGroup) -> None:
        own = self._communicator
        if (group.rank(), group.size()) != (own.rank, own.ranks):
            raise UsageError("the communicator is not that of the group over which FSDP shards")


class AllGather(_Collective):
    """For a module's `set_custom_all_gather`. FSDP has narrowed the parameters before the call."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: ProcessGroup,
        async_op: bool = False,
    ) -> None:
        self._check(group)
        self._communicator.run("allgather", input_tensor, output_tensor)


class ReduceScatter(_Collective):
    """For a module's `set_custom_reduce_scatter`. Gradients travel in their own type, and are added
    in f32.

    `param_dtype` is that of the module's `MixedPrecisionPolicy`, whose `reduce_dtype` must be f32.
    """

    def __init__(self, communicator: Communicator, param_dtype: torch.dtype) -> None:
        super().__init__(communicator)
        self._param_dtype = param_dtype

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Makes a narrow buffer, so that FSDP packs the gradients without widening them."""
        if dtype != torch.float32:
            raise UsageError(f"the policy's `reduce_dtype` must be torch.float32, not {dtype}")
        return torch.empty(size, dtype=self._param_dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: ProcessGroup,
        op: ReduceOp | ReduceOp.RedOpType,
        async_op: bool = False,
    ) -> None:
        self._check(group)
        factor = _factor(op, group.size())
        (total,) = self._communicator.call("reduce_scatter_f32", input_tensor, factor=factor)
        # FSDP asks for the input and the output in the same way, so the output is narrow too.
        output_tensor.data = total


def _factor(op: ReduceOp | ReduceOp.RedOpType, ranks: int) -> float:
    if op == ReduceOp.AVG:
        return 1 / ranks
    if op == ReduceOp.SUM:
        return 1.0
    raise UsageError(
        "with a divide factor of its own, the module needs `set_force_sum_reduction_for_comms`"
    )
