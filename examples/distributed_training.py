"""Training on several machines: DataParallel within each process, and DDP between them.

    torchrun --standalone --nproc-per-node 2 examples/distributed_training.py

The processes of a machine share out its GPUs. With too few, each uses two CPU ranks.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import gpucomm


def own_devices() -> list[torch.device]:
    share = torch.cuda.device_count() // int(os.environ["LOCAL_WORLD_SIZE"])
    first = share * int(os.environ["LOCAL_RANK"])
    return [torch.device("cuda", first + i) for i in range(share)] or [torch.device("cpu")] * 2


def inside_the_circle(points: Tensor) -> Tensor:
    return torch.lt(points.square().sum(1), 1.4).long()


def train_and_test(devices: list[torch.device]) -> None:
    rank, processes = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)  # each process draws its own data; DDP copies the first one's weights
    network = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2)).to(devices[0])
    model = DistributedDataParallel(gpucomm.DataParallel(network, devices))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(150):
        points = torch.randn(256, 2)
        optimizer.zero_grad()
        labels = inside_the_circle(points).to(devices[0])
        nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()

    # The test set does not divide evenly, and gather needs no padding.
    points = torch.randn(1001, 2, generator=torch.Generator().manual_seed(2024))
    with torch.no_grad():
        predictions = model(points.tensor_split(processes)[rank]).argmax(1)
    if gathered := gpucomm.distributed.gather(predictions):
        is_right = torch.cat(gathered).cpu() == inside_the_circle(points)
        print(f"{processes} processes of {len(devices)} {devices[0].type} ranks")
        print(f"accuracy on {len(is_right)} points: {is_right.float().mean():.1%}")


def main() -> None:
    devices = own_devices()
    if devices[0].type == "cuda":
        torch.cuda.set_device(devices[0])
    dist.init_process_group("nccl" if devices[0].type == "cuda" else "gloo")
    train_and_test(devices)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
