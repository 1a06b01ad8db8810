"""Finds the router of each layer of experts in a model of transformers."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from kingpost.offload._experts import Experts
from kingpost.offload._guesses import Routed
from kingpost.offload._models._stacks import OverExperts


def _routed(block: nn.Module, experts: Experts) -> Routed:
    def tensor(owner: Any, name: str, dtype: torch.dtype, *columns: int) -> Tensor | None:
        """Only if it has a row for each expert, and a kernel can read it where it lies."""
        found: Any = getattr(owner, name, None)
        if type(found) not in (Tensor, nn.Parameter):
            return None
        form = (len(experts), *columns), dtype, experts.device, True
        fits = (found.shape, found.dtype, found.device, found.is_contiguous()) == form
        return found if fits else None

    for router, dtype in itertools.product(block.children(), (experts.dtype, torch.float32)):
        weight = tensor(router, "weight", dtype, experts.hidden)
        if weight is not None:
            correction = tensor(router, "e_score_correction_bias", torch.float32)
            return Routed(experts, weight, tensor(router, "bias", dtype), correction)
    return Routed(experts, None)


def routed_layers(model: nn.Module) -> list[Routed]:
    """In the model's order. A router is the experts' sibling with a weight of the right shape."""
    return [
        _routed(block, child.experts)
        for block in model.modules()
        for child in block.children()
        if isinstance(child, OverExperts)
    ]
