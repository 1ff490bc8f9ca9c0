"""Runs collectives on any array that has DLPack's protocol, such as those of NumPy and CuPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy
from numpy.typing import DTypeLike

from . import _rank
from ._algorithm import Algorithm
from ._engine import request
from ._errors import UsageError
from ._native import read_capsule

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = TypeVar("Array")
Result = TypeVar("Result")

# DLPack's numbers for devices, and for CUDA's default stream.
_CPU, _CUDA = 1, 2
_DEFAULT_STREAM = 1

# Hocket's types, by DLPack's code and number of bits.
_TYPES = {
    **{(0, bits): f"i{bits}" for bits in (8, 32, 64)},
    **{(1, bits): f"u{bits}" for bits in (8, 32, 64)},
    **{(2, bits): f"f{bits}" for bits in (16, 32, 64)},
    (4, 16): "bf16",
    (10, 8): "f8e4m3",
    (12, 8): "f8e5m2",
}


class _Borrowed(NamedTuple):
    elements: _rank.Elements
    shape: list[int]
    is_writable: bool
    capsule: object
    """Keeps the memory alive."""


def _borrow(array: Any, name: str, stream: int) -> _Borrowed:
    """Checks an array, and orders `stream` after the work that its library has queued for it."""
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"the {name} is a {type(array).__name__}, and no array with DLPack")
    kind, ordinal = array.__dlpack_device__()
    if kind not in (_CPU, _CUDA):
        raise UsageError(f"the {name} is in neither the host's nor an NVIDIA GPU's own memory")
    own_stream = stream if kind == _CUDA else None
    try:
        try:
            capsule = array.__dlpack__(stream=own_stream, max_version=(1, 0))
        except TypeError:
            # The protocol prescribes this for libraries that predate its versions.
            capsule = array.__dlpack__(stream=own_stream)
    except BufferError as error:
        raise UsageError(f"the {name} cannot be shared: {error}") from None
    found = read_capsule(capsule)
    code, bits, lanes = found.data_type
    if (code, bits) not in _TYPES or lanes != 1:
        known = ", ".join(_TYPES.values())
        raise UsageError(
            f"the {name} holds {getattr(array, 'dtype', code)}, and not one of {known}"
        )
    if not found.is_contiguous:
        raise UsageError(f"the {name} is not contiguous")
    device = ordinal if kind == _CUDA else -1
    elements = (found.address, math.prod(found.shape), device, _TYPES[code, bits])
    return _Borrowed(elements, found.shape, found.is_writable, capsule)


def unique_id(interface: str | None = None) -> str:
    """Makes the id by which the ranks of one communicator find each other.

    This process has to keep running until they have all joined.
    """
    return cast(str, request("unique_id", interface=interface))


class Communicator(_rank.Rank):
    """One rank of a group. All ranks pass the same id, and then make the same calls."""

    def __init__(
        self,
        id: str,
        rank: int,
        ranks: int,
        device: str = "cpu",
        **settings: Unpack[_rank.Settings],
    ) -> None:
        super().__init__(id, rank, ranks, device, settings)
        self.device = device

    def run(
        self,
        algorithm: Algorithm | str,
        input: Array,
        out: Array | None = None,
        *,
        op: str = "sum",
        root: int = 0,
        stream: int | None = None,
    ) -> Array:
        """Runs a collective or an algorithm, and returns `out` or else a new array.

        On a GPU, the call waits for its result unless it is given the handle of a CUDA `stream`.
        """
        subject, own_stream = _rank.subject_of(algorithm), stream or _DEFAULT_STREAM
        source = _borrow(input, "input", own_stream)
        if out is None:
            layout = _rank.layout(self._number, subject, root)
            # NumPy passes these functions on to the array's own library.
            make: Any = numpy.empty_like if layout.fills_output else numpy.zeros_like
            out = cast(Array, make(input, order="C", shape=layout.output_shape(source.shape)))
        target = _borrow(out, "output", own_stream)
        if not target.is_writable:
            raise UsageError("the output is read-only")
        _rank.run(self._number, subject, op, root, source.elements, target.elements, own_stream)
        if stream is None and self._gpu is not None:
            self.synchronize()
        return out

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Any:
        """Makes an array in registered memory, which peers address directly.

        All ranks call this together. The array is NumPy's on the CPU, and CuPy's on a GPU.
        """
        window = _rank.Window(self, shape, numpy.dtype(dtype).itemsize)
        if self._gpu is None:
            return numpy.asarray(window).view(dtype).reshape(window.shape)
        import cupy

        with cupy.cuda.Device(self._gpu):
            return cupy.asarray(window).view(dtype).reshape(window.shape)


def on_each_rank(
    ranks: int,
    work: Callable[[Communicator], Result],
    device: str = "cpu",
    **settings: Unpack[_rank.Settings],
) -> list[Result]:
    """Runs `work` for each rank of a new communicator, on a thread of its own.

    Returns the results in the order of the ranks. If a rank fails, the others are aborted, and its
    exception is raised.
    """
    if not 1 <= ranks <= 1024:
        raise UsageError(f"a process can hold 1 to 1024 ranks, not {ranks}")
    settings = {"interface": "lo", **settings}
    id = unique_id(settings["interface"])
    failures: list[BaseException] = []
    communicators: list[Communicator] = []

    def run(rank: int) -> Result:
        with Communicator(id, rank, ranks, device, **settings) as communicator:
            communicators.append(communicator)
            try:
                result = work(communicator)
                communicator.synchronize()
                return result
            except BaseException as error:
                failures.append(error)
                communicator.abort()
                raise

    with ThreadPoolExecutor(ranks) as threads:
        futures = [threads.submit(run, rank) for rank in range(ranks)]
        try:
            for future in futures:
                future.exception()
        except KeyboardInterrupt:
            for communicator in communicators:
                communicator.abort()
            raise
    if failures:
        raise failures[0]
    return [future.result() for future in futures]
