"""Times torch code in CUDA graphs."""

from collections.abc import Callable

import torch

REPEATS = 7


def time_in_graph(step: Callable[[], object], steps: int) -> list[float]:
    """Samples of microseconds a step. A warm replay is followed at once by a timed one."""
    step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(steps):
            step()
    samples = []
    for _ in range(REPEATS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        torch.cuda.synchronize()
        samples.append(start.elapsed_time(end) * 1e3 / steps)
    return samples
