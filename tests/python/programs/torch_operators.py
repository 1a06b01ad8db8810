"""kingpost.torch on two ranks: operators, their gradients, the allocator and the error word."""

import gc

import pytest
import torch
import torch.distributed as dist
from checks import DEVICE, ON_GPU, run_all, same, start

import kingpost
import kingpost.torch

RANK, SIZE = start()
RANKS = range(SIZE)
COMM = kingpost.torch.communicator(device=DEVICE)
OPS = kingpost.torch.Collectives(COMM)
SHAPE = (2 * SIZE, SIZE, 3 * SIZE, 8)
ROWS = [[SIZE + 1] + [1] * (SIZE - 1) for _ in RANKS]  # [sender][receiver]
ROWS_IN = [ROWS[sender][RANK] for sender in RANKS]


def noise(seed, shape=SHAPE, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def on_root(rank, value):
    return value if rank == 1 else 0 * value


# Each has the call, and what rank r gets as a function of every rank's input.
CASES = {
    "all_reduce": (OPS.all_reduce, lambda xs, r: sum(xs)),
    "average": (lambda x: OPS.all_reduce(x, op="avg"), lambda xs, r: sum(xs) / SIZE),
    "all_gather": (OPS.all_gather, lambda xs, r: torch.cat(xs)),
    "reduce_scatter": (OPS.reduce_scatter, lambda xs, r: sum(xs).chunk(SIZE)[r]),
    "all_to_all": (OPS.all_to_all, lambda xs, r: torch.cat([x.chunk(SIZE)[r] for x in xs])),
    "unequal": (
        lambda x: OPS.all_to_all(x, send_rows=ROWS[RANK], recv_rows=ROWS_IN),
        lambda xs, r: torch.cat([x.split(rows)[r] for x, rows in zip(xs, ROWS, strict=True)]),
    ),
    "broadcast": (lambda x: OPS.broadcast(x, 1), lambda xs, r: xs[1] + 0 * sum(xs)),
    "reduce": (lambda x: OPS.reduce(x, 1), lambda xs, r: on_root(r, sum(xs))),
    "gather": (lambda x: OPS.gather(x, 1), lambda xs, r: on_root(r, torch.cat(xs))),
    "scatter": (lambda x: OPS.scatter(x, 1), lambda xs, r: (xs[1] + 0 * sum(xs)).chunk(SIZE)[r]),
    "last_axis": (OPS.all_gather_last_axis, lambda xs, r: torch.cat(xs, -1)),
    "to_heads": (OPS.sequence_to_heads, lambda xs, r: torch.cat(xs, 1).chunk(SIZE, 2)[r]),
    "to_sequence": (OPS.heads_to_sequence, lambda xs, r: torch.cat(xs, 2).chunk(SIZE, 1)[r]),
}


def check_values_and_gradients():
    for name, (call, model) in CASES.items():
        xs = [noise(rank).requires_grad_() for rank in RANKS]
        outs = [model(xs, rank) for rank in RANKS]
        sum((out * noise(9 + rank, out.shape)).sum() for rank, out in enumerate(outs)).backward()

        x = noise(RANK).mT.contiguous().mT.requires_grad_()
        out = call(x)
        out.backward(noise(9 + RANK, out.shape))
        torch.testing.assert_close(out, outs[RANK], msg=name)
        torch.testing.assert_close(x.grad, xs[RANK].grad, msg=f"{name}'s gradient")


def norm_inputs(rank):
    seeds = ((rank, (5, 64)), (10 + rank, (5, 64)), (20 + rank, (64,)))
    return [noise(*each, dtype=torch.float32).requires_grad_() for each in seeds]


def norm_loss(rank, out, total):
    return (out * noise(30 + rank, out.shape)).sum() + (total * noise(40 + rank, out.shape)).sum()


def check_the_norm_and_its_gradients():
    inputs = [norm_inputs(rank) for rank in RANKS]
    results = []
    for _, residual, weight in inputs:
        total = residual + sum(each[0] for each in inputs)
        results.append((total * torch.rsqrt(total.square().mean(-1, True) + 0.01) * weight, total))
    sum(norm_loss(rank, *results[rank]) for rank in RANKS).backward()

    own = norm_inputs(RANK)
    out, total = OPS.all_reduce_rms_norm(*own, eps=0.01)
    norm_loss(RANK, out, total).backward()
    torch.testing.assert_close((out, total), results[RANK])
    torch.testing.assert_close([each.grad for each in own], [each.grad for each in inputs[RANK]])

    with torch.no_grad():
        scale = torch.tensor([0.5], device=DEVICE)
        small, _ = OPS.all_reduce_rms_norm(*own, eps=0.01, scale=scale, dtype=torch.float8_e4m3fn)
        same(small.float(), (2 * out).to(torch.float8_e4m3fn).float())
        OPS.all_reduce_rms_norm_(*own, eps=0.01)
        same(own[0], out)
        same(own[1], total)


def check_compiles_without_a_break():
    def step(x, residual, weight):
        results = [call(2 * x) + 1 for call, _ in CASES.values()]
        results += OPS.all_reduce_rms_norm(x.sin(), residual, weight)
        return sum(each.square().mean() for each in results)

    def infer(x, residual, weight):
        return OPS.all_reduce_rms_norm_(x.sin(), residual, weight)[0] + 1

    def run(transform):
        shapes = (SHAPE, SHAPE, SHAPE[-1:])
        inputs = [
            noise(RANK + i, shape, torch.float32).requires_grad_() for i, shape in enumerate(shapes)
        ]
        loss = transform(step)(*inputs)
        loss.backward()
        with torch.no_grad():
            inferred = transform(infer)(*inputs)
        return loss, inferred, inputs[1], [each.grad for each in inputs]

    # On the CPU, Inductor would spend a minute in the C++ compiler.
    backend = "inductor" if ON_GPU else "aot_eager"
    compiled = run(lambda function: torch.compile(function, fullgraph=True, backend=backend))
    torch.testing.assert_close(compiled, run(lambda function: function))


def check_dynamic_shapes_need_one_graph():
    graphs = []

    def keep(graph, _inputs):
        graphs.append(graph)
        return graph

    def step(x):
        return OPS.reduce_scatter(OPS.all_gather(x))

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=keep)
    for rows in (3, 7):
        same(compiled(torch.ones(rows, 5, device=DEVICE)), torch.full((rows, 5), float(SIZE)))
    assert len(graphs) == 1


