"""Timing the host's part of a program that replays graphs."""

import contextlib
import ctypes
from collections.abc import Iterator


@contextlib.contextmanager
def replays_skipped() -> Iterator[None]:
    """Count the launches of graphs, on all threads, but run none of their work."""
    skip = ctypes.CDLL(None).cudasim_skip_replays
    skip(True)
    try:
        yield
    finally:
        skip(False)
