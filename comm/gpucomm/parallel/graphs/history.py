"""Which signatures are worth a capture, and when to tell the user that none is."""

import warnings
from collections import deque

# A signature is captured when it comes again within this many calls.
_REMEMBERED_CALLS = 64
# After this many eager calls in a row, the user is told why.
_PATIENCE = 32
# Only the first call or two may fill a model's caches.
_MAX_CHANGING_CALLS = 3
# A capture costs about this many steps.
_REPLAYS_TO_REPAY = 4
# After each so many captures that did not repay, a signature must come once more.
_TOLERATED_LOSSES = 8

_NEVER_REPEATS = "shapes, arguments or attributes differ from call to call"


class History:
    """A `key` is a signature's hash."""

    def __init__(self) -> None:
        self.failed: deque[int] = deque(maxlen=_REMEMBERED_CALLS)
        self._recent: deque[int] = deque(maxlen=_REMEMBERED_CALLS)
        self._warned: set[str] = set()
        self._eager_calls = self._changing_calls = self._losses = 0

    def is_worth_capturing(self, key: int, displaced: int | None) -> bool:
        """To displace another signature, it must have come often since that one last did."""
        sightings = 0
        for earlier in reversed(self._recent):
            if earlier == displaced:
                break
            sightings += earlier == key
        return sightings >= (1 if displaced is None else 3) + self._losses // _TOLERATED_LOSSES

    def note_replay(self, key: int) -> None:
        self._recent.append(key)
        self._eager_calls = 0

    def note_drop(self, replays: int) -> None:
        if replays < _REPLAYS_TO_REPAY:
            self._losses += 1
            if self._losses == 2 * _TOLERATED_LOSSES:
                self.warn(_NEVER_REPEATS)

    def note_trial(self, key: int) -> None:
        """An eager call that left its signature as it was."""
        self._changing_calls = 0
        self._recent.append(key)
        self.note_eager(_NEVER_REPEATS)

    def note_change(self) -> None:
        self._changing_calls += 1

    @property
    def is_last_change_allowed(self) -> bool:
        return self._changing_calls == _MAX_CHANGING_CALLS - 1

    def note_eager(self, cause: str) -> None:
        self._eager_calls += 1
        if self._eager_calls == _PATIENCE:
            self.warn(cause)

    def warn(self, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(f"gpucomm.DataParallel runs without graphs: {cause}", stacklevel=1)
