"""A Triton kernel reads a peer's window, of Kingpost's memory and of torch's."""

import os

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
import triton
import triton.language as tl
from checks import DEVICE, run_all, same, start

import kingpost

os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
RANK, SIZE = start("gloo")
COMM = kingpost.init(group=dist.group.WORLD, device=DEVICE, timeout=30)
COUNT = 1 << 20


@triton.jit
def read_peer(table, peer, out, block: tl.constexpr):
    share = tl.load(table + peer).to(tl.pointer_type(tl.float32))
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + offsets, tl.load(share + offsets))


def use(window, x):
    ramp, peer = torch.arange(COUNT, dtype=torch.float32, device=DEVICE), (RANK + 1) % SIZE
    x.copy_(ramp + RANK)
    out = torch.empty_like(ramp)
    table = torch.from_dlpack(window.peer_table())
    assert table.tolist() == window.peers
    COMM.barrier()
    read_peer[(COUNT // 1024,)](table, peer, out, 1024)
    COMM.barrier()
    same(out, ramp + peer)
    same(COMM.all_reduce(x), SIZE * ramp + sum(range(SIZE)))


def gpu_check_a_window():
    window = COMM.window(4 * COUNT)
    use(window, torch.from_dlpack(window.array(COUNT, "float32")))


def gpu_check_symmetric_memory():
    x = symmetric.empty(COUNT, dtype=torch.float32, device=DEVICE)
    handle = symmetric.rendezvous(x, dist.group.WORLD)
    use(COMM.adopt(handle.buffer_ptrs, x.nbytes, owner=(x, handle)), x)
    COMM.close()


run_all(globals())
