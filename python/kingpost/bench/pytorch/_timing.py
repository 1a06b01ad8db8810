"""How the ranks time a case together."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from kingpost.bench._graphs import REPEATS, time_in_graph

Figures = Iterator[tuple[str, float]]


def slowest(samples: list[float]) -> float:
    """The median over repeats of the slowest rank's time."""
    times = torch.tensor(samples, device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return float(statistics.median(times.tolist()))


def require(condition: object, what: str) -> None:
    if not condition:
        raise RuntimeError(f"{what} gave a wrong result")


def time_graph(step: Callable[[], object], steps: int) -> float:
    """The slowest rank's time for a step, in a graph of `steps`."""
    return slowest(time_in_graph(step, steps))


def time_host(
    call: Callable[[], object], calls: int, settle: Callable[[], object], repeats: int = REPEATS
) -> list[float]:
    samples = []
    for _ in range(repeats + 1):
        settle()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        samples.append((time.perf_counter() - start) * 1e6 / calls)
    return samples[1:]
