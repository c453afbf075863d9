"""Deciding, for each call, whether to run it eagerly, capture it or replay it."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpucomm import _C
from gpucomm.parallel.accumulation import Accumulation
from gpucomm.parallel.graphs.capture import Studio, UncapturableError, cause_of
from gpucomm.parallel.graphs.history import History
from gpucomm.parallel.graphs.mirror import Mirror, places_of
from gpucomm.parallel.graphs.recording import Recording
from gpucomm.parallel.graphs.signature import attribute_prints, is_observed, signature_of
from gpucomm.parallel.graphs.trees import Tree

MAX_GRAPHS = 8


class Call(NamedTuple):
    model: nn.Module  # the one that the user wrapped
    module: nn.Module  # the model, or the model with a loss
    arguments: Sequence[Any]  # each rank's (args, kwargs)
    accumulation: Accumulation | None
    eagerly: Callable[[], Any]
    join: Callable[[list[Any]], Any]  # of the ranks' outputs


@dataclass
class _Entry:
    recording: Recording
    identities: list[Any]
    replays: int = 0


class GraphCache:
    def __init__(self, devices: list[torch.device]) -> None:
        self.devices = devices
        self.history = History()
        self._studio = Studio(devices)
        self._in_use = threading.Lock()
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # the last used comes last
        self._streams: list[torch.cuda.Stream] = []
        self._flight: Callable[[], object] = lambda: None

    def run(self, call: Call) -> Any:
        if is_observed() or not self._in_use.acquire(blocking=False):
            return call.eagerly()
        try:
            if self._flight():
                self.history.note_eager("an earlier output still awaits its backward")
                return call.eagerly()
            return self._run(call, [Tree(arguments) for arguments in call.arguments])
        finally:
            self._in_use.release()

    def release(self) -> None:
        with self._in_use:
            self._entries.clear()
        torch.cuda.empty_cache()

    def _run(self, call: Call, inputs: list[Tree]) -> Any:
        signature, identities = signature_of(call.module, inputs)
        key = hash(signature)
        self._follow_streams()
        if signature not in self._entries:
            displaced = hash(next(iter(self._entries))) if self._is_full else None
            if key in self.history.failed:
                return self._run_eagerly(call)
            if not self.history.is_worth_capturing(key, displaced):
                return self._try_eagerly(call, inputs, signature)
            if cause := self._capture(call, inputs, signature, identities):
                output = self._run_eagerly(call)  # if this fails too, the capture is not at fault
                self.history.failed.append(key)
                self.history.warn(cause)
                return output
        self._entries.move_to_end(signature)
        self.history.note_replay(key)
        entry = self._entries[signature]
        entry.replays += 1
        outputs, self._flight = entry.recording.replay(inputs, call.accumulation)
        return call.join(outputs)

    def _run_eagerly(self, call: Call) -> Any:
        """An eager step cannot use the graphs' memory, so on a full GPU they make way for it."""
        for device in set(self.devices) if self._entries else ():
            needed = max(entry.recording.bytes_taken for entry in self._entries.values())
            if torch.cuda.mem_get_info(device)[0] < needed:
                self._drop(list(self._entries))
                torch.cuda.empty_cache()
                break
        return call.eagerly()

    def _try_eagerly(self, call: Call, inputs: list[Tree], signature: bytes) -> Any:
        """Also finds out whether the call changes state that a replay would not."""
        before = attribute_prints(call.model) if self.history.is_last_change_allowed else None
        output = self._run_eagerly(call)
        if signature_of(call.module, inputs)[0] == signature:
            self.history.note_trial(hash(signature))
            return output
        self.history.note_change()
        if before is not None:
            changed = attribute_prints(call.model).items() - before.items()
            where = f"module.{min(changed)[0]}" if changed else "a global or an argument"
            self.history.warn(f"each call changes Python state, in {where}")
        return output

    def _capture(
        self, call: Call, inputs: list[Tree], signature: bytes, identities: list[Any]
    ) -> str | None:
        """Add the signature's entry, or return why it can have none."""
        mirror_of = functools.partial(self._mirror_of, call.model)
        try:
            recording = self._studio.run(
                lambda: Recording(self._studio, call.module, inputs, self.devices, mirror_of)
            )
            if signature_of(call.module, inputs)[0] != signature:
                raise UncapturableError("backward changes Python state")
        except Exception as error:
            return cause_of(error)
        if self._is_full:
            self._drop([next(iter(self._entries))])
        self._entries[signature] = _Entry(recording, identities)
        return None

    def _mirror_of(self, model: nn.Module, masters: list[Tensor]) -> Mirror:
        present = set(places_of([*model.parameters(), *model.buffers()]))
        mirrors = {signature: entry.recording.mirror for signature, entry in self._entries.items()}
        self._drop([key for key, mirror in mirrors.items() if not present <= set(mirror.places)])
        places = places_of(masters)
        found = next((mirror for mirror in mirrors.values() if mirror.places == places), None)
        mirrors.clear()  # an outdated one is a whole model on every rank
        return found or Mirror(masters, self.devices)

    def _drop(self, signatures: list[bytes]) -> None:
        for signature in signatures:
            self.history.note_drop(self._entries.pop(signature).replays)

    @property
    def _is_full(self) -> bool:
        return len(self._entries) == MAX_GRAPHS

    def _follow_streams(self) -> None:
        """The graphs' memory may still be in use on the streams of the last call."""
        streams = [torch.cuda.current_stream(device) for device in self.devices]
        if streams != self._streams:
            for last, current in zip(self._streams, streams, strict=False):
                _C.order_after(last, [current])
            self._streams = streams
