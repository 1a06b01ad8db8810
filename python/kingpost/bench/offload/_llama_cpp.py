"""llama.cpp with its experts on the CPU, timed by its own llama-bench on random weights."""

import importlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from kingpost.bench.offload._cases import Shape, Workload

PROGRAM = "llama-bench"


def _tensors(config: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Qwen3-MoE's, by their names in GGUF."""
    hidden, inner, head = config.hidden_size, config.moe_intermediate_size, config.head_dim
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    layer = {
        "attn_norm": (hidden,),
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_q_norm": (head,),
        "attn_k_norm": (head,),
        "attn_output": (hidden, queries),
        "ffn_norm": (hidden,),
        "ffn_gate_inp": (config.num_experts, hidden),
        "ffn_gate_exps": (config.num_experts, inner, hidden),
        "ffn_up_exps": (config.num_experts, inner, hidden),
        "ffn_down_exps": (config.num_experts, hidden, inner),
    }
    yield "token_embd", (config.vocab_size, hidden)
    yield "output_norm", (hidden,)
    yield "output", (config.vocab_size, hidden)
    for index in range(config.num_hidden_layers):
        yield from ((f"blk.{index}.{name}", sizes) for name, sizes in layer.items())


def write_model(config: Any, experts_type: str, path: Path) -> None:
    """A projection's experts have the same values, which changes no time."""
    gguf = importlib.import_module("gguf")
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_expert_count(config.num_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    views = []
    for name, sizes in _tensors(config):
        values = torch.randn(sizes[-2:]) * sizes[-1] ** -0.5 if sizes[1:] else torch.ones(sizes)
        # As llama.cpp's converter chooses them.
        label = {1: "F32", 2: "F32" if name.endswith("inp") else "BF16", 3: experts_type}
        kind = gguf.GGMLQuantizationType[label[len(sizes)]]
        stored = torch.from_numpy(gguf.quantize(values.numpy(), kind))
        views.append(view := stored.expand(*sizes[:-1], -1).numpy())
        writer.add_tensor_info(f"{name}.weight", view.shape, view.dtype, view.nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for view in views:
        # NumPy would write a view an element at a time.
        writer.write_tensor_data(view.copy())
    writer.close()


def _milliseconds(path: Path, cpu_layers: int, workload: Workload) -> tuple[float, str]:
    """The better of a thread for each processor and for every second one, and its build."""
    threads, tokens = len(os.sched_getaffinity(0)), workload.prompt_tokens
    options = {
        "model": path,
        "n-cpu-moe": cpu_layers,
        "threads": f"{max(threads // 2, 1)},{threads}",
        # Without a mapping of the file the experts are pinned, and a prompt copies them once.
        "load-mode": "none",
        "batch-size": tokens,
        "ubatch-size": tokens,
        "n-depth": tokens if workload.steps else 0,
        "n-prompt": 0 if workload.steps else tokens,
        "n-gen": workload.steps,
        "repetitions": workload.repeats,
        "output": "json",
    }
    command = [PROGRAM, *(x for key, value in options.items() for x in (f"--{key}", str(value)))]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{result.stderr}{PROGRAM} failed")
    rows = json.loads(result.stdout)
    best = min(statistics.median(each["samples_ns"]) for each in rows)
    return best / 1e6 / (workload.steps or 1), f"{rows[0]['backends']} and {rows[0]['cpu_info']}"


def report(shape: Shape, layers: int, workloads: tuple[Workload, ...], folder: Path) -> None:
    """The budget's share of the layers keep their experts on the GPU, and so does all else."""
    cpu_layers, path = int(layers * (1 - shape.budget)), folder / "model.gguf"
    print(f"\nllama.cpp, {shape.title}'s shape with {layers} layers, {cpu_layers} on the CPU")
    for experts_type in "BF16", "Q4_0":
        write_model(shape.config(layers), experts_type, path)
        for workload in workloads:
            milliseconds, build = _milliseconds(path, cpu_layers, workload)
            print(f"{experts_type:6}{workload.title:26}{milliseconds:10.2f} ms on {build}")
