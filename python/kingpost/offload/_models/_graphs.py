"""Runs the steps of `generate` as a CUDA graph, where Python would take longer than the GPU.

A graph lasts for one `generate` at most, so weights and adapters may change between two.
"""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kingpost.offload._guesses import Routed, guessing
from kingpost.offload._layers import captured_meanwhile
from kingpost.offload._models._cache import PLAIN_LAYERS, Share
from kingpost.offload._models._expert_adapters import adapts_experts
from kingpost.offload._models._lengths import asks_for_records, has_rope_by_length
from kingpost.offload._models._override import override
from kingpost.offload._models._routers import routed_layers
from kingpost.offload._models._static_cache import StaticTokens
from kingpost.offload._models._working import has_dora

# A graph attends to a multiple of so many places, and is captured again when they are full.
_GROWTH_TOKENS = 256
# Attention with a mask takes 20 ns a key in each layer on an H200, which then outweighs Python.
_MOST_TOKENS = 16384
_TENSORS = ("input_ids", "position_ids", "attention_mask")

_Call = Callable[..., Any]

# A capture must not meet another thread's sampling or waiting, nor share its streams.
_locks: dict[torch.device, threading.RLock] = {}


def check_capturable(model: Any) -> None:
    """Raises ValueError unless a step of this model of transformers has fixed shapes."""
    attention = model.config._attn_implementation
    obstacles = {
        "it is no decoder that generates": not model.can_generate()
        or model.config.is_encoder_decoder,
        "transformers cannot compile it as a whole": not model._can_compile_fullgraph,
        f"its attention is {attention!r}, not 'sdpa' or 'eager'": attention
        not in ("sdpa", "eager"),
        "its rotary embedding depends on the length": has_rope_by_length(model),
    }
    for reason, holds in obstacles.items():
        if holds:
            raise ValueError(f"graphs=True does not suit {type(model).__name__}: {reason}")


def _decodes_on_host(module: nn.Module) -> bool:
    return (adapts_experts(module) or has_dora(module)) and not module.merged


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """To free garbage, such as another model's pinned memory, would end a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _capture(call: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """What it returns does the same work, and always gives the same tensors."""
    if device.type == "cpu":
        return call
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
    try:
        with (
            _without_collection(),
            # A capture that fails would leave its own stream current.
            torch.cuda.stream(torch.cuda.current_stream(device)),
            torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
        ):
            outputs = call()
    except torch.AcceleratorError as error:
        raise RuntimeError(
            "graphs=True could not capture a step, as when a hook or a layer waits for the GPU: "
            "pass disable_compile=True to generate"
        ) from error

    def replay() -> Any:
        graph.replay()
        return outputs

    return replay


class _Step:
    """A model's call for one token a sequence. The first runs as it is, and loads the kernels."""

    def __init__(self, call: _Call, inputs: dict[str, Any], name: str, capacity: int) -> None:
        """`name` is that of the cache among the inputs."""
        self._tokens = StaticTokens(inputs[name], capacity)
        self._device = inputs["input_ids"].device
        self._tensors = {
            key: value.new_zeros(len(value), capacity if key == "attention_mask" else 1)
            for key, value in inputs.items()
            if isinstance(value, Tensor)
        }
        self._run = functools.partial(call, **inputs | self._tensors | {name: self._tokens.cache})
        self._replay: Callable[[], Any] | None = None
        self._has_run = False

    def __call__(self, inputs: dict[str, Any], cache: Any) -> Any:
        for key, tensor in self._tensors.items():
            tensor[:, : inputs[key].shape[1]].copy_(inputs[key])
        self._tokens.begin_step()
        if self._has_run and self._replay is None:
            self._replay = _capture(self._run, self._device)
        outputs = (self._replay or self._run)()
        self._has_run = True
        self._tokens.end_step()
        own = self._tokens.cache
        return type(outputs)(**{k: cache if v is own else v.clone() for k, v in outputs.items()})


