"""Times kingpost.offload on one GPU.

linear     layers at 1 to 64 tokens, beside their bound, cuBLAS and a perfect prefetcher
attention  decode attention, beside its bound
model      decoding of a model of Llama 2 7B's shape in half its size, beside a pinned prefetcher
           and Accelerate's CPU offload
"""

import argparse

import torch

from kingpost.bench.offload import _kernels


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m kingpost.bench.offload",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("measures", nargs="+", choices=("linear", "attention", "model"))
    measures = parser.parse_args().measures
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with torch.no_grad():
        if {"linear", "attention"} & set(measures):
            limits = _kernels.measure_limits()
        if "linear" in measures:
            _kernels.linear(limits)
        if "attention" in measures:
            _kernels.attention(limits)
        if "model" in measures:
            from kingpost.bench.offload._model import compare

            compare()


if __name__ == "__main__":
    main()
