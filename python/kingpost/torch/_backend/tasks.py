"""torch.distributed's collectives as calls on a communicator.

Each function checks its arguments at once and returns a task, which runs when its turn has come: on
another thread or stream, if the call is asynchronous.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from kingpost._core import Communicator
from kingpost.torch._backend.reduction import reduction_for
from kingpost.torch._staging import pack, readable, room_for, store, unpack, writable

Task = Callable[[Communicator], object]
Tensors = Sequence[Tensor]


def in_turn(tasks: Sequence[Task]) -> Task:
    """One task that runs them all."""
    return tasks[0] if len(tasks) == 1 else lambda comm: [task(comm) for task in tasks]


def all_reduce(x: Tensor, op: Any) -> Task:
    reduction = reduction_for("all_reduce", op, x.dtype)
    return lambda comm: reduction.run(comm, comm.all_reduce, x, x)


def reduce(x: Tensor, root: int, op: Any) -> Task:
    reduction = reduction_for("reduce", op, x.dtype)

    def task(comm: Communicator) -> None:
        collective = functools.partial(comm.reduce, root=root)
        reduction.run(comm, collective, x, x if comm.rank == root else None)

    return task


def broadcast(x: Tensor, root: int) -> Task:
    def task(comm: Communicator) -> None:
        if comm.rank == root:
            comm.broadcast(readable(x), root)
        else:
            store(x, comm.broadcast(writable(x), root))

    return task


def all_gather(out: Tensor, x: Tensor, size: int) -> Task:
    _require_parts("all_gather_into_tensor", "output", out, "input", x, size)
    return lambda comm: store(out, comm.all_gather(readable(x), writable(out)))


def all_gather_list(outs: Tensors, x: Tensor, rank: int, size: int) -> Task:
    counts = _counts_of("all_gather", outs, x, rank, size)
    return lambda comm: unpack(outs, comm.all_gather(readable(x), room_for(outs), counts=counts))


def reduce_scatter(out: Tensor, x: Tensor, op: Any, size: int) -> Task:
    _require_parts("reduce_scatter_tensor", "input", x, "output", out, size)
    reduction = reduction_for("reduce_scatter_tensor", op, x.dtype)
    return lambda comm: reduction.run(comm, comm.reduce_scatter, x, out, comm.rank * out.numel())


def reduce_scatter_list(out: Tensor, xs: Tensors, op: Any, rank: int, size: int) -> Task:
    counts = _counts_of("reduce_scatter", xs, out, rank, size)
    reduction = reduction_for("reduce_scatter", op, out.dtype)
    if counts is not None and out.is_complex():
        counts = [2 * count for count in counts]
    start = sum(x.numel() for x in xs[:rank])

    def task(comm: Communicator) -> None:
        collective = functools.partial(comm.reduce_scatter, counts=counts)
        reduction.run(comm, collective, pack(xs), out, start)

    return task


def gather(out: Tensor | None, x: Tensor, root: int, size: int) -> Task:
    """`out` is None except on the root."""
    if out is None:
        return lambda comm: comm.gather(readable(x), None, root)
    _require_parts("gather", "output", out, "input", x, size)

    def task(comm: Communicator) -> None:
        staged = writable(out)
        comm.gather(readable(x), staged, root)
        store(out, staged)

    return task


def gather_list(outs: Tensors, x: Tensor, root: int, size: int) -> Task:
    """On the root."""
    _require_equal("gather", outs, x, root, size)

    def task(comm: Communicator) -> None:
        packed = room_for(outs)
        comm.gather(readable(x), packed, root)
        unpack(outs, packed)

    return task


def scatter(out: Tensor, xs: Tensors | None, root: int, size: int) -> Task:
    """`xs` is None except on the root."""
    if xs is not None:
        _require_equal("scatter", xs, out, root, size)
    return lambda comm: store(out, comm.scatter(pack(xs) if xs else None, writable(out), root))


def all_to_all(
    out: Tensor, x: Tensor, out_rows: Sequence[int], x_rows: Sequence[int], size: int
) -> Task:
    _require_type("all_to_all_single", [out], x)
    sent = _split("input", x, x_rows, size)
    received = _split("output", out, out_rows, size)
    counts: dict[str, Any] = {}
    if len(out_rows) or len(x_rows):
        counts = {"send_counts": sent, "recv_counts": received}
    else:
        _require_parts("all_to_all_single", "output", out, "input", x, 1)
    return lambda comm: store(out, comm.all_to_all(readable(x), writable(out), **counts))


def all_to_all_list(outs: Tensors, xs: Tensors, size: int) -> Task:
    _require_length("all_to_all", outs, size)
    _require_length("all_to_all", xs, size)
    _require_type("all_to_all", [*outs, *xs], xs[0])
    # Other ranks' parts may be unequal although this rank's are not, so counts are always given.
    sent, received = [x.numel() for x in xs], [out.numel() for out in outs]
    return lambda comm: unpack(
        outs, comm.all_to_all(pack(xs), room_for(outs), send_counts=sent, recv_counts=received)
    )


def exchange(sends: Sequence[tuple[Tensor, int]], recvs: Sequence[tuple[Tensor, int]]) -> Task:
    def task(comm: Communicator) -> None:
        staged = [(writable(out), peer) for out, peer in recvs]
        comm.exchange([(readable(x), peer) for x, peer in sends], staged)
        for (out, _), (values, _) in zip(recvs, staged, strict=True):
            store(out, values)

    return task


def _require_type(call: str, tensors: Tensors, like: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != like.dtype:
            raise TypeError(f"kingpost: {call} got both {tensor.dtype} and {like.dtype}")


def _require_length(call: str, tensors: Tensors, size: int) -> None:
    if len(tensors) != size:
        raise ValueError(
            f"kingpost: {call} needs a tensor for each of the {size} ranks, not {len(tensors)}"
        )


def _require_parts(
    call: str, whole_name: str, whole: Tensor, part_name: str, part: Tensor, parts: int
) -> None:
    _require_type(call, [whole], part)
    if whole.numel() != parts * part.numel():
        raise ValueError(
            f"kingpost: {call}'s {whole_name} has {whole.numel()} elements, but its {part_name} "
            f"has {part.numel()}, so it needs {parts * part.numel()}"
        )


def _counts_of(call: str, parts: Tensors, own: Tensor, rank: int, size: int) -> list[int] | None:
    """None if they are equal. Every rank lists the same parts, so all decide alike."""
    _require_length(call, parts, size)
    _require_type(call, parts, own)
    _require_parts(call, f"list entry {rank}", parts[rank], "tensor", own, 1)
    counts = [part.numel() for part in parts]
    return counts if len(set(counts)) > 1 else None


def _require_equal(call: str, parts: Tensors, own: Tensor, rank: int, size: int) -> None:
    if counts := _counts_of(call, parts, own, rank, size):
        raise ValueError(f"kingpost: {call} needs tensors of one size, but they have {counts}")


def _split(name: str, tensor: Tensor, rows: Sequence[int], size: int) -> list[int]:
    """The elements for each rank, when `rows` divides the first axis."""
    total = tensor.shape[0] if tensor.dim() else 1
    if len(rows) == 0:
        if total % size != 0:
            raise ValueError(
                f"kingpost: all_to_all_single's {name} has {total} rows, which is no multiple of "
                f"the {size} ranks: give {name}_split_sizes"
            )
        rows = [total // size] * size
    elif len(rows) != size or min(rows) < 0 or sum(rows) != total:
        raise ValueError(
            f"kingpost: all_to_all_single's {name}_split_sizes is {list(rows)}, but must divide "
            f"{total} rows among {size} ranks"
        )
    return [int(count) * math.prod(tensor.shape[1:]) for count in rows]
