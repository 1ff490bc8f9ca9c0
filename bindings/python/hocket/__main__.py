"""Starts the `hocket` command."""

import os
import sys
from typing import NoReturn

from ._engine import BINARIES


def main() -> NoReturn:
    # The command starts further copies of its own executable, so it must not run inside Python.
    os.execv(BINARIES / "hocket", ["hocket", *sys.argv[1:]])


if __name__ == "__main__":
    main()
