"""Models with random weights, their workloads, and each contender's way to make one ready."""

import dataclasses
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kingpost import offload
from kingpost.bench.offload._peers import GROUP, OnDemand, Prefetcher, accelerated, pack_four_bits

Peer = Callable[[Any, int], Any]
"""Takes Kingpost's plan and the bytes for weights, and returns the model."""


@dataclasses.dataclass(frozen=True)
class Shape:
    """A config's settings, with the layers of the real model, and its budget over its size."""

    title: str
    family: str
    settings: dict[str, int]
    budget: float

    def config(self, layers: int) -> Any:
        """The vocabulary shrinks with the layers, so that all parts keep their proportions."""
        words = self.settings["vocab_size"] * layers // self.settings["num_hidden_layers"]
        changes = {"num_hidden_layers": layers, "vocab_size": words // 16 * 16}
        make = importlib.import_module("transformers").AutoConfig.for_model
        return make(self.family, dtype=torch.bfloat16, **self.settings | changes)


LLAMA = Shape(
    "Llama 2 7B",
    "llama",
    {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
    | {"max_position_embeddings": 8192},
    1 / 2,
)
QWEN = Shape(
    "Qwen3-30B-A3B",
    "qwen3_moe",
    {"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"intermediate_size": 6144, "norm_topk_prob": True},
    1 / 4,
)


@dataclasses.dataclass(frozen=True)
class Workload:
    """With no `steps`, the prompt is timed, and else a step after it."""

    prompt_tokens: int
    steps: int = 0
    repeats: int = 3

    @property
    def title(self) -> str:
        return "a step" if self.steps else f"a prompt of {self.prompt_tokens} tokens"


WORKLOADS = (Workload(32, steps=32), Workload(4096))


class Case:
    """A dense model in bfloat16."""

    kind = "bfloat16"

    def __init__(self, shape: Shape, layers: int, device: torch.device, folder: Path) -> None:
        """`folder` is for files that it may need."""
        self.shape, self.device, self._folder = shape, device, folder
        self._layers = layers
        self.config = shape.config(layers)
        forms = self._empty().state_dict()
        self._state = {key: value for each in forms.items() for key, value in self._draw(*each)}
        self.size = sum(each.nbytes for each in self._state.values())

    def _draw(self, name: str, form: Tensor) -> Iterator[tuple[str, Tensor]]:
        values = torch.ones_like(form, device=self.device)
        yield name, (values.normal_(0, form.shape[-1] ** -0.5) if form.dim() > 1 else values).cpu()

    def _empty(self) -> Any:
        auto = importlib.import_module("transformers").AutoModelForCausalLM
        with torch.device("meta"):
            return auto.from_config(self.shape.config(self._layers))

    def _plain(self) -> Any:
        """In host memory. All such models share their tensors."""
        model = self._empty()
        model.load_state_dict(self._state, assign=True, strict=False)
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
        return model.eval().requires_grad_(False)

    def kingpost(self, gpu_bytes: int, **options: Any) -> Any:
        return offload.apply(self._plain(), gpu_bytes, device=self.device, **options)

    def _prefetched(self, _plan: Any, gpu_bytes: int) -> Any:
        model = self._plain()
        Prefetcher(model, gpu_bytes, self.device)
        return model

    def _accelerated(self, _plan: Any, gpu_bytes: int) -> Any:
        return accelerated(self._plain(), gpu_bytes, self.device)

    def peers(self) -> dict[str, Peer]:
        return {"pinned prefetcher": self._prefetched, "Accelerate": self._accelerated}


class Mixture(Case):
    """A mixture of experts in bfloat16."""

    def _expert(self, module: str, index: int) -> list[Tensor]:
        return [self._state[f"{module}.{each}"][index] for each in ("gate_up_proj", "down_proj")]

    def _on_demand(self, plan: Any, _gpu_bytes: int) -> Any:
        """Each layer's cache has the bytes of Kingpost's. All else lies on the GPU."""
        model, picks = self._plain(), self.config.num_experts_per_tok
        for each, host in zip(plan.operations, plan.host_units, strict=True):
            if each.is_cache:
                experts = (self._expert(each.name, index) for index in range(each.units))
                layer = OnDemand(experts, (each.units - host) * each.unit_bytes, picks, self.device)
                model.set_submodule(each.name, layer)
        return model.to(self.device)

    def peers(self) -> dict[str, Peer]:
        return {"copies on demand, LRU": self._on_demand, "Accelerate": self._accelerated}


class QuantisedMixture(Mixture):
    """Its experts are in symmetric GPTQ, with groups of 128. Accelerate cannot run that alone."""

    kind = "experts in 4 bits"

    def __init__(self, shape: Shape, layers: int, device: torch.device, folder: Path) -> None:
        super().__init__(shape, layers, device, folder)
        config = shape.config(layers)
        config.architectures = [type(self._empty()).__name__]
        config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
        config.save_pretrained(folder)
        save_file = importlib.import_module("safetensors.torch").save_file
        save_file(self._state, folder / "model.safetensors")

    def _draw(self, name: str, form: Tensor) -> Iterator[tuple[str, Tensor]]:
        if form.dim() < 3:
            yield from super()._draw(name, form)
            return
        module, _, stack = name.rpartition(".")
        matrices = ["down_proj"] if stack == "down_proj" else ["gate_proj", "up_proj"]
        rows, columns = form.shape[1] // len(matrices), form.shape[2]
        for index in range(len(form)):
            for matrix in matrices:
                # Codes from 1 to 15 have a mean of 8, and a deviation of 4.3.
                codes = torch.randint(1, 16, (columns // 8, rows, 8), device=self.device).byte()
                scales = (0.5 + torch.rand(columns // GROUP, rows)) * columns**-0.5 / 4.3
                words = (codes[..., ::2] | codes[..., 1::2] << 4).view(torch.int32)[..., 0]
                zeros = torch.full((columns // GROUP, rows // 8), 0x77777777, dtype=torch.int32)
                stem = f"{module}.{index}.{matrix}"
                yield f"{stem}.qweight", words.cpu()
                yield f"{stem}.qzeros", zeros
                yield f"{stem}.scales", scales.bfloat16()

    def _expert(self, module: str, index: int) -> list[Tensor]:
        forms = []
        for matrices in ("gate_proj", "up_proj"), ("down_proj",):
            words, scales = (
                torch.cat([self._state[f"{module}.{index}.{x}.{part}"] for x in matrices], 1)
                for part in ("qweight", "scales")
            )
            pairs = words.to(self.device).T.contiguous().view(torch.uint8)
            codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)
            forms += pack_four_bits(codes, scales.to(self.device))
        return forms

    def kingpost(self, gpu_bytes: int, **options: Any) -> Any:
        return offload.load(self._folder, gpu_bytes, device=self.device, **options)

    def peers(self) -> dict[str, Peer]:
        return {"copies on demand, LRU": self._on_demand}
