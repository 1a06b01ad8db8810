"""Picks of experts that are drawn beforehand, the same for every contender.

Greedy decoding with random weights would soon repeat one token, and so pick the same experts at
every step. Drawn picks owe nothing to the routers, so a guess at them is right only by chance.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

SKEWS = {"skewed": 1.0, "even": 0.0}
"""An expert's chance falls with this power of its rank."""
ROUTERS = "routers"
"""The tokens are drawn instead, and the routers pick. Rounding tips them, so no peer's picks would
be the same."""
_TOKENS = 1 << 14


class Routing:
    """Each router still runs, but its picks are replaced with the next of its layer's table.

    The place in the tables lies on the device, so that a graph moves on too.
    """

    def __init__(self, model: Any, device: torch.device) -> None:
        self._config, self._device = model.config, device
        self._gates = [x.mlp.gate for x in model.model.layers if hasattr(x.mlp, "experts")]
        self._tables = self._current = torch.empty(0)
        self._draws_tokens = False
        self._used = torch.zeros((), dtype=torch.int64, device=device)
        for layer, gate in enumerate(self._gates):
            gate.register_forward_hook(functools.partial(self._replace, layer))
        if self._gates:
            model.register_forward_pre_hook(self._advance, with_kwargs=True)
            model.get_input_embeddings().register_forward_hook(self._scale)

    def start(self, kind: str) -> None:
        draw, self._draws_tokens = torch.Generator().manual_seed(0), kind == ROUTERS
        if self._draws_tokens:
            tables = torch.randint(self._config.vocab_size, (1, _TOKENS), generator=draw)
        else:
            tables = torch.stack([self._table(SKEWS[kind], draw) for _ in self._gates])
        self._tables = tables.to(self._device)
        self._used.zero_()

    def _table(self, skew: float, draw: torch.Generator) -> Tensor:
        ranks = torch.randperm(self._config.num_experts, generator=draw) + 1.0
        chances = (ranks**-skew).expand(_TOKENS, -1)
        return torch.multinomial(chances, self._config.num_experts_per_tok, generator=draw)

    def picks(self, tokens: int) -> Tensor:
        """The next ones, as [layers, tokens, picks]."""
        rows = (self._used + torch.arange(tokens, device=self._device)) % _TOKENS
        self._used += tokens
        return self._tables.index_select(1, rows)

    def _advance(self, _model: Any, args: Any, inputs: dict[str, Any]) -> Any:
        self._current = self.picks(inputs["input_ids"].numel())
        return (args, inputs | {"input_ids": self._current}) if self._draws_tokens else None

    def _scale(self, _embedding: Any, _inputs: Any, out: Tensor) -> Tensor:
        """To a deviation of 1. As in a trained model, a layer then changes the state but little."""
        return out * math.sqrt(out.shape[-1]) if self._draws_tokens else out

    def _replace(self, layer: int, _router: Any, _inputs: Any, outputs: Any) -> Any:
        logits, weights, _ = outputs
        return outputs if self._draws_tokens else (logits, weights, self._current[layer])
