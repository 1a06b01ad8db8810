"""Times GPU calls with and without packing, on a pretrained model's tensors and on normal values.

samples       only writes the model's tensors to --samples, which needs no GPU
host_memory   ranks on one host that exchange through pinned memory
tcp           two labelled hosts, over loopback TCP

Ranks are processes. If they share a GPU, start MPS first.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from kingpost._timing._captions import size_text
from kingpost.bench._programs import make_parser, run_ranks
from kingpost.bench.packing import _samples


def _parse() -> argparse.Namespace:
    parser = make_parser("packing", __doc__, ("samples", "host_memory", "tcp"))
    parser.add_argument("--ranks", type=int, default=4, help="default: 4")
    parser.add_argument(
        "--mebibytes",
        type=int,
        nargs="+",
        default=[8, 64],
        help="the larger of input and output; a sample serves those up to its size; default: 8 64",
    )
    parser.add_argument("--model", default=_samples.MODEL, help=f"default: {_samples.MODEL}")
    parser.add_argument("--samples", type=Path, help="a file of its tensors, made if it is missing")
    args = parser.parse_args()
    if "samples" in args.measures and args.samples is None:
        parser.error("samples needs --samples FILE")
    if args.ranks < 2 or min(args.mebibytes) < 1:
        parser.error("give at least 2 ranks and 1 MiB")
    return args


def _time(link: str, args: argparse.Namespace, samples: Path) -> None:
    words = [link, str(samples), *map(str, args.mebibytes)]
    rows = run_ranks("packing", args.ranks, words)["rows"]
    print(f"{link}, {args.ranks} ranks: microseconds, and the link's bytes over those unpacked")
    print(
        f"{'values':18}{'call':16}{'size':>8}{'plain':>9}{'packed':>9}{'speed-up':>10}{'bytes':>7}"
    )
    gains: dict[str, list[float]] = {}
    for row in rows:
        gain = row["plain"] / row["packed"]
        gains.setdefault(row["values"], []).append(gain)
        print(
            f"{row['values']:18}{row['call']:16}{size_text(row['bytes']):>8}"
            f"{row['plain']:9.0f}{row['packed']:9.0f}{gain:10.2f}{row['share']:7.2f}"
        )
    for values, each in gains.items():
        print(f"{values}: {statistics.geometric_mean(each):.2f} as a geometric mean", flush=True)


def main() -> None:
    args = _parse()
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    with tempfile.TemporaryDirectory() as folder:
        samples = args.samples or Path(folder, "samples.pt")
        if not samples.exists():
            _samples.save(args.model, min(args.mebibytes) << 20, samples)
        for link in args.measures:
            if link != "samples":
                _time(link, args, samples)


if __name__ == "__main__":
    main()
