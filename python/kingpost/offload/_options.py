"""The arguments that `apply` and `load` share."""

import dataclasses
from typing import Any

from kingpost.offload._memory import whole_number
from kingpost.offload._planner import Rates


@dataclasses.dataclass
class Options:
    """Checked, but for `device`: a budget that is too small is named first."""

    gpu_bytes: int
    max_tokens: int
    max_batch: int
    host_bytes: int | None
    pack: bool
    graphs: bool
    rates: Rates | None
    device: Any
    verbose: bool

    def __post_init__(self) -> None:
        self.gpu_bytes = whole_number(self.gpu_bytes, "gpu_bytes")
        self.max_tokens = whole_number(self.max_tokens, "max_tokens", 1)
        self.max_batch = whole_number(self.max_batch, "max_batch", 1)
        if self.host_bytes is not None:
            self.host_bytes = whole_number(self.host_bytes, "host_bytes")
