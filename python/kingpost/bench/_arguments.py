"""The command's flags. The executable checks those that it is given and fills in their defaults."""

import argparse
from pathlib import Path

_VALUE_FLAGS = {
    "device": (
        "D",
        "cpu, cuda or cuda:N (ranks share that GPU), or gpus (a GPU for each rank); "
        "default: gpus with several GPUs, cuda with one, otherwise cpu",
    ),
    "ranks": ("LIST", "default: 2,4,8, or the number of GPUs with --device gpus"),
    "hosts": (
        "N",
        "make the ranks processes, shared out among N hosts that talk over loopback TCP; "
        "NCCL's too",
    ),
    "collectives": (
        "LIST",
        "all_reduce, all_gather, reduce_scatter, all_to_all (these four by default), broadcast, "
        "reduce, gather, scatter, exchange, all_gather_v, reduce_scatter_v, all_to_all_v; or all",
    ),
    "sizes": ("LIST", "such as 1K,1M; default: 1K to 256M on a GPU, 1K to 8M on the CPU"),
    "min-bytes": ("N", "the start of a geometric series of sizes; default: 1K"),
    "max-bytes": ("N", "its end"),
    "factor": ("N", "its step; default: 2"),
    "type": ("T", "default: bfloat16 on a GPU, float32 on the CPU"),
    "op": ("OP", "sum (default), avg, prod, min or max"),
    "order": ("ORDER", "of Kingpost's additions: rank (default) or any"),
    "buffers": ("LIST", "ordinary, window; default: both"),
    "offset": ("N", "start the buffers N elements past an aligned address"),
    "counts": ("WHERE", "host (default) or device: where variable counts lie"),
    "skew": ("PERCENT", "how far variable counts lie from their mean; default: 12.5"),
    "max-blocks": ("N", "blocks for each rank; default: 16 on a GPU; 0 leaves it to the library"),
    "calls": ("N", "calls in a timed batch; default: by size"),
    "repeats": ("N", "timed batches, of which the median counts; default: 7"),
    "late": ("US", "hold the last rank back before each call, and give the time beyond that"),
    "timeout": ("SECONDS", "the longest wait for a peer; default: 20"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    timing = parser.add_argument_group("what to time")
    for name, (metavar, text) in _VALUE_FLAGS.items():
        timing.add_argument(f"--{name}", dest=name, metavar=metavar, help=text)
    timing.add_argument(
        "--variant",
        action="append",
        metavar="TEXT",
        help="force a plan, such as mode=packet,hops=2, or 'default'; repeat it for a row each",
    )
    timing.add_argument(
        "--cold",
        action="store_true",
        help="put a plain kernel before each call, and keep the buffers out of the L2 cache",
    )
    timing.add_argument(
        "--eager", action="store_true", help="issue a GPU's calls one by one, and not as a graph"
    )
    timing.add_argument(
        "--processes",
        action="store_true",
        help="make ranks processes, by default on the CPU; MPI and Gloo as peers imply it",
    )
    timing.add_argument(
        "--tcp",
        action="store_true",
        help="the same, with each as a host that talks over loopback TCP; the peer's too",
    )

    peers = parser.add_argument_group("what to compare with")
    peers.add_argument("--peer", choices=("nccl", "mpi", "gloo"), help="time this library too")
    peers.add_argument(
        "--nccl", metavar="PATH", help="default: NCCL from pip, otherwise the system's libnccl.so.2"
    )

    files = parser.add_argument_group("files")
    files.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    files.add_argument("--plot", type=Path, metavar="FILE", help="draw them as .png, .svg or .pdf")
    files.add_argument(
        "--load", type=Path, metavar="FILE", help="show saved results instead of timing"
    )


def executable_flags(args: argparse.Namespace) -> list[str]:
    """The given flags that say what to time, as the executable takes them."""
    given = {name: getattr(args, name) for name in _VALUE_FLAGS}
    flags = [f"--{name}={value}" for name, value in given.items() if value is not None]
    flags += [f"--variant={variant}" for variant in args.variant or ()]
    flags += [f"--{name}" for name in ("cold", "eager", "tcp") if getattr(args, name)]
    if args.processes or args.peer in ("mpi", "gloo"):
        flags.append("--processes")
    return flags
