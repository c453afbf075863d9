"""Hidden communication and peak memory with large models, as a Markdown table.

python tests/simulator/run.py --devices 4 [--no-p2p] bench/large_models.py
"""

import argparse
import gc
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import gpucomm
from gpucomm import _C
from measure import IS_SIMULATED, print_header, print_row, standing
from models import Logits

if IS_SIMULATED:
    import cudasim


def modelled_ms(model: nn.Module, batch: Tensor) -> float:
    model.zero_grad()
    with cudasim.watch() as report:
        model(batch).sum().backward()
    if report.races:
        raise SystemExit(f"{type(model).__module__} has a race: {report.races[0]}")
    return report.modelled_us / 1e3


class Repeated(nn.Module):
    """Takes and returns one number for each rank, so that only the model has to travel."""

    def __init__(self, layers: int, width: int, rows: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        self.shape = rows, width

    def forward(self, seed: Tensor) -> Tensor:
        output: Tensor = self.layers(seed.expand(self.shape).contiguous())
        return output.mean()[None]


def print_exposed_communication(options: argparse.Namespace) -> None:
    """What a step takes beyond one GPU's time for its own share."""
    ranks = list(range(torch.cuda.device_count()))
    gpucomm.explain_route(ranks)  # so that no step includes the checks of a first call
    model = Repeated(options.layers, options.width, options.rows).cuda()
    alone = modelled_ms(model, torch.ones(1, device=0))
    batch = torch.ones(len(ranks), device=0)
    theirs = modelled_ms(nn.DataParallel(model, ranks), batch) - alone
    link = "peer access" if torch.cuda.can_device_access_peer(0, 1) else "no peer access"
    for mib in options.buckets:
        _C.DEFAULT_BUFFER_SIZE = mib << 20
        ours = modelled_ms(gpucomm.DataParallel(model, ranks), batch) - alone
        figure = f"Exposed ms beside {alone:.1f} of compute, {link}, {mib} MiB buckets (modelled)"
        print_row(figure, f"{theirs:.2f}", f"{ours:.2f}")


def peak_mib(model: nn.Module, loss: Callable[[], Tensor]) -> str:
    for _ in range(2):
        model.zero_grad()
        gc.collect()
        for index in range(2):
            torch.cuda.reset_peak_memory_stats(index)
        loss().backward()
    return " and ".join(f"{torch.cuda.max_memory_allocated(i) >> 20:,}" for i in range(2))


def next_token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none")


def print_peak_memory() -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = Logits(GPT2LMHeadModel(GPT2Config(n_layer=6))).cuda()  # distilgpt2's shape
    tokens, target = torch.randint(50257, (2, 8, 128), device=0)
    theirs, ours = nn.DataParallel(model, [0, 1]), gpucomm.DataParallel(model, [0, 1])
    print_row(
        f"Peak MiB on two GPUs, distilgpt2 at 8 x 128 ({standing()})",
        peak_mib(model, lambda: next_token_loss(theirs(tokens), target).mean()),
        peak_mib(model, lambda: ours.loss(next_token_loss, tokens, target=target)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", choices=["communication", "memory"])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--rows", type=int, default=8192, help="for each rank")
    default = _C.DEFAULT_BUFFER_SIZE >> 20
    parser.add_argument("--buckets", type=int, nargs="+", default=[default], metavar="MIB")
    options = parser.parse_args()
    if torch.cuda.device_count() < 2:
        parser.error("this needs two GPUs; run it on the simulator")
    print_header("Figure", "nn.DataParallel", "gpucomm")
    if options.only != "communication":
        print_peak_memory()
    if options.only != "memory" and IS_SIMULATED:
        print_exposed_communication(options)


if __name__ == "__main__":
    main()
