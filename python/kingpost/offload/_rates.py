"""Measures how fast the linear kernel reads each memory."""

from typing import Any

import torch

from kingpost.offload._memory import resolve_device
from kingpost.offload._planner import Rates
from kingpost.offload._weight import Weight

_COLUMNS = 4096


def _rate(size: int, host_fraction: float, device: torch.device) -> float:
    rows = max(size // (2 * _COLUMNS), 16)
    zero = torch.zeros(1, 1, dtype=torch.bfloat16, device="cpu")
    weight = Weight(zero.expand(rows, _COLUMNS), host_fraction, pack=False, device=device)
    x = zero.new_zeros(_COLUMNS, device=device)
    with torch.cuda.device(device):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        for event in events:
            for _ in range(5):
                weight.linear(x)
            event.record()
        events[-1].synchronize()
    seconds = min(events[i].elapsed_time(events[i + 1]) for i in range(3)) / 5e3
    return float(2 * rows * _COLUMNS / seconds)


def measure_rates(device: Any = "cuda", *, gpu_bytes: int = 256 << 20) -> Rates:
    """It takes about `gpu_bytes` for a moment. With much less it measures the GPU's cache."""
    device = resolve_device(device)
    if device.type == "cpu":
        raise ValueError("device is cpu, which has no link to measure: give rates")
    return Rates(_rate(gpu_bytes, 0, device), _rate(32 << 20, 1, device))
