"""Greedy decoding of one sequence by a model that is held to half its size."""

import functools
import gc
import importlib
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kingpost import offload

PROMPT_TOKENS = 32
_BUFFERS = 3


class _Prefetcher:
    """Streams whole matrices from pinned memory through a ring of buffers, on a copy stream.

    The streamed matrices are spread evenly over the model, and copying runs on into the next step,
    so the link never idles. The embedding is not counted against its memory.
    """

    def __init__(self, model: nn.Module, gpu_bytes: int) -> None:
        layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
        size = max(each.weight.nbytes for each in layers[:-1])
        total = sum(each.weight.nbytes for each in layers)
        share = (total + _BUFFERS * size - gpu_bytes) / (total - layers[-1].weight.nbytes)
        self._sources: list[Tensor] = []
        self._buffers = [
            torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(_BUFFERS)
        ]
        self._stream = torch.cuda.Stream()
        self._landed: list[Any] = [None] * _BUFFERS
        self._turn = 0
        owed = 0.0
        for layer in layers[:-1]:
            owed += share * layer.weight.nbytes
            if owed >= layer.weight.nbytes:
                owed -= layer.weight.nbytes
                self._sources.append(layer.weight.data.pin_memory())
                vars(layer)["forward"] = self._multiply
                del layer.weight
        model.cuda()
        for turn in range(_BUFFERS):
            self._fetch(turn)

    def _view(self, turn: int) -> Tensor:
        source = self._sources[turn % len(self._sources)]
        return self._buffers[turn % _BUFFERS][: source.nbytes].view(source.dtype).view_as(source)

    def _fetch(self, turn: int) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._view(turn).copy_(self._sources[turn % len(self._sources)], non_blocking=True)
            self._landed[turn % _BUFFERS] = self._stream.record_event()

    def _multiply(self, x: Tensor) -> Tensor:
        self._landed[self._turn % _BUFFERS].wait()
        out = nn.functional.linear(x, self._view(self._turn))
        self._fetch(self._turn + _BUFFERS)
        self._turn += 1
        return out


def _model_maker() -> tuple[Callable[[], Any], int]:
    """A function that makes the same model in host memory again and again, and the model's size."""
    transformers = importlib.import_module("transformers")
    config = transformers.LlamaConfig(hidden_size=4096, intermediate_size=11008)
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()
    state = {}
    for name, each in shapes.items():
        values = torch.ones(each.shape, device="cuda", dtype=torch.bfloat16)
        state[name] = (values.normal_(0, 0.02) if each.dim() == 2 else values).cpu()

    def make() -> Any:
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config)
        model.load_state_dict(state, assign=True)
        model.model.rotary_emb = type(model.model.rotary_emb)(config)
        return model.eval()

    return make, sum(each.nbytes for each in state.values())


def _decode(model: Any, steps: int) -> float:
    """Milliseconds a step, as the difference of a long and a short `generate`."""
    prompt = torch.arange(PROMPT_TOKENS, device="cuda")[None] + 100
    seconds = []
    for count in (1, 2, 2 + steps):
        torch.cuda.synchronize()
        start = time.perf_counter()
        model.generate(prompt, max_new_tokens=count, min_new_tokens=count, do_sample=False)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return (seconds[2] - seconds[1]) * 1e3 / steps


def _accelerated(model: Any, gpu_bytes: int) -> Any:
    accelerate = importlib.import_module("accelerate")
    places = accelerate.infer_auto_device_map(
        model, {0: gpu_bytes, "cpu": 1 << 40}, no_split_module_classes=["LlamaDecoderLayer"]
    )
    return accelerate.dispatch_model(model, places)


def _prefetched(model: Any, gpu_bytes: int) -> Any:
    _Prefetcher(model, gpu_bytes)
    return model


def compare() -> None:
    """The peers may fill the whole budget with weights and buffers."""
    make, size = _model_maker()
    budget = size // 2
    contenders: list[tuple[str, Callable[[Any, int], Any], int]] = [
        ("kingpost", functools.partial(offload.apply, max_tokens=64), 16),
        ("pinned prefetcher", _prefetched, 16),
        ("Accelerate", _accelerated, 3),
    ]
    print(f"\nA model of {size / 2**30:.2f} GiB in a budget of {budget / 2**30:.2f} GiB")
    times = []
    for name, prepare, steps in contenders:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        model = prepare(make(), budget)
        ready = time.perf_counter() - start
        times.append(_decode(model, steps))
        del model
        print(
            f"{name:20}{times[-1]:9.1f} ms a step, {times[-1] / times[0]:5.2f}x; "
            f"peak {torch.cuda.max_memory_reserved() / 2**30:.2f} GiB; set-up {ready:.1f} s",
            flush=True,
        )
