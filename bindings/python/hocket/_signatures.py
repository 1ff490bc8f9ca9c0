"""Runs collectives that have a signature on PyTorch's tensors.

A row is a tensor's last dimension. In a collective with a `columns` operand, it is everything after
the first dimension, and the parts of that operand divide the second dimension.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from . import _rank, _tensors
from ._errors import UsageError

Value = Tensor | Sequence[Tensor] | float
Named = dict[str, Value]

# An input or an output that is given as a list.
_NO_ARRAY = (0, 0, -1, "")

_DTYPES = {name: dtype for dtype, name in _tensors.TYPES.items()}


def _signature(communicator: str, subject: str) -> tuple[_rank.Signature, bool]:
    layout = _rank.layout(_tensors.number(communicator), subject, 0)
    if layout.signature is None:
        raise UsageError("this collective has only an input and an output: use `run`")
    return layout.signature, layout.has_rows


def _parts_axis(operand: _rank.Operand) -> int:
    return 1 if operand.get("layout") == "Columns" else 0


def _part_shape(operand: _rank.Operand, given: Value) -> list[int]:
    if isinstance(given, Sequence):
        return [sum(_piece(operand, tensor) for tensor in given)]
    assert isinstance(given, Tensor)
    shape, axis, parts = list(given.shape), _parts_axis(operand), operand["parts"]
    if len(shape) <= axis or shape[axis] % parts != 0:
        raise UsageError(f"dimension {axis} of the input cannot be divided into {parts} parts")
    shape[axis] //= parts
    return shape


def _piece(operand: _rank.Operand, tensor: Tensor) -> int:
    """The elements that a tensor of a list has in each part. Its first dimension is padded."""
    first, *others = tensor.shape or (1,)
    return -(-first // operand["parts"]) * math.prod(others)


def _first(given: Value | None) -> Tensor | None:
    first = given[0] if isinstance(given, Sequence) else given
    return first if isinstance(first, Tensor) else None


def _row_axis(signature: _rank.Signature) -> int:
    """The first dimension that belongs to a row."""
    return 1 if any(map(_parts_axis, signature["inputs"] + signature["outputs"])) else -1


def _new_output(signature: _rank.Signature, output: _rank.Operand, named: Named) -> Tensor:
    input, shape = _first(named["input"]), _part_shape(signature["inputs"][0], named["input"])
    assert input is not None
    if output.get("layout") == "PerRow":
        shape[_row_axis(signature) :] = [1]
    if len(shape) <= _parts_axis(output):
        raise UsageError("the input needs at least two dimensions")
    shape[_parts_axis(output)] *= output["parts"]
    if output["element"] != "OfCall":
        return input.new_empty(shape, dtype=_DTYPES[output["element"].lower()])
    for operand in signature["inputs"] + signature["outputs"]:
        given = _first(named.get(operand["name"]))
        if operand["element"] == "OfCall" and given is not None:
            return input.new_empty(shape, dtype=given.dtype)
    return input.new_empty(shape, dtype=torch.bfloat16)


def _with_gaps(tensor: Tensor, name: str, row_axis: int) -> tuple[_rank.Elements, int]:
    """Describes a tensor whose rows may be any distance apart, and returns that distance."""
    width = math.prod(tensor.shape[row_axis:])
    try:
        rows = tensor.view(-1, width)
    except RuntimeError:
        rows = None
    if rows is None or (width > 1 and rows.stride(1) != 1):
        raise UsageError(f"the rows of `{name}` are not contiguous and evenly spaced")
    stride = rows.stride(0) if len(rows) > 1 else width
    return _tensors.elements(tensor, name, (len(rows) - 1) * stride + width), stride


def _run(communicator: str, subject: str, op: str, named: Named) -> list[Any]:
    """Makes the outputs that `named` lacks, runs the call, and returns all outputs."""
    signature, has_rows = _signature(communicator, subject)
    outputs = _outputs(signature, named)
    operands = {it["name"]: it for it in signature["inputs"] + signature["outputs"]}
    row_axis, arrays = _row_axis(signature), {}
    names: list[tuple[str, _rank.Given]] = []
    for name, given in {**named, **outputs}.items():
        operand = operands.get(name, {"parts": 1})
        if isinstance(given, Sequence):
            names += [(name, (*_tensors.elements(it, name), _piece(operand, it))) for it in given]
        elif not isinstance(given, Tensor):
            names.append((name, float(given)))
        elif operand.get("layout") in ("Strided", "Columns") and not given.is_contiguous():
            arrays[name], stride = _with_gaps(given, name, row_axis)
            names.append((name, stride))
        else:
            arrays[name] = _tensors.elements(given, name)
    input, output = arrays.pop("input", _NO_ARRAY), arrays.pop("output", _NO_ARRAY)
    row = math.prod(_part_shape(operands["input"], named["input"])[row_axis:]) if has_rows else 0
    stream = _tensors.current_stream(cast(Tensor, _first(named["input"])).get_device())
    names += arrays.items()
    _rank.run(_tensors.number(communicator), subject, op, 0, input, output, stream, row, names)
    torch.autograd.graph.increment_version(_all_tensors(outputs))
    return list(outputs.values())


def _all_tensors(named: Mapping[str, Value]) -> list[Tensor]:
    values = [it for value in named.values() for it in _items(value)]
    return [it for it in values if isinstance(it, Tensor)]


def _items(value: Value) -> Sequence[Tensor | float]:
    return value if isinstance(value, Sequence) else [value]


def _outputs(signature: _rank.Signature, named: Named) -> Named:
    return {
        it["name"]: named[it["name"]] if it["name"] in named else _new_output(signature, it, named)
        for it in signature["outputs"]
    }


def _inputs(
    communicator: str, subject: str, names: str, tensors: Sequence[Tensor], scalars: Sequence[float]
) -> Named:
    """Puts the operator's arguments together again, with new tensors in place of any outputs."""
    outputs = [it["name"] for it in _signature(communicator, subject)[0]["outputs"]]
    # The compiler may give a tensor other strides than it has in the eager program.
    fresh = [
        tensor.new_empty(tensor.shape) if name in outputs else tensor.contiguous()
        for name, tensor in zip(names.split(), tensors)
    ]
    return dict(zip(names.split(), [*fresh, *scalars]))


