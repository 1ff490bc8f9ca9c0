"""Describes PyTorch's tensors and streams to the engine."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from . import _rank
from ._errors import UsageError

TYPES = {
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.uint32: "u32",
    torch.int64: "i64",
    torch.uint64: "u64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
}


@functools.cache
def number(communicator: str) -> int:
    return int(communicator.split()[0])


def elements(tensor: Tensor, name: str, span: int | None = None) -> _rank.Elements:
    """`span` is the number of elements that the tensor reaches over, if it may have gaps."""
    if span is None and not tensor.is_contiguous():
        raise UsageError(f"the {name} is not contiguous")
    data_type = TYPES.get(tensor.dtype)
    if data_type is None:
        known = ", ".join(map(str, TYPES))
        raise UsageError(f"the {name} holds {tensor.dtype}, and not one of {known}")
    return tensor.data_ptr(), span or tensor.numel(), tensor.get_device(), data_type


def current_stream(device: int) -> int:
    # `torch.cuda.current_stream` takes longer than all the rest. Compiled graphs call this too.
    return torch._C._cuda_getCurrentRawStream(device) if device >= 0 else 0
