"""One rank of a communicator, whatever kind of array it works on."""

from __future__ import annotations

import functools
import math
import operator
import re
import weakref
from collections.abc import Sequence
from typing import NamedTuple, TypedDict, TypeVar

from ._algorithm import Algorithm
from ._engine import engine, request, unwrap
from ._errors import UsageError

# An array's address, its length, its GPU or else -1, and the name of its type.
Elements = tuple[int, int, int, str]
# The array of a routing, its experts, choices and capacity, whether it has a row for each expert,
# whether it is weighted, and whether the call only sends.
Routing = tuple[int, int, int, str, int, int, int, bool, bool, bool]
# What a call gives for a name: a row stride, a scalar, an array, one tensor of a list with its
# elements in each part, a routing, or counts with their capacity.
Given = int | float | Elements | tuple[int, int, int, str, int] | Routing | tuple[Elements, int]

AnyRank = TypeVar("AnyRank", bound="Rank")


class Settings(TypedDict, total=False):
    """The keywords that every way of making a communicator takes."""

    timeout: float
    invariant: bool
    topology: str | None
    nodes: int | None
    transport: str | None
    interface: str | None
    nics: str | None


_DEFAULTS: Settings = {"timeout": 300, "invariant": False}


class Operand(TypedDict, total=False):
    name: str
    parts: int
    element: str
    layout: str


class Argument(TypedDict):
    name: str
    row: str | None


class Signature(TypedDict):
    inputs: list[Operand]
    outputs: list[Operand]
    arguments: list[Argument]


class Layout(NamedTuple):
    """How the output of a collective relates to its input."""

    input_parts: int
    output_parts: int
    fills_output: bool
    reduces: bool
    signature: Signature | None
    has_rows: bool

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The parts of an input and of an output follow each other along the first dimension."""
        first, *others = shape or (1,)
        if first % self.input_parts != 0:
            raise UsageError(
                f"the input has {self.input_parts} parts, "
                f"so its first dimension cannot be {first} long"
            )
        if self.input_parts == self.output_parts:
            return tuple(shape)
        return (first // self.input_parts * self.output_parts, *others)


def subject_of(algorithm: Algorithm | str) -> str:
    return algorithm.key if isinstance(algorithm, Algorithm) else algorithm


@functools.lru_cache(maxsize=4096)
def layout(communicator: int, subject: str, root: int) -> Layout:
    return Layout(**request("layout", communicator=communicator, subject=subject, root=root))


def run(
    communicator: int,
    subject: str,
    op: str,
    root: int,
    input: Elements,
    out: Elements,
    stream: int,
    row: int = 0,
    names: Sequence[tuple[str, Given]] = (),
) -> None:
    if not 0 <= root < 2**32:
        raise UsageError(f"the root cannot be {root}")
    error = engine().run(communicator, subject, op, root, input, out, stream, row, names)
    if error is not None:
        unwrap(error)


class Window:
    """The bytes of a registered buffer, for as long as any array refers to them."""

    def __init__(self, rank: Rank, shape: int | Sequence[int], element_bytes: int) -> None:
        self.shape = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        if any(length < 0 for length in self.shape):
            raise UsageError(f"an array cannot have the shape {self.shape}")
        size = math.prod(self.shape) * element_bytes
        address = request("allocate", communicator=rank._number, bytes=size)
        free = weakref.finalize(self, request, "free", communicator=rank._number, address=address)
        # Other exit handlers may still use the array.
        free.atexit = False
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}
        if rank._gpu is None:
            self.__array_interface__ = interface
        else:
            self.__cuda_array_interface__ = interface


class Rank:
    """What the communicators for arrays and for tensors have in common."""

    def __init__(self, id: str, rank: int, ranks: int, device: str, settings: Settings) -> None:
        parts = re.fullmatch(r"cpu|cuda:(\d+)", device)
        if not parts:
            raise UsageError(f'the device is "cpu" or a GPU such as "cuda:0", not "{device}"')
        self.rank, self.ranks = rank, ranks
        self._gpu = None if parts[1] is None else int(parts[1])
        self._number: int = request(
            "join", id=id, rank=rank, ranks=ranks, gpu=self._gpu, **{**_DEFAULTS, **settings}
        )
        self._close = weakref.finalize(self, request, "close", communicator=self._number)

    def barrier(self) -> None:
        """Waits until the earlier calls have ended, and all ranks have reached this one."""
        request("barrier", communicator=self._number)

    def synchronize(self) -> None:
        """Waits for the calls so far. Raises `CommunicatorError` if one of them has failed."""
        request("synchronize", communicator=self._number)

    def abort(self) -> None:
        """Makes the running calls of every rank give up, and all later calls fail."""
        request("abort", communicator=self._number)

    def close(self) -> None:
        """Waits for the calls so far, and leaves the other ranks."""
        self._close()

    def __enter__(self: AnyRank) -> AnyRank:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a communicator cannot be pickled")

    def __deepcopy__(self: AnyRank, _: object) -> AnyRank:
        # A copy of a model takes part in the same group.
        return self
