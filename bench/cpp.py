"""gpucomm::DataParallel beside libtorch's data_parallel, as a Markdown table. It needs CMake.

python tests/simulator/run.py --devices 8 bench/cpp.py
"""

import argparse
import subprocess
from pathlib import Path

import torch

import gpucomm
from measure import print_header, standing

HERE = Path(__file__).resolve().parent


def build() -> Path:
    folder = HERE.parent / "build" / "bench"
    options = [f"-Dgpucomm_DIR={gpucomm.cmake_prefix_path}", "-DCMAKE_BUILD_TYPE=Release"]
    for arguments in (
        ["-S", str(HERE / "cpp"), "-B", str(folder), *options],
        ["--build", str(folder)],
    ):
        subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
    return folder / "gpucomm_bench"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 8])
    parser.add_argument("--layers", type=int, default=150, help="each a Linear and a ReLU")
    parser.add_argument("--width", type=int, default=64)
    options = parser.parse_args()
    gpus = torch.cuda.device_count()
    if gpus == 0:
        parser.error("there is no GPU; run this on the simulator")
    program = build()
    print(f"All figures are {standing()}.\n")
    print_header("Model", "Ranks", "Figure", "data_parallel", "gpucomm", "Gain")
    for ranks in options.ranks:
        arguments = [options.layers, options.width, *(rank % gpus for rank in range(ranks))]
        subprocess.run([program, *map(str, arguments)], check=True)


if __name__ == "__main__":
    main()
