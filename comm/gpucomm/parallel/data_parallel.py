"""The replacement for `torch.nn.DataParallel`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gpucomm import _C
from gpucomm._arguments import CPU, Device, as_device, as_devices, as_int
from gpucomm.parallel import containers, losses
from gpucomm.parallel.accumulation import Accumulation
from gpucomm.parallel.execution import run_replicas
from gpucomm.parallel.graphs.cache import Call, GraphCache
from gpucomm.parallel.inputs import Arguments, Division, Keywords, move_whole
from gpucomm.parallel.markers import without_markers
from gpucomm.parallel.outputs import gather_outputs
from gpucomm.parallel.recomputation import RandomStates
from gpucomm.parallel.replicas import Replicas, check_placement
from gpucomm.parallel.shares import as_weights
from gpucomm.parallel.sync_batch_norm import have_meetings

M = TypeVar("M", bound=nn.Module)
# What a copy or a pickle of the wrapper makes anew.
_TRANSIENT = ("_workers", "_random_states", "_graph_cache", "_accumulation")


class DataParallel(nn.DataParallel[M]):
    """Splits each batch among replicas of `module`, and joins their outputs.

    Args:
        module: The model. Its parameters and buffers must be on the first device.
        device_ids: The ranks: GPU indices, names or devices. "cpu" and repeats are allowed. By
            default all GPUs. With no GPU, and no CPU rank named, the module is called as it is.
        output_device: Where outputs are joined; "cpu" or -1 is the CPU. By default the first rank.
        dim: The batch dimension of inputs and outputs.
        graphs: Replay each replica's forward and backward as CUDA graphs, which takes Python out
            of the step. The model's Python then runs only while a graph is captured.
        weights: Each rank's share of a batch, for GPUs of unequal speed. By default batches are
            split as `Tensor.chunk` splits them.
    """

    device_ids: list[Any]
    output_device: Any
    graphs = False
    _graph_cache: GraphCache | None
    _accumulation: Accumulation | None

    def __init__(
        self,
        module: M,
        device_ids: Iterable[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
        *,
        graphs: bool = False,
        weights: Iterable[float] | None = None,
    ) -> None:
        nn.Module.__init__(self)  # PyTorch's own constructor refuses CPU ranks
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"gpucomm: module is a {type(module).__name__}, but must be a torch.nn.Module"
            )
        if not isinstance(graphs, bool):
            raise TypeError(f"gpucomm: graphs is {graphs!r}, but must be True or False")
        self.module, self.graphs = module, graphs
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
            # By way of the CPU, since PyTorch's copy between GPUs is not checked.
            module._apply(lambda t: t if t.device == devices[0] else t.cpu().to(devices[0]))

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self._call(self.module, inputs, kwargs)

    def loss(
        self, criterion: Callable[..., Any], /, *inputs: Any, target: Any, **kwargs: Any
    ) -> Tensor:
        """Return `criterion(self(*inputs, **kwargs), target)`, without gathering the outputs.

        `criterion` is one of PyTorch's losses, as a module or a function. Any other must return the
        losses of each row, which are averaged, or a pair (sum, what to divide it by).
        """

        def step(module: nn.Module, keywords: dict[str, Any]) -> Any:
            return self._call(module, inputs, kwargs | keywords)

        return losses.loss_of(step, self.module, criterion, target, self.dim, (inputs, kwargs))

    @contextlib.contextmanager
    def accumulate(self) -> Iterator[None]:
        """Send the parameters once for all the calls in a block, and sum their gradients once.

        The gradients reach the model when the block ends, and are dropped if it raises.
        """
        if self._accumulation or len(self.device_ids) < 2:
            yield
            return
        self._accumulation = Accumulation(self._devices())
        try:
            yield
            self._accumulation.deliver()
        finally:
            self._accumulation.close()
            self._accumulation = None

    def release_graphs(self) -> None:
        """Free the memory of the captured graphs. Later calls capture anew."""
        if self._graph_cache:
            self._graph_cache.release()

    def _call(self, module: Any, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.device_ids:
            inputs, kwargs = without_markers((inputs, kwargs))
            return without_markers(module(*inputs, **kwargs))
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._step)(module, inputs, kwargs)
        return self._step(module, inputs, kwargs)

    def _step(self, module: Any, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.profiler.record_function("gpucomm.DataParallel.forward"):
            graphs = self._graphs()
            if graphs is None and len(self.device_ids) > 1 and self._has_own("scatter"):
                division = Division(inputs, kwargs, self._devices(), self.dim, self._weights)
                if division.is_on_cpu():
                    # An upload holds the host, and the parameters can travel meanwhile.
                    replicas = self.replicate(module, self.device_ids[: division.ranks])
                    return self._apply_and_gather(replicas, *division.send())
                args, keywords = division.send()
            else:
                args, keywords = self.scatter(inputs, kwargs, self.device_ids)
            if not args and not keywords:  # a subclass's scatter may say so, as PyTorch's does
                args, keywords = ((),), ({},)
            eagerly = functools.partial(self._step_eagerly, module, args, keywords)
            if graphs is None:
                return eagerly()
            with self._random_states.follow_first(self._devices()):
                calls = list(zip(map(_as_arguments, args), keywords, strict=True))
                return graphs.run(
                    Call(self.module, module, calls, self._accumulating(), eagerly, self._join)
                )

    def _step_eagerly(self, module: Any, args: Arguments, keywords: Keywords) -> Any:
        if len(self.device_ids) == 1:
            check_placement(module, self._devices()[0])
            return self._join([module(*args[0], **keywords[0])])
        replicas = self.replicate(module, self.device_ids[: len(args)])
        return self._apply_and_gather(replicas, args, keywords)

    def _apply_and_gather(self, replicas: list[M], args: Arguments, keywords: Keywords) -> Any:
        output = self._join(self.parallel_apply(replicas, args, keywords))
        if isinstance(replicas, Replicas) and replicas.has_weak_links:
            _keep_until_backward(replicas, output)
        return output

    def _join(self, outputs: list[Any]) -> Any:
        if len(self.device_ids) > 1:
            return self.gather(outputs, self.output_device)
        output, destination = without_markers(outputs[0]), _as_output_device(self.output_device)
        return output if destination == self._devices()[0] else move_whole(output, destination)

    def _graphs(self) -> GraphCache | None:
        """The cache of graphs, if this call may use it."""
        if not self.graphs or any(device == CPU for device in self._devices()):
            return None
        if self._graph_cache is None or self._graph_cache.devices != self._devices():
            self._graph_cache = GraphCache(self._devices())
        if not (self._has_own("replicate") and self._has_own("parallel_apply")):
            self._graph_cache.history.warn("replicate or parallel_apply is overridden")
            return None
        return self._graph_cache

    def _accumulating(self) -> Accumulation | None:
        return self._accumulation if torch.is_grad_enabled() else None

    def _has_own(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is vars(DataParallel)[method]

    def _devices(self) -> list[torch.device]:
        return as_devices(self.device_ids, "device_ids")

    def scatter(
        self, inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, device_ids: Sequence[Device]
    ) -> tuple[Arguments, Keywords]:
        """Return the arguments and the keywords of each replica that gets any rows."""
        devices = as_devices(device_ids, "device_ids")
        return Division(inputs, kwargs or {}, devices, self.dim, self._weights).send()

    def replicate(self, module: M, device_ids: Sequence[Device]) -> list[M]:
        """Return a replica of `module` on each device. Their gradients flow to `module`."""
        devices = _C.check_devices(as_devices(device_ids, "device_ids"), "device_ids")
        accumulation = self._accumulating()
        if accumulation and devices == self._devices()[: len(devices)]:
            return Replicas(module, devices, functools.partial(accumulation.supply, len(devices)))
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
            functools.partial(replica, *_as_arguments(args), **named)
            for replica, args, named in zip(replicas, inputs, kwargs, strict=True)
        ]
        ours = replicas if isinstance(replicas, Replicas) else None
        devices = self._devices()
        with self._random_states.follow_first(devices):
            outputs = run_replicas(
                self._workers,
                calls,
                devices[: len(calls)],
                meets=ours.meets if ours else have_meetings(map(type, replicas[0].modules())),
                is_short_batch=len(calls) < len(devices),
            )
        if ours:
            ours.write_back()
        if self._accumulation:
            self._accumulation.note_forward()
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
        self._graph_cache = None
        self._accumulation = None


def _choose_devices(device_ids: Iterable[Device] | None) -> list[torch.device]:
    if device_ids is None:
        device_ids = range(torch.cuda.device_count())
    devices = as_devices(device_ids, "device_ids")
    if not torch.cuda.is_available() and all(device.type == "cuda" for device in devices):
        return []
    return _C.check_devices(devices, "device_ids")


def _as_arguments(args: Any) -> Sequence[Any]:
    return args if isinstance(args, list | tuple) else [args]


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