def _operator(
    tensors: list[Tensor],
    scalars: list[float],
    names: str,
    communicator: str,
    subject: str,
    op: str,
) -> list[Tensor]:
    return _run(communicator, subject, op, _inputs(communicator, subject, names, tensors, scalars))


def _fake(
    tensors: list[Tensor],
    scalars: list[float],
    names: str,
    communicator: str,
    subject: str,
    op: str,
) -> list[Tensor]:
    named = _inputs(communicator, subject, names, tensors, scalars)
    return _all_tensors(_outputs(_signature(communicator, subject)[0], named))


@torch.compiler.assume_constant_result
def _output_names(communicator: str, subject: str) -> tuple[str, ...]:
    return tuple(it["name"] for it in _signature(communicator, subject)[0]["outputs"])


def call(communicator: str, subject: str, op: str, named: Named) -> tuple[Any, ...]:
    for name, value in named.items():
        is_scalar = isinstance(value, (int, float)) and name != "input"
        items = _items(value)
        if not is_scalar and not (items and all(isinstance(it, Tensor) for it in items)):
            raise TypeError(f"`{name}` must be a tensor, a list of tensors or a scalar")
    if torch.is_grad_enabled() and any(it.requires_grad for it in _all_tensors(named)):
        raise UsageError("this collective has no gradient: use no_grad, or detach its tensors")
    if not torch.compiler.is_compiling():
        return tuple(_run(communicator, subject, op, named))
    if any(isinstance(value, (list, tuple)) for value in named.values()):
        return tuple(torch.compiler.disable(_run)(communicator, subject, op, named))
    tensors = {name: it for name, it in named.items() if isinstance(it, Tensor)}
    # PyTorch keeps calls in order only if they change no tensor.
    scalars = {name: it for name, it in named.items() if not isinstance(it, Tensor)}
    names = " ".join([*tensors, *scalars])
    results = _CALL([*tensors.values()], [*scalars.values()], names, communicator, subject, op)
    pairs = zip(_output_names(communicator, subject), results)
    return tuple(tensors[name].copy_(it) if name in tensors else it for name, it in pairs)


_OPERATORS = torch.library.Library("hocket", "FRAGMENT")
_OPERATORS.define(
    "call(Tensor[] tensors, float[] scalars, str names, str communicator, str subject, str op)"
    " -> Tensor[]"
)
for _device in ("CPU", "CUDA"):
    _OPERATORS.impl("call", _operator, _device)
torch.library.register_fake("hocket::call", _fake, lib=_OPERATORS)
_OPERATORS._register_effectful_op("hocket::call", torch.library.EffectType.ORDERED)
_CALL = torch.ops.hocket.call.default
