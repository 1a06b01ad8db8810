"""A class with the interface of vLLM's and SGLang's `CustomAllreduce`. Neither is imported."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import kingpost
from kingpost.compat._watch import Interrupter, Watch
from kingpost.torch import _staging, error_word

__all__ = ["CustomAllreduce"]

_TYPES = frozenset(
    getattr(torch, name)
    for name in ("bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2")
) | {torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64, torch.uint64}


class CustomAllreduce:
    """Sums tensors of any size over any number of ranks and hosts. Making one is collective.

    A failure is logged, and raised by the next call. If the server only replays graphs, it is
    raised in the thread that captured them.

    Args:
        group: A torch.distributed group of any backend.
        device: This rank's GPU, or "cpu".
        max_size: Ignored, like the servers' other options: there is no limit, and no buffer has to
            be registered.
        timeout: As for `kingpost.init`, and likewise `max_blocks`.
        on_error: Called on another thread with the first error, instead of interrupting a thread.
    """

    # The servers read these before they use their own kernels beside this class.
    fully_connected = full_nvlink = False
    mnnvl_multicast_ptr = mnnvl_lamport_ag_multicast_ptr = 0

    def __init__(
        self,
        group: Any,
        device: int | str | torch.device,
        max_size: int | None = None,
        *_: object,
        timeout: float = 600.0,
        max_blocks: int | None = None,
        on_error: Callable[[kingpost.Error], None] | None = None,
        **__: object,
    ) -> None:
        self.disabled = self.original_disabled = True
        self._IS_CAPTURING = False
        self._closer: Callable[[], object] = lambda: None
        self.group = group
        self.rank: int = group.rank()
        self.world_size: int = group.size()
        self.max_size = sys.maxsize
        self.device = (
            torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        )
        if self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.comm = kingpost.init(
            group=group, device=self.device, timeout=timeout, max_blocks=max_blocks
        )
        self.error_word = error_word(self.comm)
        self._interrupter = Interrupter()
        self._watch = Watch(self.comm, on_error or self._interrupter)
        # vLLM drops the object without closing it.
        self._closer = weakref.finalize(self, _close, self.comm, self._watch, self._interrupter)
        self.disabled = self.original_disabled = False

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """Encloses the capture of graphs. Calls within it, warm-up included, give real results."""
        self._IS_CAPTURING = True
        try:
            yield
        finally:
            self._IS_CAPTURING = False
            if not self.original_disabled:
                self._interrupter.thread = threading.get_ident()

    def register_graph_buffers(self) -> None:
        """Does nothing: a graph may use any memory."""

    def register_buffer(self, inp: Tensor) -> None:
        """Does nothing: a call may use any memory."""

    def should_custom_ar(self, inp: Tensor) -> bool:
        """True for any size and strides, so that all ranks decide alike."""
        return not self.disabled and inp.dtype in _TYPES and inp.device == self.device

    def all_reduce(
        self, inp: Tensor, *, out: Tensor | None = None, registered: bool = False
    ) -> Tensor:
        """The sum, in `out` or in a new tensor."""
        if self.original_disabled:
            raise RuntimeError("this CustomAllreduce is disabled or closed")
        if out is None:
            out = torch.empty_like(inp)
        return self._run(self.comm.all_reduce, inp, out)

    def custom_all_reduce(self, input: Tensor) -> Tensor | None:  # noqa: A002
        """The sum in a new tensor, or None if `should_custom_ar` says no."""
        return self.all_reduce(input) if self.should_custom_ar(input) else None

    def should_custom_all_gather(self, inp: Tensor) -> bool:
        return not self.disabled and inp.dim() > 0 and inp.device == self.device

    def custom_all_gather(self, inp: Tensor) -> Tensor | None:
        """Every rank's input along the first axis, or None."""
        if not self.should_custom_all_gather(inp):
            return None
        out = inp.new_empty(len(inp) * self.world_size, *inp.shape[1:])
        return self._run(self.comm.all_gather, inp, out)

    def should_custom_reduce_scatter(self, inp: Tensor) -> bool:
        return self.should_custom_ar(inp) and inp.dim() > 0 and len(inp) % self.world_size == 0

    def should_mnnvl_multimem_reduce_scatter(self, inp: Tensor) -> bool:
        return False

    def custom_reduce_scatter(self, inp: Tensor) -> Tensor | None:
        """This rank's rows of the sum, or None."""
        if not self.should_custom_reduce_scatter(inp):
            return None
        out = inp.new_empty(len(inp) // self.world_size, *inp.shape[1:])
        return self._run(self.comm.reduce_scatter, inp, out)

    def _run(self, collective: Callable[[Tensor, Tensor], Any], inp: Tensor, out: Tensor) -> Tensor:
        try:
            _staging.store(out, collective(_staging.readable(inp), _staging.writable(out)))
        except kingpost.Error:
            self._interrupter.needless.set()
            raise
        return out

    def close(self) -> None:
        """Waits for the calls made so far, and frees the workspace. It may be repeated."""
        self.disabled = self.original_disabled = True
        self._closer()


def _close(comm: kingpost.Communicator, watch: Watch, interrupter: Interrupter) -> None:
    interrupter.needless.set()
    watch.stop()
    comm.close()
