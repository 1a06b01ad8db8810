"""Three processes that call NCCL through ctypes, with no GPU, and lose rank 2 and then rank 1.

The arguments are the library to open, and a folder in which to meet.
"""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

INT32, SUM, SHRINK_ABORT, REMOTE_ERROR = 2, 0, 1, 6
rank = int(os.environ["RANK"])
folder = Path(sys.argv[2])
nccl = ctypes.CDLL(sys.argv[1])
nccl.ncclGetLastError.restype = ctypes.c_char_p


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_byte * 128),)


def call(name, *arguments):
    assert getattr(nccl, name)(*arguments) == 0, nccl.ncclGetLastError(None)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def state_of(comm):
    state = ctypes.c_int()
    call("ncclCommGetAsyncError", comm, ctypes.byref(state))
    return state.value


def add_up(comm):
    """Returns the result code, and the last element of a sum in the registered memory."""
    values = (ctypes.c_int * 1024).from_address(memory.value)
    values[:] = [10**rank] * len(values)
    count = ctypes.c_size_t(len(values))
    return nccl.ncclAllReduce(values, values, count, INT32, SUM, comm, None), values[-1]


if rank == 0:
    made = UniqueId()
    call("ncclGetUniqueId", ctypes.byref(made))
    (folder / "draft").write_bytes(bytes(made))
    (folder / "draft").rename(folder / "id")
wait_for((folder / "id").exists)
world, pair, memory, window = (ctypes.c_void_p() for _ in range(4))
unique_id = UniqueId.from_buffer_copy((folder / "id").read_bytes())
call("ncclCommInitRank", ctypes.byref(world), 3, unique_id, rank)
call("ncclMemAlloc", ctypes.byref(memory), ctypes.c_size_t(4096))
call("ncclCommWindowRegister", world, memory, ctypes.c_size_t(4096), ctypes.byref(window), 1)
assert add_up(world) == (0, 111)

if rank == 2:
    os.kill(os.getpid(), signal.SIGKILL)
wait_for(lambda: state_of(world) == REMOTE_ERROR)
assert b"rank 2 died" in nccl.ncclGetLastError(None)
(folder / f"noticed by {rank}").touch()
wait_for((folder / f"noticed by {1 - rank}").exists)
lost = ctypes.c_int(2)
call("ncclCommShrink", world, ctypes.byref(lost), 1, ctypes.byref(pair), None, SHRINK_ABORT)
call("ncclCommAbort", world)
assert add_up(pair) == (0, 11)

# Rank 1 exits without destroying anything. That is an error only for a call that needs it.
if rank == 0:
    time.sleep(0.5)
    assert state_of(pair) == 0
    assert add_up(pair) == (REMOTE_ERROR, -1)
    assert b"rank 1 closed" in nccl.ncclGetLastError(pair)
assert "/libnccl" not in Path("/proc/self/maps").read_text()
print("done")
