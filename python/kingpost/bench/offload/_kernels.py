"""The linear layer and attention. Each call finds its operands outside the GPU's cache."""

import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kingpost import offload
from kingpost.bench._graphs import time_in_graph

SHAPES = [(28672, 7168), (14336, 4096), (4096, 14336), (4096, 4096)]
TOKENS = (1, 16, 64)
FRACTIONS = (0, 0.015, 0.1, 0.5)
# Batch, key heads, query heads of each, head size, and keys.
ATTENTIONS = [(32, 8, 4, 128, 4096), (1, 8, 8, 128, 131072), (16, 32, 1, 64, 4096)]
_CYCLE_BYTES = 256 << 20


class Limits(NamedTuple):
    """Bytes a microsecond: the best that anything reached from each memory, and cudaMemcpy's."""

    gpu: float
    link: float
    copy: float

    def bound(self, gpu_bytes: float, host_bytes: float) -> float:
        return max(gpu_bytes / self.gpu, host_bytes / self.link)


def time_calls(calls: list[Callable[[], object]], rounds: int = 2) -> float:
    """Microseconds a call, when they take turns."""
    samples = time_in_graph(lambda: [call() for call in calls], rounds)
    return statistics.median(samples) / len(calls)


def random(*shape: int) -> Tensor:
    """Normal bfloat16 values on the GPU."""
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def measure_limits() -> Limits:
    """Prints them too."""
    matrix, x = random(1 << 17, 8192), random(1, 8192)
    part = matrix[: 1 << 13]
    pinned = part.cpu().pin_memory()

    def rate(operand: Tensor, call: Callable[..., object], *arguments: object) -> float:
        return operand.nbytes / time_calls([functools.partial(call, *arguments)])

    own = rate(matrix, offload.Weight(matrix, 0).linear, x)
    cublas = rate(matrix, torch.nn.functional.linear, x, matrix)
    read = rate(part, offload.Weight(part, 1, pack=False).linear, x)
    copy = rate(part, part.copy_, pinned, True)
    print(f"GPU memory, GB/s: {own / 1e3:.0f} by the linear kernel, {cublas / 1e3:.0f} by cuBLAS")
    print(f"The link, GB/s: {read / 1e3:.1f} by the linear kernel, {copy / 1e3:.1f} by cudaMemcpy")
    return Limits(max(own, cublas), max(read, copy), copy)


def linear(limits: Limits) -> None:
    """A perfect prefetcher takes as long as cuBLAS or as the copy, whichever is longer."""
    print("\nLinear layers, bfloat16, times in microseconds")
    names = ("host", "tokens", "plain", "of bound", "packed", "of bound", "peer", "speed-up")
    print(f"{'rows x columns':16}" + "".join(f"{name:>10}" for name in names))
    for rows, columns in SHAPES:
        matrices = [random(rows, columns) for _ in range(-(-_CYCLE_BYTES // (2 * rows * columns)))]
        on_host = [each.cpu() for each in matrices]
        inputs = [random(tokens, columns) / columns**0.5 for tokens in TOKENS]
        cublas = [
            time_calls([functools.partial(torch.nn.functional.linear, x, w) for w in matrices], 5)
            for x in inputs
        ]
        for fraction in FRACTIONS:
            forms = [
                [offload.Weight(each, fraction, pack=pack) for each in on_host]
                for pack in (False, True)
            ]
            for x, resident in zip(inputs, cublas, strict=True):
                line = f"{f'{rows} x {columns}':16}{fraction:10.1%}{len(x):10}"
                for weights in forms:
                    first = weights[0]
                    torch.testing.assert_close(
                        first.linear(x), x @ matrices[0].T, atol=0.05, rtol=0
                    )
                    calls = [functools.partial(each.linear, x) for each in weights]
                    time = time_calls([*calls], 5 if fraction < 0.1 else 2)
                    bound = limits.bound(first.gpu_bytes, first.host_bytes)
                    line += f"{time:10.1f}{bound / time:10.1%}"
                peer = max(resident, forms[0][0].host_bytes / limits.copy)
                print(f"{line}{peer:10.1f}{peer / time:10.2f}", flush=True)


def attention(limits: Limits) -> None:
    """Every sequence fills the cache."""
    print("\nDecode attention, bfloat16, times in microseconds")
    print(f"{'batch, heads, group, size, keys':34}{'host':>10}{'time':>10}{'of bound':>10}")
    for shape in ATTENTIONS:
        batch, heads, group, size, tokens = shape
        keys, values = random(2, batch, heads, tokens, size)
        queries = random(batch, heads, group, size)
        expected = torch.nn.functional.scaled_dot_product_attention(queries, keys, values)
        for fraction in FRACTIONS:
            far = round(tokens * fraction)
            cache = offload.KVCache(batch, heads, size, gpu_tokens=tokens - far, host_tokens=far)
            cache.append(keys, values)
            call = functools.partial(offload.attention, queries.flatten(1, 2), cache)
            torch.testing.assert_close(call(), expected.flatten(1, 2), atol=2e-3, rtol=0.02)
            time = time_calls([call], 5 if fraction < 0.1 else 2)
            each = 2 * keys.nbytes / tokens
            bound = limits.bound(each * (tokens - far), each * far)
            print(f"{shape!s:34}{fraction:10.1%}{time:10.1f}{bound / time:10.1%}", flush=True)
