"""Run a Python script or module on simulated GPUs. It needs the CUDA 13 build of torch."""

import argparse
import os
import sys
from pathlib import Path

import cudasim_build

HERE = Path(__file__).resolve().parent


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        usage="%(prog)s [--devices N] [--no-p2p] [--broken-p2p] [--nvml NODE] "
        "(SCRIPT | -m MODULE) [ARGS]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument("--devices", type=int, default=4, metavar="N", help="default: 4")
    parser.add_argument("--no-p2p", action="store_true", help="no peer access between devices")
    parser.add_argument("--broken-p2p", action="store_true", help="peer transfers deliver zeros")
    parser.add_argument("--nvml", metavar="NODE", help="a simulated NVML, such as nvswitch")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.command:
        parser.error("give a script, or -m and a module")
    return options


def main() -> None:
    options = parse_options()
    try:
        runtime, kernels = cudasim_build.build()
        nvml = options.nvml and cudasim_build.build_nvml()
    except cudasim_build.BuildError as error:
        sys.exit(f"cudasim: {error}")
    environment = os.environ | {
        "LD_PRELOAD": str(runtime),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
        "CUDASIM_DEVICES": str(options.devices),
        "CUDASIM_P2P": str(int(not options.no_p2p)),
        "CUDASIM_BROKEN_P2P": str(int(options.broken_p2p)),
        "CUDASIM_KERNELS": str(kernels),
    }
    environment.pop("CUDA_VISIBLE_DEVICES", None)  # it was meant for the real GPUs
    if nvml:
        folders = filter(None, [str(nvml.parent), os.environ.get("LD_LIBRARY_PATH")])
        environment |= {"CUDASIM_NVML": options.nvml, "LD_LIBRARY_PATH": os.pathsep.join(folders)}
    # A library can be preloaded only into a new process image.
    start = f"from cudasim._start import main; main(is_module={options.is_module})"
    os.execve(sys.executable, [sys.executable, "-c", start, *options.command], environment)


if __name__ == "__main__":
    main()
