"""Reads the several forms in which torch and its users pass a group's arguments."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

_BATCH_CODE = dist.batch_isend_irecv.__code__


def length_of_batch(frame: Any) -> int:
    """The number of messages, if this is the frame of `batch_isend_irecv`, and otherwise 0.

    Older versions hand a Python group that batch one message at a time. As kernels of their own, a
    send and a receive that share a hardware queue would wait for each other.
    """
    in_batch = frame is not None and frame.f_code is _BATCH_CODE
    return len(frame.f_locals["p2p_op_list"]) if in_batch else 0


def op_of(opts: Any) -> Any:
    """Callers pass options, an operator or neither."""
    if type(opts) in (dist.ReduceOp, dist.ReduceOp.RedOpType):
        return opts
    return getattr(opts, "reduceOp", dist.ReduceOp.SUM)


def plain(tensors: Sequence[Any]) -> list[Tensor]:
    """Waits for the results of functional collectives among them."""
    return [each.trigger_wait() if hasattr(each, "trigger_wait") else each for each in tensors]


def single(call: str, tensors: Any) -> Tensor:
    """torch passes a list with a tensor for each of a process's GPUs, which is always one."""
    if isinstance(tensors, Tensor):
        tensors = [tensors]
    if len(tensors) != 1:
        raise NotImplementedError(f"kingpost: {call} takes one tensor a rank, not {len(tensors)}")
    return plain(tensors)[0]


def single_list(call: str, lists: Any) -> list[Tensor]:
    if len(lists) == 0 or isinstance(lists[0], Tensor):
        return plain(lists)
    if len(lists) != 1:
        raise NotImplementedError(f"kingpost: {call} takes one list a rank, not {len(lists)}")
    return plain(lists[0])
