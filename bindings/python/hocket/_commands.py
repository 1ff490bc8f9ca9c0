"""The commands of `hocket` as functions.

Each takes its command's flags as keywords, with `_` for `-`. So `in_place=True` is `--in-place`.
"""

from __future__ import annotations

import html
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast, overload

from ._algorithm import Algorithm, parse
from ._engine import request
from ._errors import AlgorithmError, UsageError
from ._results import Check, Explanation, Simulation, Synthesis

# An algorithm, the name of one, a file, or the name of a collective.
Subject = Algorithm | str | os.PathLike[str]
Flag = Subject | int | float | Sequence[Subject | int] | None

# These take `true` or `false`. Any other flag that is given a truth value is a switch.
_WITH_TRUTH_VALUE = {"pipeline", "symmetry"}


def _word(value: Flag) -> str:
    if isinstance(value, Algorithm):
        return value.key
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return ",".join(map(_word, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _run(command: str, subject: Subject, /, **flags: Flag) -> Any:
    words = [command]
    for name, value in flags.items():
        flag = "--" + name.rstrip("_").replace("_", "-")
        if isinstance(value, bool) and name not in _WITH_TRUTH_VALUE:
            words += [flag] * value
        elif value is not None:
            words.append(f"{flag}={_word(value)}")
    return request("command", words=[*words, "--", _word(subject)])


@contextmanager
def _temporary(name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, name)


def check(algorithm: Subject, /, **flags: Flag) -> Check:
    """Compiles and verifies an algorithm. Raises `AlgorithmError` if it is wrong."""
    return cast(Check, _run("check", algorithm, **flags))


def compile(algorithm: Subject, /, emit: str = "schedule", **flags: Flag) -> str:
    """Returns an algorithm's schedule as text, or the form that `emit` names, such as "ptx"."""
    with _temporary("compiled") as output:
        _run("compile", algorithm, emit=emit, output=output, **flags)
        return output.read_text(encoding="utf-8")


@overload
def simulate(  # type: ignore[overload-overlap]
    algorithm: Subject, /, size: int | str, **flags: Flag
) -> Simulation: ...
@overload
def simulate(
    algorithm: Subject, /, size: Sequence[int | str], **flags: Flag
) -> list[Simulation]: ...
def simulate(
    algorithm: Subject, /, size: int | str | Sequence[int | str], **flags: Flag
) -> Simulation | list[Simulation]:
    """Predicts the time of a call. A size is a number of bytes, or a text such as "1GiB".

    For a list of sizes, the result is a list too.
    """
    result = _run("sim", algorithm, size=size, **flags)
    is_list = isinstance(size, Sequence) and not isinstance(size, str)
    return cast(Simulation | list[Simulation], result.get("rows", [result] if is_list else result))


def explain(collective: Subject, /, **flags: Flag) -> Explanation:
    """Says how a call would be run. `with_` lists further algorithms to consider."""
    return cast(Explanation, _run("explain", collective, **flags))


def synthesise(collective: Subject, /, topology: Subject, **flags: Flag) -> Synthesis:
    """Finds an algorithm for a topology, and returns it with its program's text."""
    with _temporary("synthesised.coll") as output:
        result = _run("synth", collective, topology=topology, output=output, **flags)
        if not output.exists():
            raise UsageError(f"no algorithm was found: the outcome is `{result['outcome']}`")
        program = output.read_text(encoding="utf-8")
    algorithm = parse(program, output.name)
    return cast(Synthesis, {**result, "program": program, "algorithm": algorithm})


@dataclass(frozen=True)
class Report:
    """An interactive page. A notebook shows it when it is the value of a cell."""

    html: str = field(repr=False)
    error: str | None
    """What is wrong with the algorithm, if anything is."""

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        return (
            '<iframe title="Hocket report" sandbox="allow-scripts allow-forms" '
            f'style="width: 100%; height: 900px; border: 0" srcdoc="{html.escape(self.html)}">'
            "</iframe>"
        )


def report(algorithm: Subject, /, **flags: Flag) -> Report:
    """Draws an algorithm's schedule. The page of a wrong program opens on the wrong chunk."""
    with _temporary("report.html") as output:
        error = None
        try:
            _run("report", algorithm, output=output, **flags)
        except AlgorithmError as wrong:
            if not output.exists():
                raise
            error = str(wrong)
        return Report(output.read_text(encoding="utf-8"), error)
