"""Deciding, for each call, whether to run it eagerly, capture it or replay it."""

import functools
import threading
import traceback
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from gpucomm import _C
from gpucomm.parallel.graphs.capture import Studio, UncapturableError
from gpucomm.parallel.graphs.mirror import Mirror, places_of
from gpucomm.parallel.graphs.recording import Recording
from gpucomm.parallel.graphs.signature import is_observed, signature_of
from gpucomm.parallel.graphs.trees import Tree

T = TypeVar("T")

MAX_GRAPHS = 8
# A signature is captured when it comes again within this many calls.
_REMEMBERED_CALLS = 64
# After this many eager calls in a row, the user is told why.
_PATIENCE = 32
# Only the first call or two may fill a model's caches.
_MAX_CHANGING_CALLS = 3
_LIBRARIES = (
    str(Path(torch.__file__).parent),
    str(Path(__file__).parents[2]),
    str(Path(threading.__file__).with_name("concurrent")),
)


class _Entry(NamedTuple):
    recording: Recording
    identities: list[Any]


class GraphCache:
    def __init__(self, devices: list[torch.device]) -> None:
        self.devices = devices
        self._studio = Studio(devices)
        self._in_use = threading.Lock()
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # the last used comes last
        self._recent: deque[int] = deque(maxlen=_REMEMBERED_CALLS)
        self._failed: deque[int] = deque(maxlen=_REMEMBERED_CALLS)
        self._warned: set[str] = set()
        self._eager_calls = self._changing_calls = 0
        self._streams: list[torch.cuda.Stream] = []
        self._flight: Callable[[], object] = lambda: None

    def run(
        self,
        module: nn.Module,
        calls: Sequence[Any],
        eagerly: Callable[[], T],
        join: Callable[[list[Any]], T],
    ) -> T:
        """Return `join` of each rank's output on its (args, kwargs), or else `eagerly()`."""
        if is_observed() or not self._in_use.acquire(blocking=False):
            return eagerly()
        try:
            if self._flight():
                self._note_eager("an earlier output still awaits its backward")
                return eagerly()
            return self._run(module, [Tree(call) for call in calls], eagerly, join)
        finally:
            self._in_use.release()

    def _run(
        self,
        module: nn.Module,
        inputs: list[Tree],
        eagerly: Callable[[], T],
        join: Callable[[list[Any]], T],
    ) -> T:
        signature, identities = signature_of(module, inputs)
        key = hash(signature)
        if key in self._failed:
            return eagerly()
        self._follow_streams()
        if signature not in self._entries and self._is_worth_capturing(key):
            try:
                self._add(signature, _Entry(self._record(module, inputs), identities))
            except Exception as error:
                cause = _cause_of(error)
            else:
                cause = ""
            if cause:
                output = eagerly()  # if this fails too, the fault is not the capture's
                self._failed.append(key)
                self.warn(cause)
                return output
        if signature in self._entries:
            self._entries.move_to_end(signature)
            self._recent.append(key)
            self._eager_calls = 0
            outputs, self._flight = self._entries[signature].recording.replay(inputs)
            return join(outputs)
        output = eagerly()
        self._note_trial(key, has_changed=signature_of(module, inputs)[0] != signature)
        return output

    def _is_worth_capturing(self, key: int) -> bool:
        """A capture costs several steps, so it pushes another out only for a frequent signature."""
        if len(self._entries) < MAX_GRAPHS:
            return key in self._recent
        return list(self._recent)[-MAX_GRAPHS:].count(key) >= 3

    def _record(self, module: nn.Module, inputs: list[Tree]) -> Recording:
        return self._studio.run(
            functools.partial(Recording, self._studio, module, inputs, self.devices, self._mirror)
        )

    def _mirror(self, masters: list[Tensor]) -> Mirror:
        places = places_of(masters)
        for entry in self._entries.values():
            if entry.recording.mirror.places == places:
                return entry.recording.mirror
        mirror = Mirror(masters, self.devices)
        for signature, entry in list(self._entries.items()):
            if entry.recording.mirror.is_outdated_by(mirror):
                del self._entries[signature]
        return mirror

    def _add(self, signature: bytes, entry: _Entry) -> None:
        self._entries[signature] = entry
        if len(self._entries) > MAX_GRAPHS:
            self._entries.popitem(last=False)

    def _follow_streams(self) -> None:
        """The graphs' memory may still be in use on the streams of the last call."""
        streams = [torch.cuda.current_stream(device) for device in self.devices]
        if streams != self._streams:
            for last, current in zip(self._streams, streams, strict=False):
                _C.order_after(last, [current])
            self._streams = streams

    def _note_trial(self, key: int, *, has_changed: bool) -> None:
        if not has_changed:
            self._changing_calls = 0
            self._recent.append(key)
            self._note_eager("shapes, arguments or attributes differ from call to call")
            return
        self._changing_calls += 1
        if self._changing_calls == _MAX_CHANGING_CALLS:
            self.warn("forward or a hook changes Python state, such as a counter or a list")

    def _note_eager(self, cause: str) -> None:
        self._eager_calls += 1
        if self._eager_calls == _PATIENCE:
            self.warn(cause)

    def warn(self, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(f"gpucomm.DataParallel runs without graphs: {cause}", stacklevel=1)

    def release(self) -> None:
        with self._in_use:
            self._entries.clear()
            self._recent.clear()
            self._failed.clear()
        torch.cuda.empty_cache()


def _cause_of(error: Exception) -> str:
    if isinstance(error, UncapturableError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    place = f" at {own[-1].filename}:{own[-1].lineno} (`{own[-1].line}`)" if own else ""
    first_line = str(error).partition("\n")[0]
    return f"the capture failed{place}: {first_line}"
