"""Weights, activations and gradients of a pretrained model."""

from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_TOKENS = 512
# Long enough that a tile seldom spans two.
_RUN_COUNT = 1 << 14


def _spread(tensors: Iterable[torch.Tensor], dtype: torch.dtype, size: int) -> torch.Tensor:
    """Runs from all over the tensors, up to `size` bytes."""
    flat = torch.cat([tensor.detach().flatten().to(dtype) for tensor in tensors])
    runs = flat[: len(flat) // _RUN_COUNT * _RUN_COUNT].view(-1, _RUN_COUNT)
    wanted = min(size // dtype.itemsize // _RUN_COUNT, len(runs))
    return runs[torch.linspace(0, len(runs) - 1, wanted).long()].flatten()


def save(name: str, size: int, path: Path) -> None:
    """From one training step on a page of Python's own manual.

    The activations are what tensor parallelism reduces: the outputs of attention and of the MLP.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(name)(topics["compound"], return_tensors="pt")
    ids = tokens["input_ids"][:, :_TOKENS]
    outputs: list[torch.Tensor] = []
    for label, module in model.named_modules():
        if label.endswith(("o_proj", "down_proj")):
            module.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    model(input_ids=ids, labels=ids).loss.backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    samples = {
        "weights": _spread(model.parameters(), torch.bfloat16, size),
        "activations": _spread(outputs, torch.bfloat16, size),
        "gradients": _spread(gradients, torch.bfloat16, size),
        "fp32 gradients": _spread(gradients, torch.float32, size),
    }
    torch.save(samples, path)
