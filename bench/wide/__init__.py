"""The parts of bench/everything.py. Each yields `Row`s."""

from typing import NamedTuple


class Row(NamedTuple):
    case: str
    peer_ms: float
    own_ms: float
    label: str

    @property
    def gain(self) -> float:
        return self.peer_ms / self.own_ms
