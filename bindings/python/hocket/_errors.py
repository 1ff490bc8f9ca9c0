"""The exceptions."""


class Error(Exception):
    """Anything that Hocket refuses or fails to do. The message keeps its carets."""

    __module__ = "hocket"


class UsageError(Error, ValueError):
    """A request is invalid, or a program cannot be read. Nothing was done."""

    __module__ = "hocket"


class AlgorithmError(Error):
    """An algorithm is wrong. Nothing was done."""

    __module__ = "hocket"


class CommunicatorError(Error):
    """A rank has failed, or the ranks have made different calls. All later calls fail too."""

    __module__ = "hocket"


class OutOfMemoryError(Error, MemoryError):
    """There is not enough memory on the host or on the GPU."""

    __module__ = "hocket"
