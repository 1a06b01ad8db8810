"""transformers' modules of experts, over the library's Experts.

Nearly all of its families have one interface: parameters that stack the experts along the first
axis, and a forward that takes tokens, picks and weights.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kingpost.offload._expert_store import Expert
from kingpost.offload._experts import ClampedSwiglu, Experts
from kingpost.offload._guesses import call_experts
from kingpost.offload._layers import Offloaded
from kingpost.offload._memory import TYPES
from kingpost.offload._models._source import Source

# The fields of an Expert that each parameter holds.
_FIELDS = {
    "gate_up_proj": ("gate", "up"),
    "down_proj": ("down",),
    "gate_up_proj_bias": ("gate_bias", "up_bias"),
    "down_proj_bias": ("down_bias",),
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a module holds its experts, and what they compute."""

    is_transposed: bool
    is_interleaved: bool
    """Whether the rows of gate and up alternate."""
    activation: Any

    def halves(self, rows: int) -> tuple[slice, slice]:
        if self.is_interleaved:
            return slice(0, None, 2), slice(1, None, 2)
        return slice(rows // 2), slice(rows // 2, None)

    def fields(self, name: str, source: Source, index: int) -> dict[str, Any]:
        """What the parameter `name` holds of an expert."""
        transposed = self.is_transposed and not name.endswith("bias")
        parts = source.matrices(index, transposed=transposed)
        if len(parts) < len(_FIELDS[name]):
            parts = [parts[0][each] for each in self.halves(parts[0].shape[0])]
        return dict(zip(_FIELDS[name], parts, strict=True))


def _activations(module: Any) -> dict[Any, Callable[[Tensor, Tensor], Tensor]]:
    def clamped(gate: Tensor, up: Tensor) -> Tensor:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return gate * (alpha * gate).sigmoid() * (up + 1)

    known: dict[Any, Callable[[Tensor, Tensor], Tensor]] = {
        "silu": lambda gate, up: nn.functional.silu(gate) * up,
        "gelu_tanh": lambda gate, up: nn.functional.gelu(gate, approximate="tanh") * up,
    }
    alpha, limit = (getattr(module, each, 0.0) for each in ("alpha", "limit"))
    if all(isinstance(each, (int, float)) and each > 0 for each in (alpha, limit)):
        known[ClampedSwiglu(alpha, limit)] = clamped
    return known


def layout_of(module: Any) -> Layout | None:
    """None unless `module` holds experts that the kernel computes as its own code does."""
    if not getattr(module, "has_gate", False) or not hasattr(module, "is_transposed"):
        return None
    names = {name for name in _FIELDS if module.has_bias or not name.endswith("bias")}
    types = {each.dtype for each in module.parameters()}
    if set(module.state_dict()) != names or len(types) != 1 or types.pop() not in TYPES:
        return None
    if "forward" in vars(module) or getattr(module, "has_post_expert_norm", False):
        return None
    # Families differ in code, not in settings. These values pass any limit that one may have.
    rows = module.gate_up_proj.shape[2 if module.is_transposed else 1]
    probe = torch.randn(16, rows, generator=torch.Generator().manual_seed(0), device="cpu")
    probe *= torch.logspace(-1, 4, 16, device="cpu")[:, None]
    expected = module._apply_gate(probe.clone())
    for interleaved, (name, function) in itertools.product(
        (False, True), _activations(module).items()
    ):
        layout = Layout(module.is_transposed, interleaved, name)
        result = function(*(probe[:, each] for each in layout.halves(rows)))
        if result.shape == expected.shape and torch.allclose(result, expected, 1e-5, 1e-5):
            return layout
    return None


class LazyExperts(Sequence[Expert]):
    """Reads an expert from the sources of a module's parameters whenever it is asked for."""

    def __init__(self, layout: Layout, sources: Mapping[str, Source], count: int) -> None:
        self._layout, self._sources, self._count = layout, sources, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        index = range(self._count)[index]
        parts = (self._layout.fields(*each, index) for each in self._sources.items())
        return Expert(**{field: value for part in parts for field, value in part.items()})


class Stack:
    """The store of one parameter of a module of experts."""

    def __init__(
        self, experts: Experts, layout: Layout, name: str, form: Tensor, device: torch.device
    ) -> None:
        self.experts, self._layout, self._name = experts, layout, name
        self.shape, self.dtype, self.device = form.shape, form.dtype, device
        self._values: Callable[[], Any] = lambda: None
        # Captured experts refuse every write themselves.
        self._captured = False

    def part_of(self, expert: Expert, device: torch.device) -> Tensor:
        """What the parameter holds of one dense expert, as the model lays it out."""
        out = torch.empty((1, *self.shape[1:]), dtype=self.dtype, device=device)
        for field, view in self._layout.fields(self._name, Source(out), 0).items():
            view.copy_(getattr(expert, field))
        return out[0]

    def to_tensor(self) -> Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for index in range(len(out)):
            out[index] = self.part_of(self.experts.expert(index), out.device)
        return out

    def _check_writable(self) -> None:
        self.experts.check_writable()

    def _write(self, matrix: Tensor) -> None:
        self._check_writable()
        fields = (self._layout.fields(self._name, Source(matrix), i) for i in range(len(matrix)))
        self.experts.write([self.experts.expert(i)._replace(**x) for i, x in enumerate(fields)])


class OverExperts(Offloaded):
    """It computes with `experts`, whatever implementation the model's config names."""

    def _stacks(self) -> dict[str, Any]:
        return {name: x._shared.matrix for name, x in self._parameters.offloaded().items()}

    def _operands(self, *args: Tensor, **kwargs: Tensor) -> list[Tensor]:
        """Tokens, picks and weights, for which each family has its own names."""
        if kwargs:
            bound = inspect.signature(self._plain_class.forward).bind(self, *args, **kwargs)
            args = bound.args[1:]
        return list(args)

    @property
    def experts(self) -> Experts:
        """What the kernels read."""
        stack: Stack = self._parameters["down_proj"]._shared.matrix
        return stack.experts

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return call_experts(self.experts, *self._operands(*args, **kwargs))

    def _capturable(self) -> list[Any]:
        return [self.experts]
