"""A run's results, and their JSON and CSV files."""

import csv
import dataclasses
import datetime
import json
import statistics
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gpucomm.cli.bench.measure import Method, Row
from gpucomm.cli.bench.plan import Ranks
from gpucomm.cli.versions import versions

_JSON_VERSION = 1


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


@dataclass
class Report:
    ranks: Ranks
    method: Method
    rows: list[Row] = field(default_factory=list)
    is_complete: bool = False
    start_time: str = field(default_factory=_now)

    @property
    def wrong(self) -> int:
        return sum(row.wrong for row in self.rows)

    @property
    def average_bus_bandwidth(self) -> float | None:
        parts = [part for row in self.rows for part in (row.out_of_place, row.in_place) if part]
        return statistics.mean(part.bus_bw for part in parts) if parts else None

    def device_names(self) -> list[str]:
        return [
            torch.cuda.get_device_name(rank) if rank.type == "cuda" else "CPU"
            for rank in self.ranks
        ]

    def write_json(self, path: Path) -> None:
        devices = [
            {"rank": i, "device": str(self.ranks[i]), "name": name}
            for i, name in enumerate(self.device_names())
        ]
        document = {
            "version": _JSON_VERSION,
            "start_time": self.start_time,
            "end_time": _now(),
            "complete": self.is_complete,
            "versions": versions(),
            "config": {"devices": devices, **dataclasses.asdict(self.method)},
            "results": [dataclasses.asdict(row) for row in self.rows],
            "out_of_bounds": self.wrong if self.method.checks else None,
            "average_bus_bandwidth": self.average_bus_bandwidth,
        }
        path.write_text(json.dumps(document, indent=2) + "\n")

    def write_csv(self, path: Path) -> None:
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(_flatten(Row, None))
            writer.writerows(_flatten(Row, row).values() for row in self.rows)


def _flatten(kind: Any, record: object, prefix: str = "") -> dict[str, object]:
    """Goes by the types of the fields, so that an absent part still has its columns."""
    cells: dict[str, object] = {}
    for member in dataclasses.fields(kind):
        inner = (typing.get_args(member.type) or [member.type])[0]
        value = getattr(record, member.name, None)
        if dataclasses.is_dataclass(inner):
            cells |= _flatten(inner, value, f"{member.name}_")
        else:
            cells[prefix + member.name] = value
    return cells
