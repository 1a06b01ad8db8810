"""Offloads a model of transformers that is in host memory."""

from typing import Any, TypeVar

from torch import nn

from kingpost.offload._options import Options
from kingpost.offload._planner import Rates

Model = TypeVar("Model", bound=nn.Module)


def apply(
    model: Model,
    gpu_bytes: int,
    *,
    max_tokens: int = 1024,
    max_batch: int = 1,
    host_bytes: int | None = None,
    pack: bool = True,
    graphs: bool = False,
    rates: Rates | None = None,
    device: Any = "cuda",
    verbose: bool = True,
) -> Model:
    """Moves a model of transformers from host memory to `device`, within `gpu_bytes`.

    The budget has room for the cache and activations of `max_batch` sequences, beams included, of
    `max_tokens` each. `generate` keeps the rest of a longer cache in host memory. `host_bytes`
    limits the pinned memory. With `graphs`, `generate` runs its steps as a CUDA graph, in which
    hooks and other Python do not run. It changes the model in place, for inference, and returns it
    with its plan as `offload_plan`. If it raises, the model is as it was. With `verbose` it shows
    progress and the plan on standard error.
    """
    from kingpost.offload._models._placing import place

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, not {type(model).__name__}")
    options = Options(
        gpu_bytes, max_tokens, max_batch, host_bytes, pack, graphs, rates, device, verbose
    )
    place(model, {}, options)
    return model
