"""The models that the benchmarks train, each with a batch of random data."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Workload(NamedTuple):
    model: nn.Module
    batch: Tensor


def mlp(rows: int) -> Workload:
    """300 modules, so that the cost for each module and parameter shows."""
    layers = [layer for _ in range(150) for layer in (nn.Linear(64, 64), nn.ReLU())]
    return Workload(nn.Sequential(*layers), torch.randn(rows, 64))


class Logits(nn.Module):
    def __init__(self, language_model: nn.Module) -> None:
        super().__init__()
        self.language_model = language_model

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.language_model(tokens, use_cache=False).logits
        return logits


def gpt2(rows: int) -> Workload:
    """GPT-2's 12 layers, 64 wide, on 16 tokens."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=512,
        n_positions=16,
        n_embd=64,
        n_layer=12,
        n_head=4,
        bos_token_id=0,
        eos_token_id=0,
    )
    return Workload(Logits(GPT2LMHeadModel(config)), torch.randint(512, (rows, 16)))


def resnet18(rows: int) -> Workload:
    from torchvision.models import resnet18

    return Workload(resnet18(), torch.randn(rows, 3, 32, 32))


def resnet50(rows: int) -> Workload:
    from torchvision.models import resnet50

    return Workload(resnet50(), torch.randn(rows, 3, 224, 224))


def full_gpt2(rows: int) -> Workload:
    """GPT-2 at its real size, on 128 tokens."""
    from transformers import GPT2Config, GPT2LMHeadModel

    return Workload(Logits(GPT2LMHeadModel(GPT2Config())), torch.randint(50257, (rows, 128)))


SMALL = ["mlp", "gpt2", "resnet18"]
WORKLOADS: dict[str, Callable[[int], Workload]] = {
    build.__name__: build for build in (mlp, gpt2, resnet18, resnet50, full_gpt2)
}
