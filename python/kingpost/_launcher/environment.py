"""The variables that tell a process which rank it is."""

import os
import secrets
import socket
from dataclasses import dataclass

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Placement:
    """This host's ranks among the job's."""

    ranks: range
    size: int
    master: tuple[str, int] | None = None
    """Rank 0's host and torch's port there, if the job spans hosts."""


def rank_environments(placement: Placement) -> dict[int, dict[str, str]]:
    """An environment for each rank on this host, for Kingpost and for torch.distributed."""
    # Inside another torchrun job, these would send torch to that job's store.
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")
    }
    host, port = placement.master or (_LOOPBACK, _free_port())
    shared = {
        "PYTHONUNBUFFERED": "1",  # Ranks write to pipes, which Python would buffer.
        **inherited,
        "KINGPOST_JOB": f"run-{os.getpid()}-{secrets.token_hex(8)}",
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
        **dict.fromkeys(("KINGPOST_SIZE", "WORLD_SIZE"), str(placement.size)),
        **dict.fromkeys(("KINGPOST_LOCAL_SIZE", "LOCAL_WORLD_SIZE"), str(len(placement.ranks))),
    }
    return {
        rank: shared | {"KINGPOST_RANK": str(rank), "RANK": str(rank), "LOCAL_RANK": str(index)}
        for index, rank in enumerate(placement.ranks)
    }


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return int(probe.getsockname()[1])
