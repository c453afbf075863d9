"""Trains a small residual network on scikit-learn's digits, on all GPUs or on two CPU ranks."""

import sys

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import trange

import gpucomm

EPOCHS = 8
WIDTH = 16
REQUIRED_ACCURACY = 0.95


def convolution(channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, WIDTH, 3, padding=1, bias=False), nn.BatchNorm2d(WIDTH)
    )


class ResidualBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branch = nn.Sequential(convolution(WIDTH), nn.ReLU(), convolution(WIDTH))

    def forward(self, features: Tensor) -> Tensor:
        return torch.relu(features + self.branch(features))


def residual_network() -> nn.Module:
    body = [convolution(1), nn.ReLU(), ResidualBlock(), nn.MaxPool2d(2), ResidualBlock()]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(WIDTH * 4 * 4, 10))


def load_data() -> tuple[TensorDataset, TensorDataset]:
    """The images to train on, and those that are held out."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    training, held_out = (
        TensorDataset(images[rows], labels[rows])
        for rows in train_test_split(range(len(labels)), stratify=digits.target, random_state=0)
    )
    return training, held_out


def main() -> None:
    torch.manual_seed(0)
    gpus = torch.cuda.device_count()
    ranks = [f"cuda:{index}" for index in range(gpus)] or ["cpu", "cpu"]
    print(f"Training on {gpus} GPU(s)" if gpus else "No GPU found: training on two CPU ranks")

    model = gpucomm.DataParallel(residual_network().to(ranks[0]), ranks)
    training, held_out = load_data()
    batches = DataLoader(training, batch_size=64, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, EPOCHS * len(batches))
    for _ in (progress := trange(EPOCHS, unit="epoch")):
        for images, labels in batches:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels.to(ranks[0]))
            loss.backward()
            optimizer.step()
            schedule.step()
        progress.set_postfix(loss=loss.item())

    images, labels = held_out.tensors
    with torch.inference_mode():
        accuracy = (model.eval()(images).argmax(1).cpu() == labels).float().mean().item()
    print(f"Held-out accuracy: {accuracy:.1%} of {len(labels)} images")
    if accuracy < REQUIRED_ACCURACY:
        sys.exit(f"That is below the expected {REQUIRED_ACCURACY:.0%}")


if __name__ == "__main__":
    main()
