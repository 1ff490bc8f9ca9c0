"""Runs collectives on PyTorch's tensors.

The calls are operators in the namespace `hocket`, so `torch.compile`, CUDA graphs and autograd know
them.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy
import torch
import torch.distributed
from torch import Tensor

from . import _rank, _signatures, _tensors
from ._algorithm import Algorithm
from ._communicator import unique_id
from ._engine import request
from ._errors import Error, UsageError

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Communicator"]


class Communicator(_rank.Rank):
    """This process's rank in a group of `torch.distributed`, which may have any back end.

    All ranks of the group make their communicators together. The default device is the current GPU,
    or the CPU if there is no GPU.
    """

    def __init__(
        self,
        group: torch.distributed.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        **settings: Unpack[_rank.Settings],
    ) -> None:
        if not torch.distributed.is_initialized():
            raise UsageError("call torch.distributed.init_process_group first")
        rank, ranks = torch.distributed.get_rank(group), torch.distributed.get_world_size(group)
        if rank < 0:
            raise UsageError("this process is not in the group")
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if self.device == torch.device("cuda"):
            self.device = torch.device("cuda", torch.cuda.current_device())
        # A job's launcher usually names the right network for NCCL.
        settings.setdefault("interface", os.environ.get("NCCL_SOCKET_IFNAME") or None)
        settings.setdefault("nics", os.environ.get("NCCL_IB_HCA") or None)
        id = _shared_id(group, rank, settings.get("interface"))
        super().__init__(id, rank, ranks, str(self.device), settings)
        # The shape of an output depends on the ranks, so a cached graph must depend on them too.
        self._name = f"{self._number} rank {rank} of {ranks}"
        # The tensors of a call that has sent its data, and has yet to receive.
        self._unreceived: tuple[Tensor | None, ...] = ()

    def run(
        self,
        algorithm: Algorithm | str,
        input: Tensor,
        out: Tensor | None = None,
        *,
        op: str = "sum",
        root: int = 0,
    ) -> Tensor:
        """Runs a collective or an algorithm on the current stream.

        Without `out`, the result is a new tensor, through which gradients flow. `out` may be
        `input` itself.
        """
        subject = _rank.subject_of(algorithm)
        if not isinstance(input, Tensor) or not (out is None or isinstance(out, Tensor)):
            raise TypeError("the input and the output must be tensors")
        if not input.is_contiguous() or not (out is None or out.is_contiguous()):
            raise UsageError("the input or the output is not contiguous")
        if out is None:
            return cast(Tensor, _RUN(input, None, self._name, subject, op, root))
        if (input.requires_grad or out.requires_grad) and torch.is_grad_enabled():
            raise UsageError("a call with `out` has no gradient: leave it out, or use no_grad")
        if torch.compiler.is_compiling():
            # PyTorch keeps calls in order only if they change no tensor.
            return out.copy_(_RUN(input, out, self._name, subject, op, root))
        _RUN_INTO(input, out, self._name, subject, op, root)
        return out

    def call(
        self,
        algorithm: Algorithm | str,
        input: Tensor | Sequence[Tensor],
        *,
        op: str = "sum",
        **named: Tensor | Sequence[Tensor] | float,
    ) -> tuple[Any, ...]:
        """Runs a collective that has types, formulas or further operands, and returns its outputs.

        The keywords are the names in the collective's header. An output that is not among them gets
        a new tensor. No gradient flows through the call.
        """
        subject = _rank.subject_of(algorithm)
        return _signatures.call(self._name, subject, op, {"input": input, **named})

    @torch.compiler.disable
    def run_uneven(
        self,
        algorithm: Algorithm | str,
        input: Tensor,
        counts: Tensor,
        capacity: int,
        out: Tensor | None = None,
        *,
        op: str = "sum",
    ) -> tuple[Tensor, Tensor]:
        """Runs an alltoall, an allgather or a reduce-scatter whose parts have different lengths.

        `counts` has the number of rows in each part of the input, and is read on the device. No
        rank may give a count above `capacity`. Returns the output, which starts with the parts that
        have arrived, and their numbers of rows. No gradient flows through the call.
        """
        subject, shape = _rank.subject_of(algorithm), input.shape[1:]
        if input.requires_grad and torch.is_grad_enabled():
            raise UsageError("a call with counts has no gradient: detach the input, or use no_grad")
        if capacity < 0:
            raise UsageError(f"the capacity cannot be {capacity}")
        parts = _rank.layout(self._number, subject, 0).output_parts
        out = input.new_empty(parts * capacity, *shape) if out is None else out
        if not (input.is_contiguous() and out.is_contiguous()) or out.shape[1:] != shape:
            raise UsageError("the input and the output must be contiguous, and have equal rows")
        counts, received = counts.contiguous(), counts.new_empty(parts)
        names: list[tuple[str, _rank.Given]] = [
            ("counts", (_tensors.elements(counts, "counts"), capacity)),
            ("received", _tensors.elements(received, "counts")),
        ]
        source, target = _tensors.elements(input, "input"), _tensors.elements(out, "output")
        stream = _tensors.current_stream(source[2])
        _rank.run(self._number, subject, op, 0, source, target, stream, shape.numel(), names)
        torch.autograd.graph.increment_version(out)
        return out, received

    def allreduce_residual_rmsnorm(
        self, input_tensor: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
    ) -> tuple[Tensor, Tensor]:
        """Adds all ranks' inputs to `residual`. Returns the RMSNorm of that sum, and the sum."""
        norm, total = self.call(
            "allreduce_rmsnorm", input_tensor, residual=residual, weight=weight, eps=eps
        )
        return norm, total

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """Makes a tensor in registered memory, which peers address directly.

        All ranks call this together, and have to pass the same elements of it to a call.
        """
        window = _rank.Window(self, shape, dtype.itemsize)
        if 0 in window.shape:
            return torch.empty(window.shape, dtype=dtype, device=self.device)
        memory = numpy.asarray(window) if self._gpu is None else window
        return torch.as_tensor(memory, device=self.device).view(dtype).view(window.shape)


