"""Trains on three ranks, of which rank 1 is killed. Arguments: DEVICE, and "ddp" or "fsdp"."""

import os
import signal
import sys

import torch
import torch.distributed as dist
from checks import DEVICE, start
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

RANK, SIZE = start()
model = torch.nn.Linear(8, 9).to(DEVICE)
if sys.argv[2] == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
else:
    fully_shard(model, mesh=init_device_mesh(DEVICE.type, (SIZE,)))
try:
    for step in range(1000):
        loss = model(torch.randn(4, 8, device=DEVICE)).square().sum()
        loss.backward()
        loss.item()
        if step == 5 and RANK == 1:
            os.kill(os.getpid(), signal.SIGKILL)
except RuntimeError as error:
    print(f"step {step}:", " ".join(str(error).split()))
dist.destroy_process_group()
