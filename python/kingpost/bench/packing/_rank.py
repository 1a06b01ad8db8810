"""One rank, with a communicator that packs and one that does not. Rank 0 prints rows as JSON."""

import json
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Literal

import torch

import kingpost
from kingpost import Communicator, _core

_REPEATS = 5
_BATCH_BYTES = 64 << 20

_Call = Callable[[Communicator, torch.Tensor, torch.Tensor], object]


def _part(comm: Communicator, whole: torch.Tensor) -> torch.Tensor:
    return whole[: len(whole) // comm.size]


def _pass_on(comm: Communicator, x: torch.Tensor, out: torch.Tensor) -> None:
    """To the rank at the same place in the other half."""
    step = comm.size // 2
    comm.exchange([(x, (comm.rank + step) % comm.size)], [(out, (comm.rank - step) % comm.size)])


_CALLS: dict[str, _Call] = {
    "all_reduce": lambda comm, x, out: comm.all_reduce(x, out),
    "all_gather": lambda comm, x, out: comm.all_gather(_part(comm, x), out),
    "reduce_scatter": lambda comm, x, out: comm.reduce_scatter(x, _part(comm, out)),
    "all_to_all": lambda comm, x, out: comm.all_to_all(x, out),
    "exchange": _pass_on,
}


def _inputs(
    path: str, sizes: list[int], rank: int, ranks: int
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each rank starts elsewhere in a sample."""
    torch.manual_seed(rank)
    for size in sizes:
        count = size // 2 // ranks * ranks
        yield "normal", torch.randn(count, device="cuda").bfloat16()
        noise = torch.randint(-(1 << 15), 1 << 15, (count,), dtype=torch.int16, device="cuda")
        yield "random bits", noise.view(torch.bfloat16)
    for name, sample in torch.load(path).items():
        for size in sizes:
            if size <= sample.nbytes:
                turned = sample.cuda().roll(len(sample) // ranks * rank + 4096 * rank)
                yield name, turned[: size // sample.itemsize // ranks * ranks]


def _over_ranks(comm: Communicator, own: float, op: Literal["sum", "max"]) -> float:
    return float(comm.all_reduce(torch.tensor([own], dtype=torch.float64, device="cuda"), op=op))


def _time_batch(comm: Communicator, call: _Call, x: torch.Tensor, out: torch.Tensor) -> float:
    calls = min(max(_BATCH_BYTES // x.nbytes, 2), 8)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call(comm, x, out)
    start.record()
    for _ in range(calls):
        call(comm, x, out)
    end.record()
    end.synchronize()
    return _over_ranks(comm, start.elapsed_time(end) * 1e3 / calls, "max")


def _measure(comms: list[Communicator], name: str, x: torch.Tensor) -> dict[str, float]:
    """The two take turns. The share of bytes is counted over TCP, and by the format otherwise."""
    outs = [torch.zeros_like(x) for _ in comms]
    before = [comm.network_stats().bytes for comm in comms]
    times = [
        [_time_batch(comm, _CALLS[name], x, out) for comm, out in zip(comms, outs, strict=True)]
        for _ in range(_REPEATS)
    ]
    if not torch.equal(*(out.view(torch.int16) for out in outs)):
        sys.exit(f"packing changed the bits of {name}")
    sent = [comm.network_stats().bytes - first for comm, first in zip(comms, before, strict=True)]
    if max(comms[0].hosts) == 0:
        moved = [x, outs[0]] if name == "all_reduce" and comms[0].size > 2 else [x]
        packed_bytes = sum(_core.packed_bytes(each[: 1 << 20].cpu()) for each in moved)
        sent = [sum(each[: 1 << 20].nbytes for each in moved), packed_bytes]
    plain, packed = (statistics.median(each) for each in zip(*times, strict=True))
    totals = [_over_ranks(comms[0], each, "sum") for each in sent]
    return {"bytes": x.nbytes, "plain": plain, "packed": packed, "share": totals[1] / totals[0]}


def _main(link: str, path: str, *mebibytes: str) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if link == "tcp":
        os.environ["KINGPOST_HOST_ID"] = f"host {2 * rank // ranks}"
    else:
        os.environ["KINGPOST_MEMORY"] = "host"
    torch.cuda.set_device(rank % torch.cuda.device_count())
    comms = []
    for setting in ("0", "1"):
        os.environ["KINGPOST_PACK"] = setting
        comms.append(kingpost.init(device=f"cuda:{torch.cuda.current_device()}", timeout=30))
    rows = [
        {"values": values, "call": name, **_measure(comms, name, x)}
        for values, x in _inputs(path, [int(each) << 20 for each in mebibytes], rank, ranks)
        for name in _CALLS
        if values != "random bits" or "reduce" not in name
    ]
    for comm in comms:
        comm.close()
    if rank == 0:
        print(json.dumps({"rows": rows}))


if __name__ == "__main__":
    _main(*sys.argv[1:])
