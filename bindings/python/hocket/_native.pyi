from collections.abc import Sequence
from os import PathLike
from typing import final

__all__ = ["Engine", "Exported", "read_capsule"]

@final
class Engine:
    def __new__(cls, path: str | PathLike[str]) -> Engine: ...
    def request(self, /, request: str) -> str: ...
    def run(
        self,
        /,
        communicator: int,
        subject: str,
        operator: str,
        root: int,
        input: tuple[int, int, int, str],
        output: tuple[int, int, int, str],
        stream: int,
        row: int,
        names: Sequence[tuple[str, object]],
    ) -> str | None: ...

@final
class Exported:
    @property
    def address(self) -> int: ...
    @property
    def data_type(self) -> tuple[int, int, int]: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def is_contiguous(self) -> bool: ...
    @property
    def is_writable(self) -> bool: ...

def read_capsule(capsule: object) -> Exported: ...
