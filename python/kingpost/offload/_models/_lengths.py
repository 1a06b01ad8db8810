"""Holds a model to its budget at any length.

Within its share, a model runs as transformers wrote it. Past that, its cache's layers become
SplitLayers, attention walks over them in blocks, and a prompt goes through in chunks.
"""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import Cache

from kingpost.offload._models._cache import PLAIN_LAYERS, Share, SplitLayer
from kingpost.offload._models._long_attention import IMPLEMENTATION, expand_in_blocks
from kingpost.offload._models._override import override

_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")
_RECORDS = ("output_attentions", "output_hidden_states", "output_router_logits")


def _asks_for(name: str, config: Any, inputs: dict[str, Any]) -> bool:
    return bool(inputs.get(name) or getattr(config, name, False))


def asks_for_records(config: Any, inputs: dict[str, Any]) -> bool:
    """Whether a call is to return something of every layer."""
    return any(_asks_for(each, config, inputs) for each in _RECORDS)


def has_rope_by_length(model: nn.Module) -> bool:
    """Whether its frequencies depend on the last position of a call."""
    ropes = " ".join(str(getattr(each, "rope_type", "")) for each in model.modules())
    return "dynamic" in ropes or "longrope" in ropes


def _is_per_token(name: str, value: Any) -> bool:
    """Whether a chunk can be given this input, or its part of it."""
    if isinstance(value, Tensor):
        is_mask = name == "attention_mask" and value.dim() == 2
        return is_mask or name in ("input_ids", "inputs_embeds", "position_ids")
    return value is None or isinstance(value, (int, float, str, Cache))


def _chunk(inputs: dict[str, Any], first: int, end: int, past: int) -> dict[str, Any]:
    index: dict[str, Any] = {
        "input_ids": (slice(None), slice(first, end)),
        "inputs_embeds": (slice(None), slice(first, end)),
        "position_ids": (..., slice(first, end)),
        "attention_mask": (..., slice(past + end)),
    }
    return {k: v[index[k]] if isinstance(v, Tensor) else v for k, v in inputs.items()}


class _Forward:
    """A model's `forward`."""

    def __init__(self, model: Any, share: Share) -> None:
        self._share = share
        self._patched = vars(model).get("forward")
        parameters = inspect.signature(model.forward).parameters.values()
        self._positional = [x.name for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD]
        self._config = model.config.get_text_config(decoder=True)
        is_decoder = not model.config.is_encoder_decoder
        self._takes_our_attention = is_decoder and model._supports_attention_backend
        self._takes_chunks = (
            is_decoder
            and getattr(self._config, "is_causal", True)
            and not has_rope_by_length(model)
        )
        # All threads read the implementation of attention from the one config.
        self._lock = threading.RLock()

    def __call__(self, model: Any, *args: Any, **inputs: Any) -> Any:
        forward = self._patched or type(model).forward.__get__(model)
        named = dict(zip(self._positional, args, strict=False)) | inputs
        cache = next((each for each in named.values() if isinstance(each, Cache)), None)
        cache = getattr(cache, "self_attention_cache", cache)
        tokens = next((named[each] for each in _TOKENS if named.get(each) is not None), None)
        with self._lock:
            if cache is None or tokens is None or not self._split(cache, tokens):
                return forward(*args, **inputs)
            with self._attention(cache, named):
                return self._in_chunks(forward, named, cache, tokens)

    def _split(self, cache: Any, tokens: Tensor) -> bool:
        """Whether the cache has SplitLayers, after those that are due have been made."""
        if cache.offloading or cache.is_compileable or tokens.dim() < 2:
            return False
        lengths = (each.get_seq_length() for each in cache.layers if type(each) in PLAIN_LAYERS)
        if next(lengths, 0) + tokens.shape[1] > self._share.tokens(len(tokens)):
            if cache.layer_class_to_replicate in PLAIN_LAYERS:
                lacking = getattr(self._config, "num_hidden_layers", 0) - len(cache.layers)
                cache.layers += [cache.layer_class_to_replicate() for _ in range(lacking)]
            for index, layer in enumerate(cache.layers):
                if type(layer) in PLAIN_LAYERS:
                    cache.layers[index] = SplitLayer(layer, self._share)
        return any(isinstance(each, SplitLayer) for each in cache.layers)

    @contextlib.contextmanager
    def _attention(self, cache: Any, inputs: dict[str, Any]) -> Iterator[None]:
        usual = self._config._attn_implementation_internal
        kinds = zip(cache.layers, cache.is_linear, cache.is_dummy, strict=True)
        is_known = all(isinstance(each, SplitLayer) or any(other) for each, *other in kinds)
        wants_scores = _asks_for("output_attentions", self._config, inputs)
        try:
            if self._takes_our_attention and is_known and not wants_scores:
                self._config._attn_implementation_internal = IMPLEMENTATION
            yield
        finally:
            self._config._attn_implementation_internal = usual

    def _in_chunks(self, forward: Any, inputs: dict[str, Any], cache: Any, tokens: Tensor) -> Any:
        batch, count = tokens.shape[:2]
        step, kept = max(self._share.tokens(batch), 1), inputs.get("logits_to_keep")
        if not (
            self._takes_chunks
            and count > step
            and isinstance(kept, int)
            and 0 < kept < count
            and all(isinstance(each, SplitLayer) for each in cache.layers)
            and all(_is_per_token(*each) for each in inputs.items())
            and not asks_for_records(self._config, inputs)
        ):
            return forward(**inputs)
        # The last chunk gives the logits, so the first is the short one.
        past, last = cache.get_seq_length(), count - max(step, kept)
        for end in reversed(range(last, 0, -step)):
            forward(**_chunk(inputs, max(end - step, 0), end, past) | {"logits_to_keep": 1})
            if cache.get_seq_length() == past:
                # This model makes no use of the cache that it is given.
                return forward(**inputs)
        return forward(**_chunk(inputs, last, count, past))


def hold_to_share(model: nn.Module, share: Share) -> None:
    """`model` is one of transformers' that generates."""
    override(model, "forward", _Forward(model, share))
    for module in model.modules():
        if hasattr(type(module), "expand_kv"):
            override(module, "expand_kv", expand_in_blocks)
