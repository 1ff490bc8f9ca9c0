"""Algorithms, as values."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from ._engine import request

# A request that makes an algorithm. Each but the first applies to the result of the one before.
_Step = tuple[str, dict[str, str]]


@dataclass(frozen=True)
class Algorithm:
    """A program, a compiled schedule or an MSCCL file. `load` and `parse` make one."""

    name: str
    collective: str | None
    """The standard collective that it computes, or None for one that a program defines."""
    doc: str = field(repr=False)
    key: str = field(repr=False)
    """The name and a checksum of the source. Logs and errors of calls show this."""
    _steps: tuple[_Step, ...] = field(repr=False, compare=False)

    def set(self, /, **parameters: int | bool | str) -> Algorithm:
        """Returns the algorithm with other parameters. A text is the name of an algorithm."""
        algorithm = self
        for name, value in parameters.items():
            text = str(value).lower() if isinstance(value, bool) else str(value)
            algorithm = _apply(algorithm, "set", {"name": name, "value": text})
        return algorithm

    def transposed(self) -> Algorithm:
        """Returns the program that carries gradients back through this one."""
        return _apply(self, "transpose", {})

    def __reduce__(self) -> tuple[object, ...]:
        # A key means nothing in another process, so that process makes the algorithm again.
        return _replay, (self._steps,)


def _apply(previous: Algorithm | None, kind: str, fields: dict[str, str]) -> Algorithm:
    key, steps = ({"key": previous.key}, previous._steps) if previous else ({}, ())
    return Algorithm(**request(kind, **key, **fields), _steps=(*steps, (kind, fields)))


def _replay(steps: tuple[_Step, ...]) -> Algorithm | None:
    algorithm = None
    for step in steps:
        algorithm = _apply(algorithm, *step)
    return algorithm


def load(name: str | os.PathLike[str]) -> Algorithm:
    """Loads a built-in algorithm, FILE.coll, FILE.coll:NAME, a FILE.ron or an MSCCL FILE.xml."""
    return _apply(None, "load", {"name": os.fspath(name)})


def parse(text: str, path: str | os.PathLike[str] = "program.coll") -> Algorithm:
    """Returns the last algorithm or collective in a program's text.

    Messages call the text `path`, and its imports are looked for beside that path.
    """
    return _apply(None, "parse", {"path": os.fspath(path), "text": text})
