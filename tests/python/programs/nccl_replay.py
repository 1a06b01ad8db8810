"""The sequences of calls that PyTorch 2.16's nccl backend makes, through ctypes.

Processes 0 to 2 are the job, and 3 replaces 2 once that is killed. They take GPU 0 unless
CUDA_VISIBLE_DEVICES is empty.
"""

import contextlib
import ctypes
import os
import signal
import struct
import time
from ctypes import byref, c_int, c_size_t, c_void_p

from nccl_calls import (
    IN_PROGRESS,
    INT32,
    INVALID_USAGE,
    REMOTE_ERROR,
    SHRINK_ABORT,
    SUM,
    call,
    nccl,
    rank,
    shared_id,
    state_of,
    wait_for,
)

SIZE, UNSET, NO_COLOR, HOST_SCALAR, SYMMETRIC, SUSPEND_MEMORY = 3, -(2**31), -1, 1, 1, 1
MAGIC, HEADERS_VERSION = 0xCAFEBEEF, 23203
NAME = ctypes.create_string_buffer(b"default_pg")
PEERS = range(SIZE)

copy = ctypes.memmove
if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    cuda, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    copy = cuda.cuMemcpy


def config(blocking):
    """As NCCL 2.32 lays it out, which is longer than the library knows."""
    layout = struct.Struct("NII4iP2iP15i0P")
    head = (layout.size, MAGIC, HEADERS_VERSION, blocking, UNSET, UNSET, UNSET, 0, UNSET, UNSET)
    return layout.pack(*head, ctypes.addressof(NAME), *[UNSET] * 15)


class Tensor:
    """Of int32, from the backend's allocator. ctypes passes it as its address."""

    def __init__(self, values):
        self._as_parameter_, self.count = c_void_p(), c_size_t(len(values))
        self.bytes = c_size_t(4 * len(values))
        call("ncclMemAlloc", byref(self._as_parameter_), self.bytes)
        copy(self, (c_int * len(values))(*values), self.bytes)

    def tolist(self):
        values = (c_int * self.count.value)()
        copy(values, self, self.bytes)
        return list(values)


@contextlib.contextmanager
def group():
    call("ncclGroupStart")
    yield
    call("ncclGroupEnd")


def finish(result, *comms):
    """Polls as torch does after a call that may go on in the background."""
    assert result in (0, IN_PROGRESS), nccl.ncclGetLastError(None)
    for comm in comms:
        wait_for(lambda comm=comm: state_of(comm) != IN_PROGRESS)
    assert state_of(comms[-1]) == 0, nccl.ncclGetLastError(comms[-1])


def place_of(comm):
    place = c_int(), c_int()
    call("ncclCommUserRank", comm, byref(place[0]))
    call("ncclCommCount", comm, byref(place[1]))
    return place[0].value, place[1].value


def total(comm, op=SUM):
    x = Tensor([10**rank])
    call("ncclAllReduce", x, x, x.count, INT32, op, comm, None)
    return x.tolist()[0]


def replay_collectives(comm):
    x, segment = Tensor([rank] * 2), c_void_p()
    call("ncclCommRegister", comm, x, x.bytes, byref(segment))
    # The calls on lists of tensors are groups of rooted calls, or of messages.
    parts = [Tensor([-1] * 2) for _ in PEERS]
    with group():
        for root in PEERS:
            call("ncclBroadcast", x, parts[root], x.count, INT32, root, comm, None)
    assert [part.tolist() for part in parts] == [[peer] * 2 for peer in PEERS]
    with group():
        for root in PEERS:
            out = x if root == rank else None
            call("ncclReduce", parts[root], out, x.count, INT32, SUM, root, comm, None)
    assert x.tolist() == [SIZE * rank] * 2
    with group():
        for peer in PEERS:
            call("ncclSend", x, x.count, INT32, peer, comm, None)
            call("ncclRecv", parts[peer], x.count, INT32, peer, comm, None)
    assert [part.tolist() for part in parts] == [[SIZE * peer] * 2 for peer in PEERS]
    call("ncclCommDeregister", comm, segment)

    op = c_int()
    call("ncclRedOpCreatePreMulSum", byref(op), byref(c_int(2)), INT32, HOST_SCALAR, comm)
    assert total(comm, op) == 222
    call("ncclRedOpDestroy", op, comm)

    estimate = ctypes.create_string_buffer(
        struct.pack("NIIf0N", 24, 0x74685283, HEADERS_VERSION, 0)
    )
    call("ncclGroupStart")
    call("ncclAllReduce", x, x, x.count, INT32, SUM, comm, None)
    call("ncclGroupSimulateEnd", estimate)
    assert struct.unpack_from("f", estimate, 16)[0] < 0
    assert x.tolist() == [SIZE * rank] * 2

    child = c_void_p()
    call("ncclCommSplit", comm, NO_COLOR if rank == 1 else 0, rank, byref(child), config(1))
    if rank != 1:
        assert total(child) == 101
        call("ncclCommFinalize", child)
        call("ncclCommDestroy", child)


