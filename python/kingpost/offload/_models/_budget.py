"""Divides the GPU's budget among a model's parts, and all that it needs beside them."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from kingpost.offload._guesses import GUESSED_BYTES
from kingpost.offload._memory import format_bytes
from kingpost.offload._models._parts import (
    ExpertsPart,
    Held,
    MatrixPart,
    Part,
    StreamedPart,
    allocated_bytes,
)
from kingpost.offload._models._working import working_bytes
from kingpost.offload._options import Options
from kingpost.offload._planner import Plan, Rates, plan
from kingpost.offload._read_ahead import READ_AHEAD_BYTES

# cuBLAS's workspace, the linear layer's own or attention's blocks, and the pages that torch's
# allocator has part used.
_WORKSPACE_BYTES = 128 << 20
# cuBLAS's workspace for the stream on which graphs are captured.
_GRAPH_BYTES = 34 << 20
# The part used page of each layer's cache of experts.
_PAGE_BYTES = 2 << 20


def _transit_bytes(parts: Sequence[Part], host_units: Sequence[int]) -> int:
    """For what is copied from host memory: the ring that reads ahead, and one streamed tensor."""
    read = [x for x, host in zip(parts, host_units, strict=True) if host and x.operation.reads]
    streamed = (each.operation.unit_bytes for each in read if isinstance(each, StreamedPart))
    has_ring = any(isinstance(each, MatrixPart) for each in read)
    return has_ring * READ_AHEAD_BYTES + max(streamed, default=0)


class TooSmall(ValueError):
    """A budget below `least_bytes`."""

    least_bytes: int


class Budget:
    """It raises TooSmall if `gpu_bytes` is too little, wherever the parts lie."""

    def __init__(
        self, models: list[Any], parts: list[Part], resident: list[Held], options: Options
    ) -> None:
        self._parts, self._gpu_bytes = parts, options.gpu_bytes
        tokens, batch = options.max_tokens, options.max_batch
        experts = [each for each in parts if isinstance(each, ExpertsPart)]
        small = sum(allocated_bytes(each.tensor.nbytes) for each in resident)
        workspace = _WORKSPACE_BYTES + _PAGE_BYTES * len(experts)
        if options.graphs:
            workspace += _GRAPH_BYTES + GUESSED_BYTES * bool(experts)
        working = sum(working_bytes(each, tokens, batch) for each in models)
        working += max((each.workspace_bytes for each in experts), default=0)
        self._fixed = small + workspace + working
        self._transit = _transit_bytes(parts, [each.operation.units for each in parts])
        if self._gpu_bytes < (least := self._fixed + self._transit):
            error = TooSmall(
                f"gpu_bytes is {self._gpu_bytes} ({format_bytes(self._gpu_bytes)}), but even with "
                f"every matrix in host memory it takes {least} ({format_bytes(least)}): "
                f"{format_bytes(small)} of small tensors, "
                f"{format_bytes(workspace + self._transit)} of workspace, and "
                f"{format_bytes(working)} of cache and activations for "
                f"max_batch={batch} and max_tokens={tokens}"
            )
            error.least_bytes = least
            raise error

    def _plan(self, transit: int, rates: Rates) -> Plan:
        operations = (each.operation for each in self._parts)
        reserved = self._fixed + transit
        return plan(operations, gpu_bytes=self._gpu_bytes, rates=rates, reserved_bytes=reserved)

    def divide(self, rates: Rates) -> Plan:
        """Room for transit that a first plan turns out not to need goes to the parts."""
        first = self._plan(self._transit, rates)
        needed = _transit_bytes(self._parts, first.host_units)
        second = self._plan(needed, rates)
        return second if _transit_bytes(self._parts, second.host_units) <= needed else first


def use_expandable_segments() -> None:
    """Has torch's allocator join free blocks, unless the user has configured it.

    A cache grows by a token a step. With fixed segments, torch would keep one of each earlier size
    for every layer, and so hold many times the budget.
    """
    if not any(os.environ.get(each) for each in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def check_free(device: torch.device, needed: int) -> None:
    """Raises MemoryError unless the GPU has so much."""
    if device.type == "cpu":
        return
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + cached
    if needed > free:
        raise MemoryError(
            f"the plan takes {format_bytes(needed)} on {device}, but only {format_bytes(free)} "
            "is free: lower gpu_bytes"
        )
