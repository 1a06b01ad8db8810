"""Modules over offloaded weights."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kingpost.offload._parameter import Parameters, take_over
from kingpost.offload._state_dict import guard_loading
from kingpost.offload._stores import Store
from kingpost.offload._weight import Weight


def check_unmoved(fn: Callable[[Tensor], Tensor], dtype: torch.dtype, device: torch.device) -> None:
    """Refuses a function of `Module._apply` that would convert such an offloaded parameter."""
    probe = fn(torch.empty(0, dtype=dtype, device=device))
    if (probe.dtype, probe.device) != (dtype, device):
        raise RuntimeError(
            f"an offloaded layer stays {dtype} on {device}, and cannot become {probe.dtype} on "
            f"{probe.device}: convert the model before offload.apply"
        )


class Offloaded(nn.Module):
    """A module with offloaded parameters, which it keeps from being replaced or converted."""

    _plain_class: Any
    _parameters: Parameters

    def _hold(self, name: str, parameter: Tensor) -> None:
        self._buffers.pop(name, None)
        self._parameters = Parameters(self._parameters | {name: parameter})

    def _capturable(self) -> list[Any]:
        """Each has a `_captured`, which says whether a graph may read it."""
        return [each._shared.matrix for each in self._parameters.offloaded().values()]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for each in self._parameters.offloaded().values():
            check_unmoved(fn, each.dtype, each.device)
        return self._plain_class._apply(self, fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for name, each in self._parameters.offloaded().items():
                destination[prefix + name] = each.for_state_dict()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A plain layer, which is whole on the GPU. PEFT's `modules_to_save` are such copies."""
        plain = memo[id(self)] = object.__new__(self._plain_class)
        for each in self._parameters.offloaded().values():
            if id(each) not in memo:
                memo[id(each)] = nn.Parameter(each.detach().clone(), each.requires_grad)
        state = vars(self) | {"_parameters": dict(self._parameters)}
        state.pop("_matrix", None)
        vars(plain).update(copy.deepcopy(state, memo))
        return plain

    def __reduce__(self) -> Any:
        raise TypeError("an offloaded layer cannot be pickled: save its state_dict()")


class _OverWeight(Offloaded):
    _matrix: Weight
    weight: Any

    @property
    def matrix(self) -> Weight:
        """What the kernels read. `weight` is the same as a tensor."""
        return self._matrix

    def _check_frozen(self) -> None:
        if self.weight.requires_grad:
            raise ValueError(
                "the weight requires a gradient, but offloading is for inference: "
                "use torch.no_grad()"
            )

    def extra_repr(self) -> str:
        rows, columns = self.matrix.shape
        return f"{rows} x {columns}, host_rows={self.matrix.host_rows}, packed={self.matrix.packed}"


def _shape_of(matrix: Weight) -> torch.Size:
    if not isinstance(matrix, Weight):
        raise TypeError(f"matrix must be an offload.Weight, not {type(matrix).__name__}")
    return matrix.shape


class Linear(_OverWeight, nn.Linear):
    """torch.nn.Linear for inference, with its matrix in both memories."""

    _plain_class = nn.Linear

    def __init__(self, matrix: Weight, bias: Tensor | None = None) -> None:
        rows, columns = _shape_of(matrix)
        super().__init__(columns, rows, bias=False, device="meta")
        self._matrix = matrix
        self._hold("weight", take_over([], matrix))
        guard_loading(self)
        if bias is not None:
            self.bias = nn.Parameter(bias.detach().to(matrix.device), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            self._check_frozen()
        return self._matrix.linear(x, self.bias)


class Embedding(_OverWeight, nn.Embedding):
    """torch.nn.Embedding for inference. It may share its matrix with a Linear."""

    _plain_class = nn.Embedding

    def __init__(self, matrix: Weight) -> None:
        rows, columns = _shape_of(matrix)
        super().__init__(rows, columns, _weight=torch.empty(rows, columns, device="meta"))
        self._matrix = matrix
        self._hold("weight", take_over([], matrix))
        guard_loading(self)

    def forward(self, indices: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            self._check_frozen()
        return self._matrix.look_up(indices)


@functools.cache
def _mixed(mixin: type, plain: type) -> type:
    names = {"__module__": plain.__module__, "_plain_class": plain}
    return type(plain.__name__, (mixin, plain), names)


def mix_in(module: nn.Module, mixin: type) -> None:
    """Its new class keeps the name, by which transformers and PEFT know layers."""
    plain: type = type(module)
    module.__class__ = _mixed(mixin, plain)


def convert(module: Any, name: str, store: Store, parameter: Tensor) -> None:
    """Makes a plain layer an offloaded one. It stays the same object, for those who hold it."""
    ours = {nn.Linear: Linear, nn.Embedding: Embedding}.get(type(module))
    if ours is not None and name == "weight" and isinstance(store, Weight):
        module.__class__, module._matrix = ours, store
    elif not isinstance(module, Offloaded):
        mix_in(module, Offloaded)
    module._hold(name, parameter)


def _capturable_in(model: nn.Module) -> list[Any]:
    modules = (each for each in model.modules() if isinstance(each, Offloaded))
    return [store for each in modules for store in each._capturable()]


@contextlib.contextmanager
def captured_meanwhile(model: nn.Module) -> Iterator[None]:
    """For graphs that end with the block."""
    fresh = [each for each in _capturable_in(model) if not each._captured]
    try:
        yield
    finally:
        for each in fresh:
            each._captured = False


def forget_graphs(model: nn.Module) -> None:
    """Declares that no CUDA graph captured so far will run the layers of `model` again.

    Its packed weights can then be written. Replaying such a graph after that is undefined.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, not {type(model).__name__}")
    for each in _capturable_in(model):
        each._captured = False