def wait_signal(comm, peer):
    call("ncclGroupStart")
    call("ncclWaitSignal", 1, (c_int * 4)(1, peer, 0, 0), comm, None)
    return nccl.ncclGroupEnd()


def replay_windows(comm):
    # More than the queue to another host holds, and no whole number of its slots.
    count = 300_001
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    x = Tensor(range(rank, rank + count))
    target, window, address = Tensor([-1] * (count + 2)), c_void_p(), c_void_p()
    call("ncclCommWindowRegister", comm, target, target.bytes, byref(window), SYMMETRIC)
    call("ncclWinGetUserPtr", comm, window, byref(address))
    assert address.value == target._as_parameter_.value
    with group():
        call("ncclPutSignal", x, x.count, INT32, after, window, c_size_t(4), 0, 0, 0, comm, None)
    with group():
        call("ncclSignal", after, 0, 0, 0, comm, None)
    # Windows may come and go while a put has yet to land.
    spare, other = Tensor([0]), c_void_p()
    call("ncclCommWindowRegister", comm, spare, spare.bytes, byref(other), SYMMETRIC)
    call("ncclCommWindowDeregister", comm, other)
    assert wait_signal(comm, before) == 0
    assert target.tolist() == [-1, *range(before, before + count), -1]
    call("ncclCommWindowDeregister", comm, window)

    suspended = ctypes.c_uint64()
    call("ncclCommSuspend", comm, SUSPEND_MEMORY)
    call("ncclCommMemStats", comm, 1, byref(suspended))
    assert suspended.value == 1
    assert nccl.ncclSignal(after, 0, 0, 0, comm, None) == INVALID_USAGE
    call("ncclCommResume", comm)
    # The second signal has outlasted all that.
    assert wait_signal(comm, before) == 0
    assert total(comm) == 111


def lose_a_rank(comm):
    """Returns the survivors' communicator."""
    if rank == 2:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    wait_signal(comm, 2)
    wait_for(lambda: state_of(comm) == REMOTE_ERROR)
    assert b"rank 2 " in (error := nccl.ncclGetLastError(comm)), error
    finish(nccl.ncclCommRevoke(comm, 0), comm)
    pair = c_void_p()
    result = nccl.ncclCommShrink(comm, byref(c_int(2)), 1, byref(pair), config(0), SHRINK_ABORT)
    finish(result, comm, pair)
    call("ncclCommAbort", comm)
    return pair


world, pair, grown = c_void_p(), None, c_void_p()
if rank < SIZE:
    call("ncclCommInitRankConfig", byref(world), SIZE, shared_id(), rank, config(1))
    assert place_of(world) == (rank, SIZE)
    replay_collectives(world)
    replay_windows(world)
    pair = lose_a_rank(world)
    shared_id("ncclCommGetUniqueId", pair)
    finish(nccl.ncclCommGrow(pair, SIZE, None, -1, byref(grown), config(0)), pair, grown)
    call("ncclCommAbort", pair)
else:
    invitation = shared_id("ncclCommGetUniqueId")
    finish(nccl.ncclCommGrow(None, SIZE, byref(invitation), 2, byref(grown), config(0)), grown)
assert place_of(grown) == (min(rank, 2), SIZE)
assert total(grown) == 1011

# The replacement signals and exits at once, without destroying anything.
target, window = Tensor([0]), c_void_p()
call("ncclCommWindowRegister", grown, target, target.bytes, byref(window), SYMMETRIC)
if rank == SIZE:
    x = Tensor([7])
    for peer in (0, 1):
        call("ncclPutSignal", x, x.count, INT32, peer, window, c_size_t(0), 0, 0, 0, grown, None)
    x.tolist()
else:
    time.sleep(0.3)
    assert wait_signal(grown, 2) == 0
    assert target.tolist() == [7]
    pair = c_void_p()
    finish(nccl.ncclCommShrink(grown, byref(c_int(2)), 1, byref(pair), None, 0), grown, pair)
    assert total(pair) == 11
    wait_signal(grown, 2)
    wait_for(lambda: state_of(grown) == REMOTE_ERROR)
    assert b"rank 2 " in nccl.ncclGetLastError(grown)
    call("ncclCommDestroy", grown)
print("done")
