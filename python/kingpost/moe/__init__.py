"""Mixture of experts: balancing on the exact load, and the traffic of tokens and weights.

`Layer`, `swiglu` and `grouped_matmul` import torch when they are first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kingpost.moe._balance import Plan, Rerouted, count, plan, reroute
from kingpost.moe._group import Group, Route
from kingpost.moe._trace import Record, Trace, TraceWriter, read_trace

if TYPE_CHECKING:
    from kingpost.moe._layer import Layer as Layer
    from kingpost.moe._layer import grouped_matmul as grouped_matmul
    from kingpost.moe._layer import swiglu as swiglu

__all__ = [
    "Group",
    "Plan",
    "Record",
    "Rerouted",
    "Route",
    "Trace",
    "TraceWriter",
    "count",
    "plan",
    "read_trace",
    "reroute",
]


def __getattr__(name: str) -> Any:
    if name in ("Layer", "grouped_matmul", "swiglu"):
        return getattr(importlib.import_module("kingpost.moe._layer"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
