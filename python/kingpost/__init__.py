"""Collectives for GPUs and CPUs that give the same bits every time and never hang."""

from kingpost import _core
from kingpost._core import (
    CoherentRegion,
    Communicator,
    RemoteWindow,
    Window,
    WindowArray,
    built_with_cuda,
    gpu_count,
)
from kingpost._errors import CallMismatch, Error, PeerLost, PeerTimeout
from kingpost._init import init, local
from kingpost._records import CallRecord, NetworkStats, RegionStats, Stats

__version__: str = _core.version()

__all__ = [
    "CallMismatch",
    "CallRecord",
    "CoherentRegion",
    "Communicator",
    "Error",
    "NetworkStats",
    "PeerLost",
    "PeerTimeout",
    "RegionStats",
    "RemoteWindow",
    "Stats",
    "Window",
    "WindowArray",
    "built_with_cuda",
    "gpu_count",
    "init",
    "local",
]
