"""The variables that tell a process which rank it is."""

import os
import secrets
import socket

_LOOPBACK = "127.0.0.1"


def rank_environments(size: int) -> list[dict[str, str]]:
    """An environment for each rank of a new job, for Kingpost and for torch.distributed."""
    # Inside another torchrun job, these would send torch to that job's store.
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")
    }
    shared = {
        "PYTHONUNBUFFERED": "1",  # Ranks write to pipes, which Python would buffer.
        **inherited,
        "KINGPOST_JOB": f"run-{os.getpid()}-{secrets.token_hex(8)}",
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(_free_port()),
        **dict.fromkeys(("KINGPOST_SIZE", "WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
    }
    return [
        shared | dict.fromkeys(("KINGPOST_RANK", "RANK", "LOCAL_RANK"), str(rank))
        for rank in range(size)
    ]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return int(probe.getsockname()[1])
