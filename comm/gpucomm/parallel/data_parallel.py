"""The replacement for `torch.nn.DataParallel`."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from gpucomm import _C
from gpucomm._arguments import CPU, Device, as_device, as_devices, as_int
from gpucomm.parallel import containers
from gpucomm.parallel.execution import run_replicas
from gpucomm.parallel.inputs import Arguments, Keywords, move_whole, scatter_inputs
from gpucomm.parallel.markers import without_markers
from gpucomm.parallel.outputs import gather_outputs
from gpucomm.parallel.recomputation import RandomStates
from gpucomm.parallel.replicas import Replicas, check_placement
from gpucomm.parallel.shares import as_weights
from gpucomm.parallel.sync_batch_norm import SyncBatchNorm

M = TypeVar("M", bound=nn.Module)
# What a copy or a pickle of the wrapper makes anew.
_TRANSIENT = ("_workers", "_random_states")


class DataParallel(nn.DataParallel[M]):
    """Splits each batch among replicas of `module`, and joins their outputs.

    Args:
        module: The model. Its parameters and buffers must be on the first device.
        device_ids: The ranks: GPU indices, names or devices. "cpu" and repeats are allowed. By
            default all GPUs. With no GPU, and no CPU rank named, the module is called as it is.
        output_device: Where outputs are joined; "cpu" or -1 is the CPU. By default the first rank.
        dim: The batch dimension of inputs and outputs.
        weights: Each rank's share of a batch, for GPUs of unequal speed. By default batches are
            split as `Tensor.chunk` splits them.
    """

    device_ids: list[Any]
    output_device: Any

    def __init__(
        self,
        module: M,
        device_ids: Iterable[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
        *,
        weights: Iterable[float] | None = None,
    ) -> None:
        nn.Module.__init__(self)  # PyTorch's own constructor refuses CPU ranks
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"gpucomm: module is a {type(module).__name__}, but must be a torch.nn.Module"
            )
        self.module = module
        self.dim = as_int(dim, "dim")
        self._add_transient_state()
        devices = _choose_devices(device_ids)
        self.device_ids = [_as_id(device) for device in devices]
        self._weights = None
        if not devices:
            return
        if weights is not None:
            self._weights = as_weights(weights, len(devices))
        self.src_device_obj = devices[0]
        self.output_device = _as_id(
            devices[0] if output_device is None else _as_output_device(output_device)
        )
        if len(devices) == 1:
            module.to(devices[0])

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and self.device_ids:
            return torch.compiler.disable(self._step)(inputs, kwargs)
        return self._step(inputs, kwargs)

    def _step(self, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.device_ids:
            inputs, kwargs = without_markers((inputs, kwargs))
            return without_markers(self.module(*inputs, **kwargs))
        with torch.profiler.record_function("gpucomm.DataParallel.forward"):
            args, keywords = self.scatter(inputs, kwargs, self.device_ids)
            if not args and not keywords:  # a subclass's scatter may say so, as PyTorch's does
                args, keywords = ((),), ({},)
            if len(self.device_ids) == 1:
                return self._step_alone(args[0], keywords[0])
            replicas = self.replicate(self.module, self.device_ids[: len(args)])
            output = self.gather(self.parallel_apply(replicas, args, keywords), self.output_device)
            if isinstance(replicas, Replicas) and replicas.has_weak_links:
                _keep_until_backward(replicas, output)
            return output

    def _step_alone(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        device = as_device(self.device_ids[0], "device_ids[0]")
        check_placement(self.module, device)
        output = without_markers(self.module(*args, **kwargs))
        destination = _as_output_device(self.output_device)
        return output if destination == device else move_whole(output, destination)

    def scatter(
        self, inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, device_ids: Sequence[Device]
    ) -> tuple[Arguments, Keywords]:
        """Return the arguments and the keywords of each replica that gets any rows."""
        devices = as_devices(device_ids, "device_ids")
        return scatter_inputs(inputs, kwargs or {}, devices, self.dim, self._weights)

    def replicate(self, module: M, device_ids: Sequence[Device]) -> list[M]:
        """Return a replica of `module` on each device. Their gradients flow to `module`."""
        devices = _C.check_devices(as_devices(device_ids, "device_ids"), "device_ids")
        with _C.PassingDeviceSet(len(devices) < len(self.device_ids)):
            return Replicas(module, devices)

    def parallel_apply(
        self, replicas: Sequence[M], inputs: Sequence[Any], kwargs: Any = None
    ) -> list[Any]:
        """Call each replica with its arguments and keywords, and return their outputs."""
        if kwargs is None:
            kwargs = [{}] * len(replicas)
        if not len(replicas) == len(inputs) == len(kwargs) <= len(self.device_ids):
            raise ValueError(
                f"gpucomm.DataParallel: there are {len(replicas)} replicas, {len(inputs)} inputs "
                f"and {len(kwargs)} kwargs, but there must be equally many, and no more than the "
                f"{len(self.device_ids)} devices"
            )
        calls = [
            functools.partial(
                replica, *(args if isinstance(args, list | tuple) else [args]), **named
            )
            for replica, args, named in zip(replicas, inputs, kwargs, strict=True)
        ]
        ours = replicas if isinstance(replicas, Replicas) else None
        classes = ours.classes if ours else {type(layer) for layer in replicas[0].modules()}
        devices = as_devices(self.device_ids, "device_ids")
        with self._random_states.follow_first(devices):
            outputs = run_replicas(
                self._workers,
                calls,
                devices[: len(calls)],
                meets=any(issubclass(cls, SyncBatchNorm) for cls in classes),
                is_short_batch=len(calls) < len(devices),
            )
        if ours:
            ours.write_back()
        return outputs

    def gather(self, outputs: Any, output_device: Device) -> Any:
        """Join the replicas' outputs on `output_device`."""
        return gather_outputs(list(outputs), _as_output_device(output_device), self.dim)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **dict.fromkeys(_TRANSIENT)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._add_transient_state()

    def _add_transient_state(self) -> None:
        self._workers = _C.Workers()
        self._random_states = RandomStates()


def _choose_devices(device_ids: Iterable[Device] | None) -> list[torch.device]:
    if device_ids is None:
        device_ids = range(torch.cuda.device_count())
    devices = as_devices(device_ids, "device_ids")
    if not torch.cuda.is_available() and all(device.type == "cuda" for device in devices):
        return []
    return _C.check_devices(devices, "device_ids")


def _as_output_device(value: Device) -> torch.device:
    return (
        CPU if value == -1 else _C.check_device(as_device(value, "output_device"), "output_device")
    )


def _as_id(device: torch.device) -> int | torch.device:
    """GPUs are plain indices, as libraries expect of `device_ids`."""
    return device if device.type == "cpu" else device.index


def _keep_until_backward(replicas: Replicas, output: Any) -> None:
    """Checkpointing may call a part of a replica again, which refers to the rest only weakly."""
    for tensor in containers.tensors_in(output):
        if tensor.grad_fn is not None:
            tensor.grad_fn.metadata["gpucomm.replicas"] = replicas  # type: ignore[index]
