"""One rank, as a host of its own. Rank 0 prints the measure's figure as JSON."""

import ctypes
import json
import os
import statistics
import sys
import time

import kingpost

_REPEATS = 5
_BATCH_BYTES = 1 << 30
_IDLE_SECONDS = 5


def _total(comm: kingpost.Communicator, own: float) -> float:
    window = comm.window(8)
    word = ctypes.c_double.from_address(window.address)
    word.value = own
    comm.all_reduce(window.array(1, "float64"))
    return word.value


def puts(comm: kingpost.Communicator, size: int) -> float:
    """Bytes a second from rank 0 to rank 1, until the flush has returned."""
    window = comm.window(size)
    remote = comm.expose(window)
    x = window.array(size, "uint8")
    calls = max(min(_BATCH_BYTES // size, 20_000), 1)
    rates = []
    for repeat in range(1, _REPEATS + 1):
        ctypes.memset(window.address, repeat if comm.rank == 0 else 0, size)
        comm.barrier()
        start = time.perf_counter()
        for _ in range(calls if comm.rank == 0 else 0):
            remote.put(x, 1, 0)
        remote.flush()
        rates.append(calls * size / (time.perf_counter() - start))
        comm.barrier()
        if comm.rank == 1 and ctypes.string_at(window.address, size) != bytes([repeat]) * size:
            sys.exit("a put delivered wrong bytes")
    return statistics.median(rates)


def traffic(comm: kingpost.Communicator, size: int) -> float:
    """The bytes that an all-reduce sends between hosts, over the least that any must."""
    x = comm.window(size).array(size // 4, "float32")
    before = comm.network_stats().bytes
    comm.all_reduce(x)
    return _total(comm, comm.network_stats().bytes - before) / (2 * (comm.size - 1) * size)


def idle(comm: kingpost.Communicator, _size: int) -> float:
    """The share of one core that all ranks use together while they make no call."""
    comm.barrier()
    start = time.process_time()
    time.sleep(_IDLE_SECONDS)
    return _total(comm, time.process_time() - start) / _IDLE_SECONDS


def _main(measure: str, size: str) -> None:
    os.environ["KINGPOST_HOST_ID"] = f"host {os.environ['RANK']}"
    with kingpost.init(device="cpu", timeout=60) as comm:
        figure = {"puts": puts, "traffic": traffic, "idle": idle}[measure](comm, int(size))
        if comm.rank == 0:
            print(json.dumps({"figure": figure}))


if __name__ == "__main__":
    _main(*sys.argv[1:])
