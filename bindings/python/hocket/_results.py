"""The types of the results, which are plain dictionaries. Each has the fields that the command
prints with `--json`, and the main ones are listed here."""

from typing import Any, TypedDict

from ._algorithm import Algorithm


class Check(TypedDict):
    """The costs of a verified schedule."""

    algorithm: str
    collective: str
    ranks: int
    steps: int
    moves: int
    waits: int
    scratch_chunks: int
    traffic: float
    messages: int


class Simulation(TypedDict):
    """The predicted time of one call."""

    algorithm: str
    machine: str
    ranks: int
    bytes: int
    time_us: float
    algbw_gbps: float
    busbw_gbps: float
    bound_us: float | None
    blocks: int
    tiles: int
    bottleneck: str
    bottleneck_busy: float
    busiest_link: str | None
    busiest_link_busy: float | None


class Candidate(TypedDict):
    """One way to run a call, and what the selection made of it."""

    algorithm: str
    protocol: str
    direction: str | None
    is_pipelined: bool
    verdict: str
    why: str
    time_us: float | None
    launch: dict[str, Any] | None


class Explanation(TypedDict):
    """How a call would be run, and why."""

    bytes: int
    ranks: int
    chosen: Candidate
    candidates: list[Candidate]
    stored: str | None
    is_precompiled: bool


class Synthesis(TypedDict):
    """An algorithm that has been found for a topology."""

    algorithm: Algorithm
    program: str
    method: str
    bound_gbps: float | None
    of_bound: float | None
