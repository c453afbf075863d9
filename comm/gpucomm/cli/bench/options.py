"""The flags, which are those of nccl-tests where they apply. Reading them needs no torch."""

import argparse
import functools
import importlib.util
import math
from pathlib import Path

from gpucomm.cli import UsageError, values

COLLECTIVES = (
    "broadcast",
    "scatter",
    "gather",
    "reduce_add",
    "all_reduce",
    "all_gather_into_tensor",
    "reduce_scatter",
    "all_to_all_single",
    "broadcast_coalesced",
    "reduce_add_coalesced",
    "broadcast_from_host",
    "scatter_from_host",
    "gather_to_host",
    "reduce_add_to_host",
    "data_parallel",
    "data_parallel_graphs",
)
_COLLECTIVE_ALIASES = {
    "reduce": "reduce_add",
    "all_gather": "all_gather_into_tensor",
    "all_to_all": "all_to_all_single",
    "step": "data_parallel",
}
DTYPES = ("float32", "float16", "bfloat16", "float64", "int8", "uint8", "int32", "int64")
NCCL_DTYPE_NAMES = {"float32": "float", "float16": "half", "float64": "double"}
_DTYPE_ALIASES = {alias: name for name, alias in NCCL_DTYPE_NAMES.items()} | {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "int": "int32",
    "long": "int64",
}
OPS = ("sum", "mean", "prod", "min", "max")
MOST_RANKS = 64
_MOST_SIZES = 10_000
_SMALLEST, _LARGEST = 1 << 10, 32 << 20
_OVERVIEW_SIZES = [1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20]
_PLOT_FORMATS = (".png", ".svg", ".pdf")


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [COLLECTIVE ...] [OPTIONS]"
    parser.epilog = "Example: gpucomm bench all_reduce -b 8 -e 128M -f 2 --compare"
    parser.add_argument(
        "collectives",
        nargs="*",
        type=values.names(COLLECTIVES, _COLLECTIVE_ALIASES),
        metavar="COLLECTIVE",
        help=f"any of {', '.join(COLLECTIVES)} (default: a quick look at all)",
    )
    _add_sizes(parser.add_argument_group("sizes, such as 8, 1k, 64M or 1GiB"))
    _add_calls(parser.add_argument_group("calls"))
    _add_output(parser.add_argument_group("output"))


def _add_sizes(group: argparse._ArgumentGroup) -> None:
    add_size = functools.partial(group.add_argument, type=values.size, metavar="SIZE")
    add_size("-b", "--minbytes", "--min-bytes", help="the smallest (default: 1K)")
    add_size("-e", "--maxbytes", "--max-bytes", help="the largest (default: 32M)")
    add_size("-i", "--stepbytes", "--step-bytes", help="added from one to the next")
    group.add_argument(
        "-f",
        "--stepfactor",
        "--step-factor",
        type=_factor,
        metavar="FACTOR",
        help="from one to the next (default: 2)",
    )


def _add_calls(group: argparse._ArgumentGroup) -> None:
    def add_count(*flags: str, least: int, most: int, default: int | None, help: str) -> None:
        parse = values.integer(least, most)
        group.add_argument(*flags, type=parse, default=default, metavar="N", help=help)

    add_count(
        *("-g", "--ngpus", "--gpus"),
        least=1,
        most=MOST_RANKS,
        default=None,
        help="use the first N GPUs (default: all), or N CPU ranks where there is no GPU",
    )
    group.add_argument("--devices", metavar="LIST", help="the ranks, such as 0,2 or 0,0 or cpu,cpu")
    add_count(
        *("-n", "--iters"),
        least=1,
        most=10**6,
        default=None,
        help="calls for each timing (default: 3 to 200, fewer for slow calls)",
    )
    add_count(
        *("-w", "--warmup_iters", "--warmup-iters"),
        least=0,
        most=10**6,
        default=1,
        help="calls before timing (default: 1)",
    )
    add_count(
        *("-c", "--check"),
        least=0,
        most=10**6,
        default=1,
        help="calls whose values are checked (default: 1)",
    )
    group.add_argument(
        *("-d", "--datatype", "--dtype"),
        type=values.names(DTYPES, _DTYPE_ALIASES),
        default="float",
        metavar="TYPE",
        help="float (default), half, bfloat16, double, int8, uint8, int32, int64 or all",
    )
    group.add_argument(
        *("-o", "--op"),
        type=values.names(OPS, {"avg": "mean"}),
        default="sum",
        help="sum (default), mean or avg, prod, min, max or all",
    )
    group.add_argument("-r", "--root", type=_root, default=0, help="a rank (default: 0) or all")


def _add_output(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--compare", action="store_true", help="time PyTorch's own path as well")
    add_file = functools.partial(group.add_argument, type=values.writable_path, metavar="FILE")
    add_file("-J", "--json", help="write the results as JSON")
    add_file("--csv", help="write the results as CSV")
    add_file("--plot", type=_plot_path, help=f"draw them, as {', '.join(_PLOT_FORMATS)}")


def check(options: argparse.Namespace) -> None:
    """Refuse flags that contradict each other."""
    if options.ngpus and options.devices is not None:
        raise UsageError("-g and --devices both choose the ranks; give only one")
    if options.stepbytes and options.stepfactor:
        raise UsageError("-i and -f both choose the next size; give only one")
    files = [path.resolve() for path in (options.json, options.csv, options.plot) if path]
    if len(set(files)) < len(files):
        raise UsageError("--json, --csv and --plot must name different files")


def is_overview(options: argparse.Namespace) -> bool:
    """With no collective or size named, sizes go only as far as is quick and fits."""
    sweep = (options.minbytes, options.maxbytes, options.stepbytes, options.stepfactor)
    return not options.collectives and not any(sweep)


def sizes(options: argparse.Namespace) -> list[int]:
    if is_overview(options):
        return _OVERVIEW_SIZES
    smallest = options.minbytes or min(_SMALLEST, options.maxbytes or _SMALLEST)
    largest = options.maxbytes or max(_LARGEST, smallest)
    if smallest > largest:
        raise UsageError(
            f"-b is {values.format_size(smallest)}, but must not exceed -e, "
            f"which is {values.format_size(largest)}"
        )
    factor = options.stepfactor or 2
    result: list[int] = []
    size = smallest
    while size <= largest:
        if len(result) == _MOST_SIZES:
            raise UsageError(f"there are over {_MOST_SIZES:,} sizes; take larger steps (-i or -f)")
        result.append(size)
        size = size + options.stepbytes if options.stepbytes else math.ceil(size * factor)
    return result


def _factor(text: str) -> float:
    try:
        factor = float(text)
    except ValueError:
        factor = math.nan
    if not 1 < factor <= 2**40:
        raise argparse.ArgumentTypeError(f"{text!r} must be a number above 1, and up to 2^40")
    return factor


def _root(text: str) -> int | None:
    return None if text.strip().lower() == "all" else values.integer(0, MOST_RANKS - 1)(text)


def _plot_path(text: str) -> Path:
    if not text.lower().endswith(_PLOT_FORMATS):
        raise argparse.ArgumentTypeError(f"{text!r} must end in {' or '.join(_PLOT_FORMATS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("drawing needs matplotlib: pip install matplotlib")
    return values.writable_path(text)
