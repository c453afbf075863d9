"""Replace torch's CUDA kernels, and steer it away from those that have no CPU counterpart."""

import ctypes
import os

import torch
from torch import Tensor

# Its registrations last only as long as it does.
_aten = torch.library.Library("aten", "IMPL")


def install() -> None:
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch._C._jit_override_can_fuse_on_gpu(False)  # TorchScript would generate CUDA kernels
    ctypes.CDLL(os.environ["CUDASIM_KERNELS"]).cudasim_install_kernels()

    # The fused cells, and the gradient of the fused norm, exist only as CUDA kernels.
    _aten.impl("_fused_rms_norm", torch.ops.aten._fused_rms_norm.default.decompose, "AutogradCUDA")
    for key in ("AutogradCUDA", "CUDA"):
        _aten.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _aten.impl("_thnn_fused_gru_cell", _gru_cell, key)


def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the new hidden state, the new cell state and a stand-in for the workspace."""
    bias = 0 if input_bias is None or hidden_bias is None else input_bias + hidden_bias
    gates = from_input + from_hidden + bias
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the new hidden state and a stand-in for the workspace."""
    if input_bias is not None and hidden_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    reset, keep, _ = (from_input + from_hidden).sigmoid().chunk(3, 1)
    candidate = (from_input.chunk(3, 1)[2] + reset * from_hidden.chunk(3, 1)[2]).tanh()
    return candidate + keep * (hidden - candidate), candidate