class _Decoding:
    """The model's calls within one `generate`."""

    def __init__(self, config: Any, share: Share, routed: list[Routed]) -> None:
        self._config, self._share, self._routed = config, share, routed
        self._step: _Step | None = None
        self._form: Any = None
        # The cache's keys as the last call left them. Beam search replaces them in every step.
        self._keys: list[weakref.ref[Tensor]] = []

    def __call__(self, call: _Call, inputs: dict[str, Any]) -> Any:
        name = next((key for key, value in inputs.items() if hasattr(value, "layers")), "")
        form = self._form_of(inputs, name) if name else None
        if form != self._form:
            # The old graph's memory is free before the new one takes any.
            self._step, self._form = None, form
            if form is not None:
                self._step = _Step(guessing(self._routed)(call), inputs, name, form[0])
        outputs = call(**inputs) if self._step is None else self._step(inputs, inputs[name])
        layers = inputs[name].layers if name else []
        is_plain = all(type(x) in PLAIN_LAYERS and x.is_initialized for x in layers)
        self._keys = [weakref.ref(each.keys) for each in layers if is_plain]
        return outputs

    def _is_untouched(self, cache: Any) -> bool:
        if not self._keys or len(self._keys) != len(cache.layers) or cache.offloading:
            return False
        pairs = zip(cache.layers, self._keys, strict=True)
        return all(x.keys is keys() and not getattr(x, "record_past", False) for x, keys in pairs)

    def _form_of(self, inputs: dict[str, Any], name: str) -> tuple[int, Any] | None:
        """The places of a graph that could make this call, and all else that it would fix."""
        tokens, cache = inputs.get("input_ids"), inputs[name]
        if tokens is None or not self._is_untouched(cache) or torch.is_grad_enabled():
            return None
        batch, length = len(tokens), cache.get_seq_length() + 1
        capacity = min(length + -length % _GROWTH_TOKENS, self._share.tokens(batch))
        if length > min(capacity, _MOST_TOKENS) or asks_for_records(self._config, inputs):
            return None
        fixed: dict[str, Any] = {}
        for key, value in inputs.items():
            if key in _TENSORS and isinstance(value, Tensor):
                if value.shape != (batch, length if key == "attention_mask" else 1):
                    return None
                fixed[key] = (batch, value.dtype)
            elif value is None or isinstance(value, (int, float, str)):
                fixed[key] = value
            elif key != name:
                return None
        return capacity, fixed


class _Generate:
    """A model's `generate`, and its calls."""

    def __init__(self, model: Any, share: Share) -> None:
        self._share, self._patched = share, vars(model).get("generate")
        self._running = threading.local()

    def __call__(self, model: Any, *args: Any, **options: Any) -> Any:
        generate = self._patched or type(model).generate.__get__(model)
        config = options.get("generation_config") or model.generation_config
        is_off = options.get("disable_compile", config.disable_compile)
        with _locks.setdefault(model.device, threading.RLock()):
            if is_off or any(map(_decodes_on_host, model.modules())):
                return generate(*args, **options)
            with captured_meanwhile(model), self._decoding(model):
                return generate(*args, **options)

    @contextlib.contextmanager
    def _decoding(self, model: Any) -> Iterator[None]:
        outer = getattr(self._running, "decoding", None)
        config = model.config.get_text_config(decoder=True)
        self._running.decoding = _Decoding(config, self._share, routed_layers(model))
        try:
            yield
        finally:
            self._running.decoding = outer
        # No later tensor could use the graph's memory.
        torch.cuda.empty_cache()

    def call(self, model: Any, *args: Any, **inputs: Any) -> Any:
        """Around the hooks too, so that a graph reads ahead."""
        call = type(model)._call_impl.__get__(model)
        decoding = getattr(self._running, "decoding", None)
        return call(*args, **inputs) if decoding is None or args else decoding(call, inputs)


def decode_in_graphs(model: nn.Module, share: Share) -> None:
    """`model` has passed `check_capturable`."""
    generate = _Generate(model, share)
    override(model, "generate", generate)
    override(model, "_call_impl", generate.call)
