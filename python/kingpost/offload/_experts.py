"""A layer's experts in pinned host memory, with a cache of the most used on the GPU."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kingpost import _core
from kingpost.offload._encoding import aligned
from kingpost.offload._expert_store import Expert, ExpertStore, estimate
from kingpost.offload._memory import (
    HostBudget,
    allocate_host,
    is_capturing,
    resolve_device,
    site_of,
    whole_number,
)
from kingpost.offload._weight import check_operand

_PICK_LIMIT = 2**31 - 1024
_STAGING_BYTES = 64 << 20
_NOTHING_AHEAD = _core.OffloadAhead(0, 0, 0)


@dataclasses.dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's activation: g * sigmoid(alpha * g) * (u + 1), with g and |u| at most `limit`."""

    alpha: float
    limit: float


class ExpertStatistics(NamedTuple):
    """Since the experts were made or written."""

    picks: int
    hits: int
    """The picks that found their expert in the cache."""
    fetched_bytes: int
    early_bytes: int
    """Those of the fetched bytes that a right guess had read ahead."""


def _gating(activation: str | ClampedSwiglu) -> tuple[_core.OffloadGating, float, float]:
    if isinstance(activation, ClampedSwiglu):
        return _core.OffloadGating.clamped_swiglu, activation.alpha, activation.limit
    if activation not in ("silu", "gelu_tanh"):
        raise ValueError(
            f"activation is {activation!r}, but must be 'silu', 'gelu_tanh' or a ClampedSwiglu"
        )
    return _core.OffloadGating[activation], 0, 0


