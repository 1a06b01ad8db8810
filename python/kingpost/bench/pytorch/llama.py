"""A Llama decoder whose heads, MLP columns and vocabulary are split over a torch.distributed group.

It needs two all-reduces a layer and one all-gather a step, and works on any backend.
"""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from kingpost.torch import Collectives

Weights = Callable[[str, tuple[int, ...]], Tensor]
"""Gives a whole weight from its name in a Hugging Face checkpoint and its shape."""


@dataclasses.dataclass(frozen=True)
class Shape:
    """The names are those of a checkpoint's config.json, and the defaults are Llama 3 8B's."""

    hidden_size: int = 4096
    intermediate_size: int = 14336
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    vocab_size: int = 128256
    rms_norm_eps: float = 1e-5
    rope_theta: float = 500000.0
    tie_word_embeddings: bool = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Shape":
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if config.get("model_type") != "llama":
            raise ValueError(f"the model is a {config.get('model_type')}, but must be a llama")
        extras = [name for name in ("attention_bias", "mlp_bias") if config.get(name)]
        if rope.get("rope_type", rope.get("type", "default")) != "default":
            extras.append("scaled rotary embeddings")
        if extras:
            raise ValueError(f"the model has {' and '.join(extras)}, which this decoder lacks")
        given = (
            {"num_key_value_heads": config["num_attention_heads"], "rope_theta": 1e4}
            | config
            | rope
        )
        return cls(
            **{
                each.name: given[each.name]
                for each in dataclasses.fields(cls)
                if each.name in given
            }
        )

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


def random_weights(device: torch.device) -> Weights:
    """The same on every rank, and of a scale that keeps activations near 1."""

    def weight(name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, generator=generator, device=device)
        return values.mul_(0.1).add_(1) if len(shape) == 1 else values.mul_(shape[1] ** -0.5)

    return weight


