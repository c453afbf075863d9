"""How many rows of a batch each replica gets."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from gpucomm import _C
from gpucomm._arguments import as_list


def as_weights(weights: Any, ranks: int) -> list[float]:
    checked = as_list(weights, "weights", _as_weight)
    if len(checked) != ranks:
        raise ValueError(
            f"gpucomm: weights is {checked}, but must have one entry for each of the {ranks} "
            "devices"
        )
    return checked


def shares_of(rows: int, ranks: int, weights: Sequence[float] | None) -> list[int]:
    """The rows of each replica that runs. Those are the first ranks, and at least one."""
    if rows == 0:
        return [0]
    if weights is None:
        return _C.chunk_sizes(rows, ranks)
    return by_weight(rows, weights[: min(rows, ranks)])


def by_weight(rows: int, weights: Sequence[float]) -> list[int]:
    """Shares as near to proportional as whole rows allow, with at least one row in each."""
    exact = [rows * weight / sum(weights) for weight in weights]
    shares = [max(1, math.floor(share)) for share in exact]
    ranks = range(len(shares))
    while sum(shares) < rows:
        shares[max(ranks, key=lambda rank: exact[rank] - shares[rank])] += 1
    while sum(shares) > rows:
        spare = (rank for rank in ranks if shares[rank] > 1)
        shares[min(spare, key=lambda rank: exact[rank] - shares[rank])] -= 1
    return shares


def _as_weight(value: Any, name: str) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"gpucomm: {name} is {value!r}, but must be a positive number")
    return float(value)
