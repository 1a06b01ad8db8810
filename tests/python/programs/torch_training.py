"""DDP, FSDP2 and DTensor on two ranks, beside the same on Gloo."""

import functools

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from checks import DEVICE, ON_GPU, run_all, same, start
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

RANK, SIZE = start()
GLOO = dist.new_group(backend="gloo")
CPU = torch.device("cpu")
STEPS = 50


def make_model(device, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 34), nn.Tanh(), nn.Linear(34, 3)).to(device)


def train(model, device):
    """The loss at each step, on data that differ by rank."""
    generator = torch.Generator().manual_seed(RANK)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    losses = []
    for _ in range(STEPS):
        x = torch.randn(32, 16, generator=generator).to(device)
        loss = (model(x) - x[:, :3]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def follows_gloo(wrap, wrap_for_gloo=None):
    """Gloo trains on the CPU, where it has every collective."""
    losses = train(wrap(dist.group.WORLD, DEVICE), DEVICE)
    expected = train((wrap_for_gloo or wrap)(GLOO, CPU), CPU)
    torch.testing.assert_close(losses, expected, rtol=1e-3 if ON_GPU else 1e-5, atol=0)
    assert losses[-1] < losses[0] / 5
    assert not torch.allclose(losses, train(make_model(CPU), CPU), rtol=1e-2)


def replicate(group, device, **options):
    return DistributedDataParallel(make_model(device, seed=RANK), process_group=group, **options)


def check_ddp_follows_gloo():
    follows_gloo(replicate)
    options = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
    follows_gloo(functools.partial(replicate, **options))


def check_fsdp2_follows_gloo():
    def shard(group, device):
        model, mesh = make_model(device), DeviceMesh.from_group(group, device.type)
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        return model

    # In torch 2.8, Gloo's reduce-scatter sums when asked to average. DDP takes the same steps.
    dist.reduce_scatter_tensor(mean := torch.zeros(1), torch.ones(SIZE), dist.ReduceOp.AVG, GLOO)
    follows_gloo(shard, shard if mean == 1 else replicate)


def check_dtensor():
    mesh = init_device_mesh(DEVICE.type, (1, SIZE), mesh_dim_names=("dp", "tp"))["tp"]
    whole = torch.arange(35.0, device=DEVICE).view(5, 7)
    rows = distribute_tensor(whole + RANK, mesh, [Shard(0)])
    same(rows.full_tensor(), whole)
    same(rows.redistribute(mesh, [Shard(1)]).to_local(), whole.chunk(SIZE, 1)[RANK])
    partial = DTensor.from_local(whole, mesh, [Partial()])
    same(partial.redistribute(mesh, [Replicate()]).to_local(), SIZE * whole)
    same(partial.redistribute(mesh, [Shard(0)]).to_local(), SIZE * whole.chunk(SIZE)[RANK])

    plain, x = make_model(DEVICE), torch.randn(4, 16, device=DEVICE)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    split = parallelize_module(make_model(DEVICE), mesh, plan)
    for model in (plain, split):
        model(x).square().sum().backward()
    torch.testing.assert_close(split[0].weight.grad.full_tensor(), plain[0].weight.grad)


def check_compiled_collectives():
    group = dist.new_group()

    def step(x):
        y = 2 * x
        dist.all_reduce(y)
        dist.all_reduce(y, group=group)
        return functional.all_gather_tensor(y, 0, group)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    same(compiled(torch.ones(3, device=DEVICE)), torch.full((3 * SIZE,), 2.0 * SIZE * SIZE))


run_all(globals())
