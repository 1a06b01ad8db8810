"""Purlin's Python interface: `from kingpost.compat import purlin` replaces `import purlin`.

Sizes are in bytes, as there. Unlike there, tensors need no special alignment or size, may be on the
CPU, and are checked against each other.
"""

import enum
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

import kingpost

__all__ = [
    "ContextHandle",
    "DataType",
    "ReductionMode",
    "all_gather",
    "all_gather_v",
    "all_reduce",
    "all_to_all",
    "all_to_all_v",
    "buffer_type",
    "finalize",
    "initialize",
    "reduce_scatter",
    "reduce_scatter_v",
]


class DataType(enum.IntEnum):
    """Purlin's releases number these differently, so use the names."""

    BF16 = 0
    FP16 = 1
    FP32 = 2
    FP64 = 3
    FP8_E4M3 = 4
    FP8_E5M2 = 5


class ReductionMode(enum.IntEnum):
    """Both give the same bits every time, for as long as no plan uses `order="any"`."""

    NON_DETERMINISTIC = 0
    DETERMINISTIC = 1


class ContextHandle:
    """What `initialize` returns. `ctx` is a `kingpost.Communicator`, or None after `finalize`."""

    __slots__ = ("ctx",)

    def __init__(self, ctx: kingpost.Communicator) -> None:
        self.ctx: kingpost.Communicator | None = ctx


_TYPES = {
    torch.bfloat16: DataType.BF16,
    torch.float16: DataType.FP16,
    torch.float32: DataType.FP32,
    torch.float64: DataType.FP64,
    torch.float8_e4m3fn: DataType.FP8_E4M3,
    torch.float8_e5m2: DataType.FP8_E5M2,
}


def buffer_type(t: torch.dtype) -> DataType:
    """The `DataType` of a torch dtype."""
    if t not in _TYPES:
        raise TypeError(f"{t} has no DataType")
    return _TYPES[t]


def initialize(
    group: object, device: torch.device | str | int, arch: int, stream_ptr: int
) -> ContextHandle:
    """Collective over a torch.distributed group of any backend. Nothing is compiled for `arch`."""
    place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if place.type == "cuda" and place.index is None:
        place = torch.device("cuda", torch.cuda.current_device())
    if group is None:
        group = torch.distributed.distributed_c10d._get_default_group()
    return ContextHandle(kingpost.init(group=group, device=place))


def finalize(handle: ContextHandle, stream_ptr: int) -> None:
    """Waits for the calls made so far, raises if one failed, and closes. It may be repeated."""
    comm, handle.ctx = handle.ctx, None
    if comm is not None:
        with comm:
            comm.synchronize()


def all_reduce(
    in_tensor: Tensor,
    out_tensor: Tensor,
    handle: ContextHandle,
    stream_ptr: int,
    reduction_mode: ReductionMode = ReductionMode.NON_DETERMINISTIC,
) -> None:
    """out = the sum of every rank's input."""
    order = _order(reduction_mode)
    out = _first(out_tensor, in_tensor.numel())
    _open(handle).all_reduce(in_tensor, out, order=order, stream=stream_ptr)


def all_gather(
    in_tensor: Tensor, out_tensor: Tensor, handle: ContextHandle, stream_ptr: int
) -> None:
    """out = every rank's input, in rank order."""
    comm = _open(handle)
    comm.all_gather(in_tensor, _first(out_tensor, comm.size * in_tensor.numel()), stream=stream_ptr)


def reduce_scatter(
    in_tensor: Tensor,
    out_tensor: Tensor,
    handle: ContextHandle,
    stream_ptr: int,
    reduction_mode: ReductionMode = ReductionMode.NON_DETERMINISTIC,
) -> None:
    """out = the sum of this rank's part of every rank's input."""
    comm = _open(handle)
    out = _first(out_tensor, in_tensor.numel() // comm.size)
    comm.reduce_scatter(in_tensor, out, order=_order(reduction_mode), stream=stream_ptr)


def all_to_all(
    in_tensor: Tensor, out_tensor: Tensor, handle: ContextHandle, stream_ptr: int
) -> None:
    """Part r of out = this rank's part of rank r's input."""
    _open(handle).all_to_all(in_tensor, _first(out_tensor, in_tensor.numel()), stream=stream_ptr)


def all_gather_v(
    in_tensor: Tensor,
    out_tensor: Tensor,
    bytes_list: Sequence[int],
    handle: ContextHandle,
    stream_ptr: int,
) -> None:
    """Rank r gives bytes_list[r] bytes."""
    comm = _open(handle)
    counts = _counts("bytes_list", bytes_list, comm.size, in_tensor)
    x = _first(in_tensor, counts[comm.rank])
    comm.all_gather(x, out_tensor, counts=counts, stream=stream_ptr)


def reduce_scatter_v(
    in_tensor: Tensor,
    out_tensor: Tensor,
    bytes_list: Sequence[int],
    handle: ContextHandle,
    stream_ptr: int,
    reduction_mode: ReductionMode = ReductionMode.NON_DETERMINISTIC,
) -> None:
    """Rank r gets bytes_list[r] bytes."""
    comm = _open(handle)
    counts = _counts("bytes_list", bytes_list, comm.size, in_tensor)
    out, order = _first(out_tensor, counts[comm.rank]), _order(reduction_mode)
    comm.reduce_scatter(in_tensor, out, counts=counts, order=order, stream=stream_ptr)


def all_to_all_v(
    in_tensor: Tensor,
    out_tensor: Tensor,
    splits: Sequence[int],
    handle: ContextHandle,
    stream_ptr: int,
) -> None:
    """`splits` has the bytes sent to each rank, and then the bytes received from each."""
    comm = _open(handle)
    counts = _counts("splits", splits, 2 * comm.size, in_tensor)
    sent, received = counts[: comm.size], counts[comm.size :]
    comm.all_to_all(
        in_tensor, out_tensor, send_counts=sent, recv_counts=received, stream=stream_ptr
    )


def _open(handle: ContextHandle) -> kingpost.Communicator:
    if handle.ctx is None:
        raise ValueError("the handle has been finalized")
    return handle.ctx


def _order(mode: ReductionMode) -> Literal["rank", "any"]:
    return "rank" if ReductionMode(mode) == ReductionMode.DETERMINISTIC else "any"


def _first(tensor: Tensor, count: int) -> Tensor:
    """Purlin takes only a buffer's address, so its programs may pass a longer one."""
    if 0 <= count < tensor.numel() and tensor.is_contiguous():
        return tensor.detach().view(-1)[:count]
    return tensor


def _counts(name: str, sizes: Sequence[int], length: int, tensor: Tensor) -> list[int]:
    if len(sizes) != length:
        raise ValueError(f"{name} has {len(sizes)} entries, but needs {length}")
    if any(size % tensor.element_size() for size in sizes):
        raise ValueError(
            f"{name} is {list(sizes)}, but must count the bytes of whole {tensor.dtype}"
        )
    return [size // tensor.element_size() for size in sizes]
