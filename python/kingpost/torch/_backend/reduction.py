"""Expresses torch's reduction operators and types by those that the library has."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kingpost._core import Communicator
from kingpost.torch import _staging

_KINDS = {kind.value: name for name, kind in dist.ReduceOp.RedOpType.__members__.items()}
_NAMES = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
}
_ON_BOOL = {"SUM": "max", "MAX": "max", "BOR": "max", "PRODUCT": "min", "MIN": "min", "BAND": "min"}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_WIDENED = (torch.int16, torch.uint16)


def reduction_for(call: str, op: Any, dtype: torch.dtype) -> "Reduction":
    """`op` is a `ReduceOp`, or one of its constants."""
    kind = getattr(op, "op", op).value
    if _KINDS[kind] == "PREMUL_SUM":
        return Reduction(call, kind, dtype, op.__getstate__()[1])
    return _without_factor(call, kind, dtype)


class Reduction:
    """One `ReduceOp` on one dtype. Making it refuses a pair that has no meaning."""

    def __init__(self, call: str, number: int, dtype: torch.dtype, factor: Any = None) -> None:
        kind = _KINDS[number]
        self._factor = factor
        self._name = (_ON_BOOL if dtype == torch.bool else _NAMES).get(kind)
        self._fold = _BITWISE.get(kind) if self._name is None else None
        if self._fold is not None:
            known = not dtype.is_floating_point and not dtype.is_complex
        elif dtype.is_complex:
            known = self._name in ("sum", "avg")
        else:
            known = self._name is not None and (self._factor is None or dtype.is_floating_point)
        self._is_native = dtype.is_floating_point and self._factor is None
        if not known:
            raise TypeError(f"kingpost: {call} has no ReduceOp.{kind} for {dtype}")

    def run(
        self,
        comm: Communicator,
        collective: Callable[..., object],
        x: Tensor,
        out: Tensor | None,
        start: int = 0,
    ) -> None:
        """Calls `collective(x, out, op=...)`. `out` gets the result's elements from `start` on."""
        source = _staging.readable(x)
        if self._is_native and source is out:
            collective(out, out, op=self._name)
            return
        if self._fold is not None:
            whole = _fold_bytes(comm, self._fold, source)
            if out is not None:
                _staging.store(out, whole[start : start + out.numel()])
            return
        if self._factor is not None:
            source = (source.detach() * self._factor).to(x.dtype)
        if x.dtype in _WIDENED:
            source = source.to(torch.int32)
            target = None if out is None else source.new_empty(out.shape)
        else:
            target = None if out is None else _staging.writable(out)
        collective(
            _as_numbers(source), None if target is None else _as_numbers(target), op=self._name
        )
        if out is not None and target is not None:
            _staging.store(out, target)


_without_factor = functools.cache(Reduction)


def _as_numbers(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.bool:
        return tensor.view(torch.uint8)
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def _fold_bytes(comm: Communicator, fold: Callable[..., Tensor], x: Tensor) -> Tensor:
    """The library has no bitwise operators, so each rank combines a copy of every input."""
    every = comm.all_gather(x, x.new_empty(comm.size, x.numel()))
    if x.numel() == 0:
        return every[0]
    return functools.reduce(fold, every.view(torch.uint8).unbind()).view(x.dtype)
