"""Capturing CUDA graphs, and leaving the process sound when that fails."""

import contextlib
import contextvars
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import torch

from gpucomm import _C
from gpucomm.parallel.replicas import collector_paused

T = TypeVar("T")

# PyTorch allows one capture at a time in a process.
_capturing = threading.Lock()
_NOT_THE_MODEL = (
    f"{Path(torch.__file__).parent}/",
    f"{Path(__file__).parents[2]}/",
    Future.result.__code__.co_filename,
    contextlib.__file__,
)


class UncapturableError(Exception):
    """The message says what a graph would get wrong."""


def cause_of(error: Exception) -> str:
    """Why a capture failed, with the last line of the model that ran."""
    if isinstance(error, UncapturableError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_MODEL)]
    place = f" at {own[-1].filename}:{own[-1].lineno} (`{own[-1].line}`)" if own else ""
    first_line = str(error).partition("\n")[0]
    return f"the capture failed{place}: {first_line}"


class Studio:
    """The thread and the streams on which one wrapper warms up and captures.

    cuBLAS and cuDNN keep handles and plans for each thread and stream, and cannot make them during
    a capture. So a capture that backward asks for must run where the warm-up did.
    """

    def __init__(self, devices: list[torch.device]) -> None:
        self._devices = devices
        self._workers = _C.Workers()
        self._streams = {device: torch.cuda.Stream(device) for device in dict.fromkeys(devices)}
        # Only one forward is in flight at a time, so a rank's graphs can share memory. Forward's
        # and backward's are kept apart, as the allocator does not know of borrowed activations.
        self._sharers: dict[tuple[int, str], weakref.WeakSet[torch.cuda.CUDAGraph]] = {}

    def run(self, job: Callable[[], T]) -> T:
        outcome: Future[T] = Future()

        def run_alone() -> None:
            try:
                # A collection could destroy an old graph, which a capture forbids.
                with (
                    _capturing,
                    collector_paused(),
                    torch.cuda.device(self._devices[0]),
                    torch.autograd.set_multithreading_enabled(False),
                ):
                    outcome.set_result(job())
            except BaseException as error:
                outcome.set_exception(error)

        context = contextvars.copy_context()
        task = self._workers.start(lambda: context.run(run_alone), self._devices)
        try:
            task.wait()
            return outcome.result()
        finally:
            task.wait()  # Ctrl-C must not leave a capture open
            outcome = Future()  # an error's traceback leads back here

    @contextlib.contextmanager
    def on_stream(self, rank: int) -> Iterator[None]:
        """Run a block on the rank's capture stream, in order with its current one."""
        device = self._devices[rank]
        current, own = torch.cuda.current_stream(device), self._streams[device]
        _C.order_after(current, [own])
        try:
            with torch.cuda.device(device), torch.cuda.stream(own):
                yield
        finally:
            _C.order_after(own, [current])

    def capture(
        self, rank: int, direction: str, work: Callable[[], T]
    ) -> tuple[torch.cuda.CUDAGraph, T]:
        """Capture `work`, inside `on_stream`."""
        sharers = self._sharers.pop((rank, direction), weakref.WeakSet())
        sharer = next(iter(sharers), None)
        pool = torch.cuda.graph_pool_handle() if sharer is None else sharer.pool()
        # Destroying any graph frees its stream's cuBLAS workspace, under all graphs that use it. So
        # that is done first, and each graph takes a workspace from its own pool.
        _capture_nothing()
        graph = _begin(pool)
        try:
            result = work()
        except BaseException:
            with contextlib.suppress(RuntimeError):
                _end(graph, pool)
            raise
        _end(graph, pool)
        sharers.add(graph)
        self._sharers[rank, direction] = sharers  # a pool that saw a failure is not used again
        return graph, result


def _begin(pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # The generator's tensors outlive this graph. Other threads, such as a DataLoader's, may go on.
    with torch.inference_mode(False):
        graph.capture_begin(pool, capture_error_mode="thread_local")
    return graph


def _end(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        _end_even_if_empty(graph)
    except RuntimeError:
        # The allocator and the generator may still take the capture to be under way.
        graph.reset()
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        _capture_nothing()
        raise


def _capture_nothing() -> None:
    _end_even_if_empty(_begin(None))


def _end_even_if_empty(graph: torch.cuda.CUDAGraph) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        graph.capture_end()