def _shared_id(
    group: torch.distributed.ProcessGroup | None, rank: int, interface: str | None
) -> str:
    shared: list[str | Error] = [""]
    if rank == 0:
        try:
            shared = [unique_id(interface)]
        except Error as error:
            # The other ranks are waiting for the broadcast.
            shared = [error]
    torch.distributed.broadcast_object_list(shared, group=group, group_src=0)
    if isinstance(shared[0], Error):
        raise shared[0]
    return shared[0]


def _run_into(
    input: Tensor, out: Tensor, communicator: str, subject: str, op: str, root: int
) -> None:
    source = _tensors.elements(input, "input")
    target = source if out is input else _tensors.elements(out, "output")
    stream = _tensors.current_stream(source[2])
    _rank.run(_tensors.number(communicator), subject, op, root, source, target, stream)
    # Autograd can then tell that a tensor which it has saved is overwritten.
    torch.autograd.graph.increment_version(out)


def _new_output(
    input: Tensor, old: Tensor | None, communicator: str, subject: str, op: str, root: int
) -> Tensor:
    """Makes the tensor for a result. `old` has its shape, and its values where it has no result."""
    layout = _rank.layout(_tensors.number(communicator), subject, root)
    if old is not None:
        new = old.new_empty(old.shape)
        return new if layout.fills_output else new.copy_(old)
    make = input.new_empty if layout.fills_output else input.new_zeros
    return make(layout.output_shape(input.shape))


def _run(
    input: Tensor, old: Tensor | None, communicator: str, subject: str, op: str, root: int
) -> Tensor:
    _register_backward(subject)
    out = _new_output(input, old, communicator, subject, op, root)
    # The compiler may give a tensor other strides than it has in the eager program.
    _run_into(input.contiguous(), out, communicator, subject, op, root)
    return out


@functools.cache
def _backward_subject(subject: str) -> str:
    return cast(str, request("backward", subject=subject))


@functools.cache
def _register_backward(subject: str) -> None:
    """A graph from the compiler's cache names the backward pass without having asked for it."""
    with contextlib.suppress(UsageError):
        _backward_subject(subject)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape, ctx.call = inputs[0].shape, inputs[2:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    communicator, subject, op, root = ctx.call
    reduces = _rank.layout(_tensors.number(communicator), subject, root).reduces
    if reduces and op not in ("sum", "avg"):
        raise UsageError(f"only `sum` and `avg` have a gradient, and `{op}` has none")
    if reduces and op == "avg":
        gradient = gradient / int(communicator.split()[-1])
    backward = _backward_subject(subject)
    result = _RUN(gradient, None, communicator, backward, "sum", root)
    return result.view(ctx.shape), None, None, None, None, None


_CALL = "str communicator, str subject, str op, int root"
_OPERATORS = torch.library.Library("hocket", "DEF")
_OPERATORS.define(f"run(Tensor input, Tensor? old, {_CALL}) -> Tensor")
_OPERATORS.define(f"run_into(Tensor input, Tensor(a!) out, {_CALL}) -> ()")
for _device in ("CPU", "CUDA"):
    _OPERATORS.impl("run", _run, _device)
    _OPERATORS.impl("run_into", _run_into, _device)
torch.library.register_fake("hocket::run", _new_output, lib=_OPERATORS)
torch.library.register_fake("hocket::run_into", lambda *_: None, lib=_OPERATORS)
torch.library.register_autograd("hocket::run", _backward, setup_context=_save, lib=_OPERATORS)
# Without this, the compiler may reorder calls, or drop one whose result this rank does not use.
_OPERATORS._register_effectful_op("hocket::run", torch.library.EffectType.ORDERED)
_RUN, _RUN_INTO = torch.ops.hocket.run.default, torch.ops.hocket.run_into.default