class Experts:
    """Gated experts, of which the most used lie in `gpu_bytes` on the GPU. It holds a copy.

    It reads `experts` twice, one at a time, so the sequence may load them as they are asked for.
    Unless all fit on the GPU, all lie in pinned host memory too. With `pack`, bfloat16 weights take
    11.25 to 12 bits in both memories. Neither changes a bit of the results.
    """

    def __init__(
        self,
        experts: Sequence[Expert],
        gpu_bytes: int,
        *,
        activation: str | ClampedSwiglu = "silu",
        pack: bool = True,
        device: Any = "cuda",
        budget: HostBudget | None = None,
    ) -> None:
        self._gating = _gating(activation)
        gpu_bytes = whole_number(gpu_bytes, "gpu_bytes")
        self.device = resolve_device(device)
        self._pack, self._budget = pack, HostBudget() if budget is None else budget
        # Whether a CUDA graph may hold the addresses and sizes.
        self._captured = False
        self.reads_ahead = True
        """Whether a model that decodes in graphs guesses this layer's picks."""
        store = ExpertStore(experts, pack=pack)
        self._directory_bytes = aligned(_core.offload_directory_bytes(len(store)))
        self.gpu_bytes = self._directory_bytes + min(gpu_bytes, len(store) * store.slot_bytes)
        self.host_bytes = 0
        with torch.inference_mode(False):
            self._gpu = torch.empty(self.gpu_bytes, dtype=torch.uint8, device=self.device)
        self._fill(store, experts)

    def _fill(self, store: ExpertStore, experts: Sequence[Expert]) -> None:
        """All that can fail comes before the first change."""
        cache = self._gpu[self._directory_bytes :]
        slots = min(len(cache) // store.slot_bytes, len(store))
        host_bytes = 0 if slots == len(store) else store.nbytes
        self._budget.check(host_bytes - self.host_bytes)
        host = allocate_host(store.nbytes, self.device if host_bytes else torch.device("cpu"))
        store.write(experts, host)
        directory = store.directory(host, slots, self._directory_bytes)
        if self.device.type == "cuda":
            # Kernels on any stream may still use the old bytes. The copies below are synchronous.
            torch.cuda.synchronize(self.device)
        self._gpu[: self._directory_bytes] = directory
        for index in range(slots):
            for source, place in zip(
                store.parts(host, index), store.slot(cache, index), strict=True
            ):
                place[: len(source)] = source
        self._budget.used += host_bytes - self.host_bytes
        self._store, self._host = store, host if host_bytes else None
        self.slots, self.host_bytes = slots, host_bytes
        self.hidden, self.dtype = store.hidden, store.dtype
        self._native = _core.OffloadExperts(
            store.layouts[0],
            store.layouts[1],
            len(store),
            self._gpu.data_ptr(),
            self._gpu.data_ptr() + self._directory_bytes,
            slots,
            store.room,
            _STAGING_BYTES,
            *self._gating,
        )

    def __len__(self) -> int:
        return len(self._store)

    def __reduce__(self) -> Any:
        raise TypeError("offloaded experts cannot be copied or pickled: save each expert(index)")

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """For x [tokens, hidden]: the sum of the experts that `ids` [tokens, picks] name, weighted.

        An id of -1 stands for none. One that names no expert raises ValueError: on a GPU later, but
        before this thread can use the result. `weights` are float32 or of the experts' type.
        """
        return self._run(*self._checked(x, ids, weights))

    def _checked(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As the kernels take them."""
        if isinstance(ids, Tensor) and ids.dtype == torch.int32:
            ids = ids.long()
        are_floats = isinstance(weights, Tensor) and weights.dtype == torch.float32
        check_operand(x, "x", self.dtype, self.device)
        check_operand(ids, "ids", torch.int64, self.device)
        check_operand(weights, "weights", torch.float32 if are_floats else self.dtype, self.device)
        if x.shape[1:] != (self.hidden,) or ids.dim() != 2 or len(ids) != len(x):
            raise ValueError(
                f"x and ids have the shapes {list(x.shape)} and {list(ids.shape)}, but need "
                f"[tokens, {self.hidden}] and [tokens, picks]"
            )
        if weights.shape != ids.shape:
            raise ValueError(
                f"weights has the shape {list(weights.shape)}, but ids has {list(ids.shape)}"
            )
        if self.device.type == "cpu":
            for token, pick in ((ids < -1) | (ids >= len(self))).nonzero()[:1].tolist():
                raise ValueError(
                    f"token {token} picks expert {int(ids[token, pick])}, but there are only "
                    f"experts 0 to {len(self) - 1}, and -1 for none"
                )
        return x.contiguous(), ids.contiguous(), weights.contiguous()

    def _run(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        ahead: _core.OffloadAhead = _NOTHING_AHEAD,
        arrived: int = 0,
    ) -> Tensor:
        """`arrived` is the CUDA event that follows the reading ahead."""
        tokens, picks = ids.shape
        workspace = x.new_empty(self.workspace_bytes(tokens, picks), dtype=torch.uint8)
        self._captured |= is_capturing(self.device)
        out = x.new_empty(x.shape)
        self._native.run(
            tokens,
            picks,
            x.data_ptr(),
            ids.data_ptr(),
            weights.data_ptr(),
            weights.dtype == torch.float32,
            out.data_ptr(),
            workspace.data_ptr(),
            ahead,
            arrived,
            *site_of(self.device),
        )
        return out

    def workspace_bytes(self, tokens: int, picks: int) -> int:
        """What a call takes on the GPU while it runs, beside its output."""
        return _workspace_bytes(self._native, tokens, picks)

    def statistics(self) -> ExpertStatistics:
        """Waits for the current stream."""
        return ExpertStatistics(*self._gpu[:40].view(torch.int64)[1:].tolist())

    def expert(self, index: int) -> Expert:
        """Its weights on the CPU, bit for bit. Quantised ones come as the kernels see them."""
        index = range(len(self))[index]
        if self._host is not None:
            return self._store.read(index, self._store.parts(self._host, index))
        slot = self._store.slot(self._gpu[self._directory_bytes :], index)
        return self._store.read(index, [each.cpu() for each in slot])

    def check_writable(self) -> None:
        """Raises what `write` would, as far as that does not depend on the new values."""
        if self._store.is_quantised:
            raise RuntimeError(
                "these offloaded experts are quantised, and cannot hold other values: keep an "
                "adapter unmerged, or change the weights before they are quantised"
            )
        if is_capturing(self.device):
            raise RuntimeError(
                "the host writes offloaded experts, so a CUDA graph cannot record that: "
                "write them before or after the capture"
            )
        if self._captured:
            raise RuntimeError(
                "a CUDA graph has captured these offloaded experts, and new values would lie "
                "elsewhere: delete the graph, call kingpost.offload.forget_graphs(model), write, "
                "and capture again"
            )

    def write(self, experts: Sequence[Expert]) -> None:
        """Takes all the new values, or none. The host holds both for a moment."""
        self.check_writable()
        store = ExpertStore(experts, pack=self._pack)
        if store.form != self._store.form:
            raise ValueError(f"the new experts are {store.form}, but these stay {self._store.form}")
        self._fill(store, experts)

    def forget_graphs(self) -> None:
        """Declares that no CUDA graph captured so far will run these experts again."""
        self._captured = False


def _workspace_bytes(layer: _core.OffloadExperts, tokens: int, picks: int) -> int:
    if tokens * max(picks, 1) > _PICK_LIMIT:
        raise ValueError(f"{tokens} tokens have {picks} picks each, but the limit is {_PICK_LIMIT}")
    return layer.workspace_bytes(tokens, picks)


def expert_bytes(expert: Expert, pack: bool = True) -> int:
    """About what one like it takes in either memory. It reads no values."""
    return sum(estimate(expert, pack=pack)[1])


def experts_workspace_bytes(expert: Expert, tokens: int, picks: int) -> int:
    """An upper bound on `Experts.workspace_bytes` for any number like it. It reads no values."""
    (first, second), room = estimate(expert, pack=False)
    count = _core.OFFLOAD_EXPERT_LIMIT
    layer = _core.OffloadExperts(
        first, second, count, 0, 0, 0, room, _STAGING_BYTES, *_gating("silu")
    )
    # Packed experts may fill the staging slots better.
    return _workspace_bytes(layer, tokens, picks) + sum(room)
