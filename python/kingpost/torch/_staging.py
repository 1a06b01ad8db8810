"""Brings any dense tensor into the form that calls take, copying only where it must."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def readable(tensor: Tensor) -> Tensor:
    """The tensor itself, or a plain copy."""
    if is_plain(tensor):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def writable(tensor: Tensor) -> Tensor:
    """The tensor itself, or a plain one to `store` in it afterwards."""
    if is_plain(tensor):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def store(tensor: Tensor, values: Tensor) -> None:
    """Writes as a kernel would: unseen by autograd, on whichever thread and in whichever mode."""
    if values is not tensor:
        with torch.inference_mode():
            tensor.data.copy_(values.view(tensor.shape))


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Their elements, back to back."""
    return torch.cat([readable(tensor).detach().view(-1) for tensor in tensors])


def room_for(tensors: Sequence[Tensor]) -> Tensor:
    """A buffer to `unpack` into them."""
    count = sum(tensor.numel() for tensor in tensors)
    return torch.empty(count, dtype=tensors[0].dtype, device=tensors[0].device)


def unpack(tensors: Sequence[Tensor], packed: Tensor) -> None:
    """The inverse of `pack`."""
    parts = packed.split_with_sizes([tensor.numel() for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        store(tensor, part)
