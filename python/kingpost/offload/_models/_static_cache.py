"""A cache's tokens at fixed addresses, as a CUDA graph needs them."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import StaticLayer


class _Layer(StaticLayer):  # type: ignore[no-untyped-call]
    """Token i lies at place i, in a sliding window too. Masks hide the other places."""

    keys: Tensor
    values: Tensor

    def __init__(self, plain: Any, capacity: int, length: Tensor) -> None:
        super().__init__(capacity)
        self._plain, self.is_sliding, self.cumulative_length = plain, plain.is_sliding, length
        end = plain.get_seq_length()
        self.keys, self.values = (
            torch.nn.functional.pad(each, (0, 0, end - each.shape[2], capacity - end))
            for each in (plain.keys, plain.values)
        )
        self.device, self.is_initialized = self.keys.device, True
        self.show(end)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        place = self.cumulative_length.view(1)
        self.keys.index_copy_(2, place, key_states)
        self.values.index_copy_(2, place, value_states)
        return self.keys, self.values

    def show(self, end: int) -> None:
        """Gives the plain layer what it would hold after `end` tokens."""
        plain, first = self._plain, 0
        if self.is_sliding:
            plain.cumulative_length, first = end, max(end - plain.sliding_window + 1, 0)
        plain.keys, plain.values = self.keys[:, :, first:end], self.values[:, :, first:end]


class StaticTokens:
    """Takes over the tokens of a cache of plain layers, which goes on holding views of them.

    `cache` is for a model's step of one token, after `begin_step` and before `end_step`.
    """

    def __init__(self, plain: Any, capacity: int) -> None:
        self._plain = plain
        self._length = torch.zeros((), dtype=torch.int64, device=plain.layers[0].keys.device)
        self._layers = [_Layer(each, capacity, self._length) for each in plain.layers]
        self.cache = Cache(layers=[*self._layers])

    def begin_step(self) -> None:
        self._length.fill_(self._plain.get_seq_length())

    def end_step(self) -> None:
        end = self._plain.get_seq_length() + 1
        for each in self._layers:
            each.show(end)
