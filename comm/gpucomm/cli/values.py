"""Reads values as people type them, and writes them as people read them."""

import difflib
import itertools
import os
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path

_PREFIXES = ["", "K", "M", "G", "T"]


def size(text: str) -> int:
    """Every suffix is binary, as in nccl-tests: 1k, 1KB and 1 KiB are all 1024 bytes."""
    pattern = r"([0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20}) *(?:([KMGT])I?)?(?:B|BYTES?)?"
    match = re.fullmatch(pattern, " ".join(text.upper().split()))
    amount = Decimal(match[1]) * 1024 ** _PREFIXES.index(match[2] or "") if match else 0
    if amount < 1:
        raise ArgumentTypeError(
            f"{text!r} must be a size of at least one byte, such as 8, 1k, 64M or 1.5GiB"
        )
    return int(amount)


def format_size(amount: float) -> str:
    power = min((max(int(amount), 1).bit_length() - 1) // 10, len(_PREFIXES) - 1)
    return f"{amount / 1024**power:.4g} {_PREFIXES[power]}{'iB' if power else 'B'}"


def integer(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text.strip()) or not least <= int(text) <= most:
            raise ArgumentTypeError(f"{text!r} must be a whole number from {least} to {most:,}")
        return int(text)

    return parse


def names(known: Sequence[str], aliases: Mapping[str, str]) -> Callable[[str], list[str]]:
    """A parser of "all" or of names between commas. It ignores case, dashes and underscores."""

    def key_of(name: str) -> str:
        return re.sub(r"^torch\.|[-_]perf$|[-_\s]", "", name.strip().lower())

    meanings = {key_of(name): [name] for name in known} | {"all": list(known)}
    meanings |= {key_of(alias): [name] for alias, name in aliases.items()}

    def look_up(word: str) -> list[str]:
        if key_of(word) in meanings:
            return meanings[key_of(word)]
        close = difflib.get_close_matches(key_of(word), meanings.keys() - {"all"}, 1, 0.7)
        if close:
            raise ArgumentTypeError(f"{word!r} is unknown; did you mean {meanings[close[0]][0]}?")
        raise ArgumentTypeError(f"{word!r} must be one of {', '.join(known)} or all")

    def parse(text: str) -> list[str]:
        return [name for word in text.strip(", ").split(",") for name in look_up(word)]

    return parse


def writable_path(text: str) -> Path:
    """Tries the path without changing what is there, so that no run ends unable to save."""
    path = Path(os.path.expanduser(text))
    if text == "-":
        raise ArgumentTypeError("'-' must be the name of a file")
    try:
        is_new = not os.path.lexists(path)
        if not path.is_fifo():  # closing one would end its reader's input
            path.open("a").close()
        if is_new:
            path.unlink()
    except OSError as error:
        raise ArgumentTypeError(f"cannot write {text!r}: {error.strerror}") from None
    return path


def format_ranges(numbers: Iterable[int]) -> str:
    """Gives "0-3,8" for 0, 1, 2, 3 and 8."""
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def format_table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)


def plain(message: object) -> str:
    """An error or a warning without our prefix, and without PyTorch's note of the C++ line."""
    return re.sub(r"^gpucomm: | \(Triggered internally at .*", "", str(message).strip())


def own_version() -> str:
    import importlib.metadata  # which would double the time of --help

    try:
        return importlib.metadata.version("gpucomm")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"  # a checkout that is not installed
