"""Sends requests to the engine. `engine/src/requests.rs` lists them."""

import functools
import json
from pathlib import Path
from typing import Any

from ._errors import AlgorithmError, CommunicatorError, Error, OutOfMemoryError, UsageError
from ._native import Engine

BINARIES = Path(__file__).parent / "lib"

_ERRORS: dict[str, type[Error]] = {
    "Usage": UsageError,
    "Uncovered": UsageError,
    "Algorithm": AlgorithmError,
    "Poisoned": CommunicatorError,
    "OutOfMemory": OutOfMemoryError,
}


@functools.cache
def engine() -> Engine:
    return Engine(BINARIES / "libhocket_wheel.so")


def unwrap(answer: str) -> Any:
    """Returns the value in an answer, or raises the error in it."""
    result = json.loads(answer)
    for kind, message in result.get("Err", {}).items():
        raise _ERRORS.get(kind, Error)(message)
    return result["Ok"]


def request(kind: str, /, **fields: object) -> Any:
    return unwrap(engine().request(json.dumps({kind: fields})))
