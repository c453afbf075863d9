"""Parses the command line, runs the command and turns its end into an exit status."""

import argparse
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from gpucomm.cli import UsageError, values
from gpucomm.cli.bench import options as bench_options

FAILED = 1
MISUSED = 2
INTERRUPTED = 128 + signal.SIGINT


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        print("gpucomm", values.own_version())
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gpucomm", description="Measure and diagnose this machine's GPUs.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=f"{summary}.")
        command.set_defaults(module=f"gpucomm.cli.{module}")
        return command

    bench_options.add_to(add("bench", "bench.command", "Time and check the collectives"))
    topo = add("topo", "topo", "Show the GPUs and what joins them")
    topo.add_argument("--measure", action="store_true", help="time copies between each pair")
    topo.add_argument(
        "--json",
        nargs="?",
        const=sys.stdout,
        type=values.writable_path,
        metavar="FILE",
        help="write JSON to FILE, or print it in place of the tables",
    )
    add("doctor", "doctor", "Check every route, and say what to change")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = build_parser()
    try:
        options = parser.parse_args(arguments)
        if "module" not in options:
            parser.print_help()
            return 0
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = importlib.import_module(options.module).run(options)
        sys.stdout.flush()
        return status
    except UsageError as error:
        return _fail(error, MISUSED)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)
    except BrokenPipeError:
        # Python would otherwise fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (RuntimeError, ImportError, OSError) as error:
        return _fail(error, FAILED)


def _fail(message: object, status: int) -> int:
    print(f"gpucomm: {values.plain(message)}", file=sys.stderr)
    return status


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"gpucomm: warning: {values.plain(message)}", file=sys.stderr)
