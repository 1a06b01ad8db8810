"""Estimates the GPU memory that a model's cache and activations take."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

_HIDDEN = ("hidden_size", "d_model")
_HEADS = ("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads", "num_heads")
_INNER = ("intermediate_size", "ffn_dim", "d_ff", "n_inner", "encoder_ffn_dim", "decoder_ffn_dim")
_LAYERS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")


def _size(config: Any, *names: str) -> int:
    """The largest value under these names, some of which differ by layer, or 0."""
    found = (vars(config).get(config.attribute_map.get(name, name)) for name in names)
    values = (x for each in found for x in (each if isinstance(each, (list, tuple)) else [each]))
    return max((each for each in values if isinstance(each, int)), default=0)


def _nested(config: Any) -> Iterator[Any]:
    yield config
    for each in vars(config).values():
        if isinstance(each, PreTrainedConfig):
            yield from _nested(each)


def _head_size(config: Any) -> int:
    latent = _size(config, "qk_nope_head_dim") + _size(config, "qk_rope_head_dim")
    usual = _size(config, *_HIDDEN) // max(_size(config, *_HEADS), 1)
    return max(latent, _size(config, "head_dim", "global_head_dim", "d_kv")) or usual


def _own_tokens(config: Any) -> int:
    """The length of an image or a piece of sound, where the model fixes it."""
    if not _size(config, *_HIDDEN) or _size(config, "window_size"):
        # Its first layers have many tokens, but short ones that attend to few others.
        return 0
    patches = (_size(config, "image_size") // (_size(config, "patch_size") or 1 << 30)) ** 2
    return max(patches, _size(config, "max_source_positions"))


def _activation_bytes(config: Any, tokens: int, itemsize: int) -> int:
    tokens = max(tokens, _own_tokens(config))
    hidden, heads = _size(config, *_HIDDEN), _size(config, *_HEADS)
    inner = _size(config, *_INNER, "shared_expert_intermediate_size") or 4 * hidden
    each = itemsize * (4 * inner + 12 * max(hidden, heads * _head_size(config)))
    # The mask is a square. So are eager attention's scores, and a bias by relative position.
    has_scores = config._attn_implementation == "eager"
    has_scores |= bool(_size(config, "relative_attention_num_buckets"))
    square = 2 + itemsize + ((6 + 2 * itemsize) * heads if has_scores else 0)
    return tokens * (each + square * tokens)


def _cache_bytes(model: Any, tokens: int, itemsize: int) -> int:
    config = model.config
    text = config if _size(config, *_HIDDEN) else config.get_text_config(decoder=True)
    each = 2 * _head_size(text) * (_size(text, "num_key_value_heads") or _size(text, *_HEADS))
    if any(hasattr(module, "expand_kv") for module in model.modules()):
        each = _size(text, "kv_lora_rank") + _size(text, "qk_rope_head_dim")
    if config.is_encoder_decoder:
        tokens += max(tokens, *map(_own_tokens, _nested(config)))
    # A growing cache holds one layer twice.
    return tokens * itemsize * each * (_size(text, *_LAYERS) + 1)


def has_dora(module: nn.Module) -> bool:
    """Whether it is one of PEFT's layers with such an adapter."""
    return any(getattr(module, "use_dora", {}).values())


def _adapter_bytes(model: nn.Module) -> int:
    """In every pass, DoRA makes an identity and a few copies of its layer's matrix, in fp32."""
    layers: list[Any] = [x for x in model.modules() if has_dora(x)]
    sizes = ((each.in_features, each.out_features) for each in layers)
    return max((4 * columns * (4 * rows + columns) for columns, rows in sizes), default=0)


def working_bytes(model: Any, tokens: int, batch: int) -> int:
    """An upper bound for `generate`, or for the forward pass of a model that does not generate."""
    configs = list(_nested(model.config))
    itemsize = max(model.dtype.itemsize, 2)
    words = max(_size(each, "vocab_size") for each in configs)
    total = max(_activation_bytes(each, tokens, itemsize) for each in configs)
    if model.can_generate():
        # Sampling sorts the logits.
        total += _cache_bytes(model, tokens, itemsize) + 64 * words
    keeps_last = model.can_generate() and (
        model.config.is_encoder_decoder or model._supports_logits_to_keep()
    )
    if model.get_output_embeddings() is not None and not keeps_last:
        total += tokens * words * itemsize
    return batch * total + _adapter_bytes(model)
