"""Runs PEFT's adapters on offloaded experts before they are merged.

PEFT would add them to a copy of all of a layer's experts. Here they are added to one picked expert
at a time, which the host decodes. That is slow, but keeps to the budget.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from kingpost.offload._models._override import override

# The name of a parameter, and what is added to it: scaling * left @ right, for each expert.
_Delta = tuple[str, Tensor, Tensor, float]


def _adapted(module: Any, deltas: list[_Delta], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    def project(rows: Tensor, name: str, index: int, expert: Any) -> Tensor:
        matrix = stacks[name].part_of(expert, x.device)
        for target, left, right, scaling in deltas:
            if target == name:
                matrix.addmm_(left[index], right[index], alpha=scaling)
        bias = stacks[f"{name}_bias"].part_of(expert, x.device) if module.has_bias else None
        return nn.functional.linear(rows, matrix.T if module.is_transposed else matrix, bias)

    stacks = module._stacks()
    out = torch.zeros_like(x, dtype=torch.float32)
    for index in ids.unique().tolist():
        expert = module.experts.expert(index)
        is_picked = ids == index
        tokens = is_picked.any(1)
        inner = module._apply_gate(project(x[tokens], "gate_up_proj", index, expert))
        shares = (weights * is_picked)[tokens].sum(1, keepdim=True).float()
        out[tokens] += shares * project(inner, "down_proj", index, expert)
    return out.to(x.dtype)


def _forward(outermost: Any, *args: Any, **kwargs: Any) -> Any:
    """PEFT wraps a module once for each of its parameters."""
    deltas: list[_Delta] = []
    layer = outermost
    while hasattr(layer, "base_layer"):
        if not (layer.disable_adapters or layer.merged):
            active = (each for each in layer.active_adapters if each in layer.lora_A)
            deltas += [(layer.parameter_name, *layer.get_delta_factors(each)) for each in active]
        layer = layer.base_layer
    if not deltas or kwargs.get("adapter_names"):
        return type(outermost).forward(outermost, *args, **kwargs)
    if odd := [name for name, *_ in deltas if name.endswith("bias")]:
        raise RuntimeError(f"an adapter on the offloaded {odd[0]} runs only once it is merged")
    return _adapted(layer, deltas, *layer._operands(*args, **kwargs))


def adapts_experts(module: nn.Module) -> bool:
    """Whether it is PEFT's wrapper for a parameter, as for stacked experts."""
    return "parameter_name" in vars(module)


def _adopt(child: str, block: nn.Module, _inputs: Any) -> None:
    layer: Any = block._modules[child]
    if adapts_experts(layer) and "forward" not in vars(layer):
        override(layer, "forward", _forward)


def expect_adapters(block: nn.Module, child: str) -> None:
    """On the experts that `block` has as `child`, now or later."""
    block.register_forward_pre_hook(functools.partial(_adopt, child))
