"""Puts torch's tensors in a window."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kingpost import _core
from kingpost._core import Communicator


class Allocator:
    """`nbytes` of window memory for tensors, so that calls on them move each byte once.

    Making one is collective. Allocating is not: ranks may take different sizes in different orders.
    Tensors keep their memory alive, also after the allocator and the communicator have gone.
    """

    def __init__(self, comm: Communicator, nbytes: int) -> None:
        self.window = comm.window(nbytes)
        self._device = torch.device(comm.device)
        self._arena = _core.Arena(self.window)
        self._pool: Any = None

    @property
    def pool(self) -> Any:
        """A `torch.cuda.MemPool`, for `torch.cuda.use_mem_pool` or a graph's `pool=pool.id`."""
        if self._device.type != "cuda":
            raise RuntimeError("torch has no pluggable allocator for the CPU: use Allocator.empty")
        if self._pool is None:
            with torch.cuda.device(self._device):
                torch.cuda.init()
                self._pool = torch.cuda.MemPool(_pluggable(*self._arena.callbacks()))
        return self._pool

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        """Within the block, the tensors that this thread makes on the GPU land in the window."""
        with torch.cuda.use_mem_pool(self.pool, self._device):
            yield

    def empty(
        self, shape: int | Sequence[int], *, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """As `torch.empty`, in the window. This works on the CPU too."""
        extents = tuple(shape) if isinstance(shape, Sequence) else (operator.index(shape),)
        if self._device.type == "cuda":
            with self.use():
                return torch.empty(extents, dtype=dtype, device=self._device)
        model = torch.empty(extents, dtype=dtype, device="meta")
        if model.numel() == 0:
            return torch.empty_like(model, device="cpu")
        piece = torch.utils.dlpack.from_dlpack(self._arena.take(model.nbytes))
        return piece.view(model.dtype).view(extents).detach()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor lies in the window."""
        offset = tensor.data_ptr() - self._arena.address
        return tensor.device == self._device and 0 <= offset < self.window.nbytes


@functools.cache
def _pluggable(allocate: int, release: int) -> Any:
    """Kept for ever: torch holds a plain pointer to it for as long as any block lives."""
    return torch._C._cuda_customAllocator(allocate, release)
