"""One of three processes that share GPU 0, of which the last counts as another host."""

import os

import torch

import kingpost

os.environ["KINGPOST_HOST_ID"] = "aab"[int(os.environ["RANK"])]
with kingpost.init(device="cuda:0", timeout=20) as comm:
    others = [peer for peer in range(3) if peer != comm.rank]
    for count in (7, 1 << 21):
        x = torch.full((count,), comm.rank + 1.0, device="cuda")
        # A neighbour's send ends only once this rank receives, and so does the far host's.
        received = [torch.zeros_like(x) for _ in others]
        comm.exchange([(x, peer) for peer in others], zip(received, others, strict=True))
        assert all(y.eq(peer + 1).all() for y, peer in zip(received, others, strict=True))
        assert comm.all_reduce(x).eq(6).all()
    comm.synchronize()
print("exact")
