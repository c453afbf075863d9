"""Tensors of every dtype and layout, whose sums are exact."""

import torch
from hypothesis import strategies as st

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.uint16,
    torch.uint32,
    torch.uint64,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
    torch.complex128,
]


def values(shape, dtype=torch.float32):
    """Zeros and ones, of which even fp8 can add eight. Wider types get more variety."""
    if dtype.is_complex:
        return torch.complex(values(shape), values(shape)).to(dtype)
    return torch.randint(2 if dtype.itemsize == 1 else 30, shape).to(dtype)


def _strided(tensor):
    wide = tensor.new_empty((*tensor.shape, 2))[..., 1]
    return wide.copy_(tensor)


def _offset(tensor):
    return tensor.new_empty(tensor.numel() + 3)[3:].view(tensor.shape).copy_(tensor)


def _reversed_dims(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def _channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


# Each keeps the values, and can be written to.
LAYOUTS = {
    "contiguous": torch.Tensor.contiguous,
    "strided": _strided,
    "offset": _offset,
    "reversed_dims": _reversed_dims,
    "channels_last": _channels_last,
    "conjugate": lambda tensor: tensor.conj().resolve_conj().conj(),
}

dtypes = st.sampled_from(DTYPES)
layouts = st.sampled_from(sorted(LAYOUTS))


def shapes(min_dims=0):
    return st.lists(st.sampled_from([3, 1, 2, 5, 9, 0]), min_size=min_dims, max_size=4).map(tuple)


def place(tensor, device, layout="contiguous"):
    return LAYOUTS[layout](tensor.to(device, copy=True))


def total_of(terms):
    dtype = terms[0].dtype
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return torch.stack([term.to(wide) for term in terms]).sum(0).to(dtype)


def assert_holds(actual, expected, device):
    assert (actual.device, actual.dtype, actual.layout) == (device, expected.dtype, expected.layout)
    assert actual.shape == expected.shape
    assert actual.cpu().to_dense().tolist() == expected.cpu().to_dense().tolist()


def assert_all_hold(actual, expected, devices):
    assert len(actual) == len(expected)
    for one, value, device in zip(actual, expected, devices, strict=False):
        assert_holds(one, value, device)
