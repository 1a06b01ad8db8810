"""Greedy generation from a Llama model that is split over the ranks, in CUDA graphs on GPUs.

    kingpost run -n 4 examples/tensor_parallel.py --prompt "The capital of France is"

It needs huggingface_hub, safetensors and tokenizers, except with `--model random`. The model, in
kingpost/bench/pytorch/llama.py, calls plain torch.distributed, so `--backend` may be any.
"""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist

import kingpost.torch
from kingpost.bench.pytorch.llama import Llama, Shape, Weights, random_weights


def fetch(model: str, name: str) -> str:
    """A file of a model in a folder or on the Hugging Face Hub."""
    if Path(model).is_dir():
        return str(Path(model, name))
    from huggingface_hub import hf_hub_download

    return hf_hub_download(model, name)


def pretrained(model: str) -> tuple[Shape, Weights]:
    from safetensors import safe_open

    shape = Shape.from_config(json.loads(Path(fetch(model, "config.json")).read_text()))
    checkpoint = safe_open(fetch(model, "model.safetensors"), "pt")
    return shape, lambda name, _shape: checkpoint.get_tensor(name)


def generate(model: Llama, prompt: list[int], count: int, device: torch.device) -> torch.Tensor:
    """Returns the logits from which each new token was chosen."""
    logits = model(torch.tensor([prompt], device=device), torch.arange(len(prompt), device=device))
    position = torch.tensor([len(prompt)], device=device)

    def step() -> None:
        logits.copy_(model(logits.argmax(-1, keepdim=True), position))
        position.add_(1)

    if device.type == "cuda":
        model(logits.argmax(-1, keepdim=True), position)  # Kernels must be loaded before a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            step()
        advance = graph.replay
    else:
        advance = step
    history = [logits.clone()]
    for _ in range(count - 1):
        advance()
        history.append(logits.clone())
    return torch.cat(history)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on the Hub, a folder, or `random` for a small model with seeded weights",
    )
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    parser.add_argument("--backend", default="kingpost")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if kingpost.gpu_count() else "cpu"
    )
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--fused", action="store_true", help="fuse each all-reduce with its norm")
    parser.add_argument("--logits", type=Path, help="a file in which rank 0 saves the logits")
    args = parser.parse_args()
    if args.tokens < 1 or not args.prompt:
        parser.error("--tokens must be at least 1, and --prompt must not be empty")

    device = torch.device("cpu")
    if args.device == "cuda":
        device = torch.device("cuda", int(os.environ["RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    else:
        torch.set_num_threads(max(torch.get_num_threads() // int(os.environ["WORLD_SIZE"]), 1))
    dist.init_process_group(args.backend)

    if args.model == "random":
        shape, weights = Shape(512, 1376, 4, 8, 4, 4001), random_weights(device)
        prompt, spell = list(args.prompt.encode()), str
    else:
        from tokenizers import Tokenizer

        shape, weights = pretrained(args.model)
        tokenizer = Tokenizer.from_file(fetch(args.model, "tokenizer.json"))
        prompt, spell = tokenizer.encode(args.prompt).ids, tokenizer.decode

    dtype, length = getattr(torch, args.dtype), len(prompt) + args.tokens
    model = Llama(shape, weights, device=device, dtype=dtype, batch=1, length=length)
    if args.fused:
        model.fused = kingpost.torch.Collectives(
            kingpost.init(group=dist.group.WORLD, device=device)
        )
    with torch.inference_mode():
        logits = generate(model, prompt, args.tokens, device).cpu()
    if model.fused:
        model.fused.comm.check()
    dist.barrier()  # Raises if a replay failed.
    if dist.get_rank() == 0:
        print(repr(spell(logits.argmax(-1).tolist())))
        if args.logits:
            torch.save(logits, args.logits)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