def check_refusals():
    with pytest.raises(ValueError, match="axis 0 is no multiple of the 2 ranks"):
        OPS.reduce_scatter(noise(0, (3,)))
    with pytest.raises(ValueError, match="too few axes"):
        OPS.sequence_to_heads(noise(0, (4, 4)))
    with pytest.raises(NotImplementedError, match="op='max' has no gradient"):
        OPS.all_reduce(noise(0).requires_grad_(), op="max").sum().backward()
    with pytest.raises(TypeError, match=r"must be a kingpost\.Communicator"):
        kingpost.torch.Collectives(dist.group.WORLD)


def check_the_allocator():
    allocator = kingpost.torch.Allocator(COMM, 64 << 20)
    padding = allocator.empty(1 + RANK * 12345, dtype=torch.uint8).fill_(7)  # Offsets may differ.
    x = allocator.empty((512, 1024), dtype=torch.float32).fill_(RANK + 1)
    assert x in allocator
    assert x.data_ptr() % 512 == 0
    assert torch.empty_like(x) not in allocator
    dist.all_reduce(x)
    same(x, torch.full(x.shape, SIZE * (SIZE + 1) / 2))
    for _ in range(10):
        assert allocator.empty(24 << 20, dtype=torch.uint8) in allocator
    with pytest.raises((MemoryError, torch.OutOfMemoryError)):
        allocator.empty(65 << 20, dtype=torch.uint8)
    del allocator
    gc.collect()
    COMM.window(1)  # Frees the windows that nobody holds.
    assert padding.eq(7).all()


def gpu_check_a_model_lands_in_the_window():
    allocator = kingpost.torch.Allocator(COMM, 128 << 20)
    with allocator.use():
        model = torch.nn.Linear(512, 512, device=DEVICE)
        x = torch.full((1 << 22,), RANK + 1.0, device=DEVICE)
        doubled = 2 * x
    assert all(each in allocator for each in (model.weight, x, doubled))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=allocator.pool.id):
        out = OPS.all_reduce(doubled + 1)
    assert out in allocator
    graph.replay()
    same(out, torch.full(x.shape, SIZE * (SIZE + 2.0)))


def check_the_error_word():
    comm = kingpost.init(group=dist.group.WORLD, device=DEVICE, timeout=30)
    word, x = kingpost.torch.error_word(comm), noise(0)
    assert (word.device, word.dtype, word.shape) == (DEVICE, torch.int64, (1,))
    comm.all_reduce(x)
    assert word.item() == 0
    try:
        comm.all_reduce(x, op="max" if RANK else "sum")
    except kingpost.CallMismatch:
        assert not ON_GPU
    token, flag = torch.cat([x.argmax().view(1), word]).tolist()
    assert flag != 0, token
    with pytest.raises(kingpost.CallMismatch):
        comm.check()
    comm.close()
    assert word.item() != 0


run_all(globals())
