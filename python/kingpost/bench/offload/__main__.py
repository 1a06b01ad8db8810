"""Times kingpost.offload on one GPU.

linear     layers at 1 to 64 tokens, beside their bound, cuBLAS and a perfect prefetcher
attention  decode attention, beside its bound
model      a model of Llama 2 7B's shape in half its size, beside a pinned prefetcher and
           Accelerate's CPU offload
mixture    a model of Qwen3-30B-A3B's shape in a quarter of its size, with skewed and even routing,
           beside copies on demand into an LRU cache of the same size, and Accelerate
quantised  the same with experts in 4 bits, from a checkpoint that it writes to a temporary folder
llama.cpp  the last two in llama.cpp, with experts on the CPU; it needs llama-bench and gguf

The last four time a step of decoding and a prompt of 4,096 tokens. A mixture's step is also timed
with the routers' own picks, with and without guesses at them.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch

from kingpost.bench._programs import make_parser
from kingpost.bench.offload import _cases, _kernels, _llama_cpp

_QWEN_LAYERS = 8
_CASES = {
    "model": (_cases.Case, _cases.LLAMA, 32),
    "mixture": (_cases.Mixture, _cases.QWEN, _QWEN_LAYERS),
    "quantised": (_cases.QuantisedMixture, _cases.QWEN, _QWEN_LAYERS),
}


def _compare_models(measures: list[str], layers: int | None) -> bool:
    """Whether all contenders agree."""
    from kingpost.bench.offload import _model

    device, results = torch.device("cuda", 0), []
    link = _model.link_rate(device)
    print(f"A copy from pinned memory takes {link / 1e9:.1f} GB/s")
    for kind, shape, usual in (_CASES[each] for each in measures):
        with tempfile.TemporaryDirectory() as folder:
            case = kind(shape, layers or usual, device, Path(folder))
            for workload in _cases.WORKLOADS:
                results += _model.Comparison(case, workload, link).report()
            del case
    return all(each.agrees for each in results)


def main() -> None:
    parser = make_parser("offload", __doc__, ("linear", "attention", *_CASES, "llama.cpp"))
    parser.add_argument("--layers", type=int, help="by default 32 of Llama's, and 8 of Qwen's 48")
    arguments = parser.parse_args()
    measures = arguments.measures
    if arguments.layers is not None and arguments.layers < 1:
        parser.error("--layers must be at least 1")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    if "llama.cpp" in measures and not shutil.which(_llama_cpp.PROGRAM):
        parser.error(f"llama.cpp's {_llama_cpp.PROGRAM} is not on PATH")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with torch.no_grad():
        # They come first, so that no cached memory counts towards their peaks.
        models = [each for each in _CASES if each in measures]
        agree = not models or _compare_models(models, arguments.layers)
        if {"linear", "attention"} & set(measures):
            limits = _kernels.measure_limits()
        if "linear" in measures:
            _kernels.linear(limits)
        if "attention" in measures:
            _kernels.attention(limits)
    if "llama.cpp" in measures:
        with tempfile.TemporaryDirectory() as folder:
            layers = arguments.layers or _QWEN_LAYERS
            _llama_cpp.report(_cases.QWEN, layers, _cases.WORKLOADS, Path(folder))
    if not agree:
        sys.exit("a contender gave other logits than Kingpost, so its time says nothing")


if __name__ == "__main__":
    main()
