"""Reads a layer's experts ahead, as its router picks them for the input of the layer before.

src/offload/expert_guess.hpp has the kernels. They run on a second stream: the guess beside the
earlier layer's call, and the reading from that call's end until the later one begins.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kingpost import _core
from kingpost.offload._experts import Experts

# PCIe 5 fills it in 0.3 ms, which is longer than the rest of a layer takes.
GUESSED_BYTES = 16 << 20


def _has_vectors(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.shape[-1] % 8 == 0 and tensor.data_ptr() % 16 == 0


class Routed(NamedTuple):
    """A layer and its router. All tensors are contiguous, and on the layer's device."""

    experts: Experts
    weight: Tensor | None
    """[experts, hidden], in float32 or the layer's type."""
    bias: Tensor | None = None
    """Of the same type, for the logits."""
    correction: Tensor | None = None
    """In float32, for their sigmoids."""

    def can_guess_from(self, earlier: Experts) -> bool:
        """Whether the kernel can, from that layer's input, and an expert may be missing."""
        own = self.experts
        if self.weight is None or not own.reads_ahead or own.slots == len(own):
            return False
        forms = {(each.hidden, each.dtype) for each in (own, earlier)}
        return len(forms) == 1 and _has_vectors(self.weight)

    def native(self) -> _core.OffloadRouter:
        """For the kernel."""
        assert self.weight is not None
        addresses = (0 if each is None else each.data_ptr() for each in self[1:])
        return _core.OffloadRouter(self.weight.dtype == torch.float32, *addresses)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Branch:
    """The second stream. On the CPU its work is done at once."""

    def __init__(self, device: torch.device) -> None:
        self._side = _side_stream(device) if device.type == "cuda" else None
        self._has_forked = False

    def fork(self) -> tuple[int, int]:
        """The site of work that follows all that the current stream has so far."""
        if self._side is None:
            return -1, 0
        self._side.wait_stream(torch.cuda.current_stream(self._side.device))
        self._has_forked = True
        return self._side.device.index, self._side.cuda_stream

    def mark(self) -> torch.cuda.Event | None:
        return None if self._side is None else self._side.record_event()

    def join(self) -> None:
        if self._side is not None and self._has_forked:
            torch.cuda.current_stream(self._side.device).wait_stream(self._side)


class _Pending(NamedTuple):
    layer: _core.OffloadExperts
    """A write to the experts replaces it."""
    ahead: _core.OffloadAhead
    arrived: torch.cuda.Event | None
    x: Tensor
    """The guess may still read it."""


class _Pass:
    """One buffer serves all layers, since a reading starts after the last one's call has ended."""

    def __init__(self, following: dict[Experts, Routed], device: torch.device) -> None:
        self._following, self._branch = following, _Branch(device)
        self._buffer = torch.empty(GUESSED_BYTES, dtype=torch.uint8, device=device)
        self._guesses = self._buffer.new_zeros(len(following), _core.OFFLOAD_GUESS_BYTES)
        self._pending: _Pending | None = None

    def call(self, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        x, ids, weights = experts._checked(x, ids, weights)
        if len(x) == 0 or (
            self._pending is not None and self._pending.layer is not experts._native
        ):
            self.finish()
        # Each guess is used once, even if a layer runs twice.
        coming = self._following.pop(experts, None) if len(x) and _has_vectors(x) else None
        if coming is not None:
            guess = self._guesses.data_ptr() + len(self._following) * _core.OFFLOAD_GUESS_BYTES
            ahead = _core.OffloadAhead(guess, self._buffer.data_ptr(), len(self._buffer))
            layer = coming.experts._native
            layer.guess(coming.native(), x.data_ptr(), ids.shape[1], ahead, *self._branch.fork())
        if self._pending is None:
            out = experts._run(x, ids, weights)
        else:
            _, read, arrived, _ = self._pending
            out = experts._run(x, ids, weights, read, 0 if arrived is None else arrived.cuda_event)
        self._pending = None
        if coming is not None:
            layer.read_ahead(ahead, *self._branch.fork())
            self._pending = _Pending(layer, ahead, self._branch.mark(), x)
        return out

    def finish(self) -> None:
        """The current stream waits for all reading, and forgets it."""
        self._branch.join()
        self._pending = None


class _Thread(threading.local):
    running: _Pass | None = None


_thread = _Thread()


@contextlib.contextmanager
def guessing(layers: Sequence[Routed]) -> Iterator[None]:
    """Around one pass, which is expected to call `layers` in this order, on the current stream."""
    pairs = itertools.pairwise(x for x in layers if x.experts.device == layers[0].experts.device)
    following = {x.experts: later for x, later in pairs if later.can_guess_from(x.experts)}
    outer = _thread.running
    own = _thread.running = _Pass(following, layers[0].experts.device) if following else None
    try:
        yield
    finally:
        _thread.running = outer
        if own is not None:
            own.finish()


def call_experts(experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """`experts(x, ids, weights)`, as a part of this thread's pass, if that is guessing."""
    if _thread.running is None:
        return experts(x, ids, weights)
    return _thread.running.call(experts, x, ids, weights)
