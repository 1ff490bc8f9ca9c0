"""Hocket compiles collective algorithms into verified schedules and kernels, and runs them.

`hocket.torch` runs them on PyTorch's tensors. The manual's page on Python describes both modules.
"""

from ._algorithm import Algorithm, load, parse
from ._commands import Report, check, compile, explain, report, simulate, synthesise
from ._communicator import Communicator, on_each_rank, unique_id
from ._errors import AlgorithmError, CommunicatorError, Error, OutOfMemoryError, UsageError
from ._results import Candidate, Check, Explanation, Simulation, Synthesis

__all__ = [
    "Algorithm",
    "AlgorithmError",
    "Candidate",
    "Check",
    "Communicator",
    "CommunicatorError",
    "Error",
    "Explanation",
    "OutOfMemoryError",
    "Report",
    "Simulation",
    "Synthesis",
    "UsageError",
    "check",
    "compile",
    "explain",
    "load",
    "on_each_rank",
    "parse",
    "report",
    "simulate",
    "synthesise",
    "unique_id",
]