def _share(count: int) -> range:
    """This rank's, as equal as they can be."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    return range(count * rank // ranks, count * (rank + 1) // ranks)


class _Layer:
    def __init__(
        self, shape: Shape, load: Callable[..., Tensor], prefix: str, batch: int, length: int
    ) -> None:
        hidden, inner, size = shape.hidden_size, shape.intermediate_size, shape.head_size
        heads, columns = _share(shape.num_attention_heads), _share(inner)
        # If the split cuts a group of heads that share keys, each head gets a copy of its own.
        group = shape.num_attention_heads // shape.num_key_value_heads
        whole_groups = heads.start % group == 0 and heads.stop % group == 0
        key_heads = [head // group for head in heads[:: group if whole_groups else 1]]
        rows = [head * size + i for head in heads for i in range(size)]
        key_rows = [head * size + i for head in key_heads for i in range(size)]
        key_shape = (shape.num_key_value_heads * size, hidden)

        self.heads = [len(heads), len(key_heads)]
        self.qkv = torch.cat(
            [load(f"{prefix}self_attn.q_proj", (hidden, hidden), rows)]
            + [load(f"{prefix}self_attn.{each}_proj", key_shape, key_rows) for each in "kv"]
        )
        self.output = load(f"{prefix}self_attn.o_proj", (hidden, hidden), rows, axis=1)
        self.gate_up = torch.cat(
            [load(f"{prefix}mlp.{each}_proj", (inner, hidden), columns) for each in ("gate", "up")]
        )
        self.down = load(f"{prefix}mlp.down_proj", (hidden, inner), columns, axis=1)
        self.attention_norm = load(f"{prefix}input_layernorm", (hidden,))
        self.mlp_norm = load(f"{prefix}post_attention_layernorm", (hidden,))
        self.keys, self.values = self.qkv.new_zeros(2, batch, len(key_heads), length, size)

    def attend(
        self, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, mask: Tensor
    ) -> Tensor:
        """This rank's term of the attention's output."""
        qkv = functional.linear(x, self.qkv).unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2)
        qk, v = qkv[:, : sum(self.heads)], qkv[:, sum(self.heads) :]
        qk = torch.addcmul(qk * cos, qk.roll(cos.shape[-1] // 2, -1), sin)
        q, k = qk[:, : self.heads[0]], qk[:, self.heads[0] :]
        self.keys.index_copy_(2, positions, k)
        self.values.index_copy_(2, positions, v)
        # Heads that share keys attend as one head with more queries.
        grouped = q.reshape(len(q), self.heads[1], -1, q.shape[-1])
        mask = mask.expand(self.heads[0] // self.heads[1], -1, -1).flatten(0, 1)
        mixed = functional.scaled_dot_product_attention(grouped, self.keys, self.values, mask)
        return functional.linear(mixed.reshape(q.shape).transpose(1, 2).flatten(2), self.output)

    def mlp(self, x: Tensor) -> Tensor:
        """This rank's term of the MLP's output."""
        gate, up = functional.linear(x, self.gate_up).chunk(2, -1)
        return functional.linear(functional.silu(gate) * up, self.down)


class Llama:
    """This rank's share, with a cache for `batch` sequences of up to `length` tokens."""

    def __init__(
        self,
        shape: Shape,
        weights: Weights,
        *,
        device: torch.device,
        dtype: torch.dtype,
        batch: int,
        length: int,
    ) -> None:
        ranks = dist.get_world_size()
        if ranks > shape.num_attention_heads:
            raise ValueError(f"{ranks} ranks cannot share {shape.num_attention_heads} heads")

        def load(name: str, extents: tuple[int, ...], part: Any = None, axis: int = 0) -> Tensor:
            whole = weights(f"{name}.weight", extents)
            if part is not None:
                whole = whole.index_select(axis, torch.tensor(part, device=whole.device))
            return whole.to(device, dtype)

        self.fused: Collectives | None = None
        """If set, each all-reduce and the norm after it are one call."""
        self._shape = shape
        table = (shape.vocab_size, shape.hidden_size)
        self._embedding = load("model.embed_tokens", table)
        self._layers = [
            _Layer(shape, load, f"model.layers.{index}.", batch, length)
            for index in range(shape.num_hidden_layers)
        ]
        self._final_norm = load("model.norm", (shape.hidden_size,))
        words = -(-shape.vocab_size // ranks)
        own = [min(dist.get_rank() * words + i, shape.vocab_size - 1) for i in range(words)]
        self._head = load(
            "model.embed_tokens" if shape.tie_word_embeddings else "lm_head", table, own
        )

        self._slots = torch.arange(length, device=device)
        exponents = torch.arange(0, shape.head_size, 2, device=device) / shape.head_size
        angles = torch.outer(self._slots.float(), shape.rope_theta**-exponents)
        self._cos = torch.cat([angles.cos(), angles.cos()], -1).to(dtype)
        self._sin = torch.cat([-angles.sin(), angles.sin()], -1).to(dtype)

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The logits [batch, vocabulary] that follow tokens[batch, n] at positions[n]."""
        cos, sin = self._cos[positions], self._sin[positions]
        mask = torch.where(self._slots <= positions[:, None], 0.0, -torch.inf).to(cos.dtype)
        residual = self._embedding[tokens]
        norms = [layer.attention_norm for layer in self._layers] + [self._final_norm]
        x = self._norm(residual, norms[0])
        for layer, next_norm in zip(self._layers, norms[1:], strict=True):
            x = self._add_up(layer.attend(x, positions, cos, sin, mask), residual, layer.mlp_norm)
            x = self._add_up(layer.mlp(x), residual, next_norm)
        own = functional.linear(x[:, -1], self._head)
        every = own.new_empty(dist.get_world_size(), *own.shape)
        dist.all_gather_into_tensor(every.flatten(0, 1), own)
        return every.transpose(0, 1).flatten(1)[:, : self._shape.vocab_size]

    def _add_up(self, term: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
        """Adds every rank's term to the residual, and returns its norm."""
        if self.fused is not None:
            return self.fused.all_reduce_rms_norm_(
                term, residual, weight, eps=self._shape.rms_norm_eps
            )[0]
        dist.all_reduce(term)
        return self._norm(residual.add_(term), weight)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, self._shape.rms_norm_eps)
