"""Offloads a model of transformers straight from its files."""

import contextlib
import os
from typing import Any

from kingpost.offload._options import Options
from kingpost.offload._planner import Rates


def load(
    name: str | os.PathLike[str],
    gpu_bytes: int,
    *,
    model_class: Any = None,
    dtype: Any = None,
    max_tokens: int = 1024,
    max_batch: int = 1,
    host_bytes: int | None = None,
    pack: bool = True,
    graphs: bool = False,
    rates: Rates | None = None,
    device: Any = "cuda",
    verbose: bool = True,
    **options: Any,
) -> Any:
    """As `from_pretrained` and then `apply`, but each tensor goes from its file to its place.

    `name` is a folder or a model on the hub, in safetensors. Checkpoints in block-scaled fp8,
    MXFP4, AWQ and GPTQ stay quantised. `model_class` and `dtype` are by default the checkpoint's.
    `options` are those of `from_pretrained` that find the files or change the config.
    """
    from kingpost.offload._models._placing import place
    from kingpost.offload._models._skeleton import build_skeleton

    ours = Options(
        gpu_bytes, max_tokens, max_batch, host_bytes, pack, graphs, rates, device, verbose
    )
    with contextlib.ExitStack() as files:
        model, sources = build_skeleton(os.fspath(name), model_class, dtype, options, files)
        place(model, sources, ours)
    return model
