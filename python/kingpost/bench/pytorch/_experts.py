"""Times the traffic of a mixture of experts: kingpost.moe, or PyTorch around an all-to-all."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.dlpack import from_dlpack

import kingpost.torch
from kingpost.bench.pytorch._timing import Figures, require, slowest, time_graph, time_host

EXPERTS, TOP_K, HIDDEN, TOKENS = 256, 8, 7168, 16


def _exact_exchange(x: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
    """The usual way: it sends only the rows that are picked, and so reads counts on the host."""
    ranks = dist.get_world_size()
    experts, order = picks.flatten().sort(stable=True)
    sent = experts.new_zeros(EXPERTS).scatter_add_(0, experts, torch.ones_like(experts))
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    outgoing, incoming = torch.stack([sent, received]).view(2, ranks, -1).sum(2).tolist()
    rows = x.new_empty(sum(incoming), HIDDEN)
    dist.all_to_all_single(rows, x[order // TOP_K], incoming, outgoing)
    slots = torch.arange(EXPERTS, device=x.device) % (EXPERTS // ranks)
    by_expert = slots.repeat_interleave(received, output_size=len(rows)).argsort(stable=True)
    results = rows[by_expert]

    rows[by_expert] = results
    back = x.new_empty(len(order), HIDDEN)
    dist.all_to_all_single(back, rows, outgoing, incoming)
    picked = torch.empty_like(back).index_copy_(0, order, back)
    return torch.bmm(weights.to(x.dtype)[:, None], picked.view(TOKENS, TOP_K, -1))[:, 0]


def _padded_exchange(x: Tensor, picks: Tensor, weights: Tensor, room: int) -> Tensor:
    """For a graph: every pair of ranks exchanges `room` rows."""
    ranks = dist.get_world_size()
    experts = picks.flatten()
    owner = experts // (EXPERTS // ranks)
    earlier = (owner[:, None] == torch.arange(ranks, device=x.device)).cumsum(0)
    place = owner * room + earlier.gather(1, owner[:, None])[:, 0] - 1
    labels = experts.new_full((ranks * room,), EXPERTS).index_copy_(0, place, experts)
    sent = x.new_empty(ranks * room, HIDDEN)
    sent[place.view(TOKENS, TOP_K)] = x[:, None]
    rows, their_labels = torch.empty_like(sent), torch.empty_like(labels)
    dist.all_to_all_single(their_labels, labels)
    dist.all_to_all_single(rows, sent)
    by_expert = their_labels.argsort(stable=True)
    results = rows[by_expert]

    rows[by_expert] = results
    dist.all_to_all_single(sent, rows)
    return torch.bmm(weights.to(x.dtype)[:, None], sent[place].view(TOKENS, TOP_K, -1))[:, 0]


def _kingpost_exchanges(
    x: Tensor, picks: Tensor, weights: Tensor
) -> dict[str, Callable[[], Tensor]]:
    comm = kingpost.torch.communicator(device=x.device)
    group = kingpost.moe.Group(comm, experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=TOKENS)
    window = comm.window(group.capacity * HIDDEN * 2).array((group.capacity, HIDDEN), x.dtype)
    made = group.route(picks)

    def exchange(rows: Tensor | None, *, routes: bool = True) -> Tensor:
        route = group.route(picks) if routes else made
        out: Tensor = group.combine(route, group.dispatch(route, x, rows), weights)
        return out

    return {
        "": functools.partial(exchange, None),
        " (in a window)": functools.partial(exchange, from_dlpack(window)),
        " (and routed before)": functools.partial(exchange, from_dlpack(window), routes=False),
    }


def tokens(device: torch.device) -> Figures:
    """From top-k indices to rows grouped by expert, and back to weighted sums."""
    torch.manual_seed(dist.get_rank())
    x = torch.randn(TOKENS, HIDDEN, device=device, dtype=torch.bfloat16)
    scores, picks = torch.rand(TOKENS, EXPERTS, device=device).topk(TOP_K)
    weights = scores / scores.sum(1, keepdim=True)
    if dist.get_backend() == "kingpost":
        captured = _kingpost_exchanges(x, picks, weights)
        eager = captured[""]
    else:
        # The least room that this batch needs, which a real server could not know beforehand.
        room = (picks.flatten() // (EXPERTS // dist.get_world_size())).bincount().max()
        dist.all_reduce(room, dist.ReduceOp.MAX)
        captured = {"": functools.partial(_padded_exchange, x, picks, weights, int(room))}
        eager = functools.partial(_exact_exchange, x, picks, weights)
    for step in (eager, *captured.values()):
        require(torch.allclose(step(), x, rtol=0.02), "dispatch and combine")
    for variant, step in captured.items():
        yield f"tokens, graph{variant}", time_graph(step, 20)

    def batch() -> None:
        for _ in range(20):
            eager()
        torch.cuda.synchronize()

    yield "tokens, eager", slowest(time_host(batch, 1, torch.cuda.synchronize)) / 20


def _time_copy(to: Tensor, source: Tensor, pieces: int) -> float:
    """At once or piece by piece, whichever is faster."""

    def copy(count: int) -> None:
        for a, b in zip(to.tensor_split(count), source.tensor_split(count), strict=True):
            a.copy_(b)

    return min(time_graph(functools.partial(copy, count), 5) for count in (1, pieces))


def weights(device: torch.device) -> Figures:
    """Experts of 3 x 7168 x 2048, beside one copy of as many bytes as the replicas have.

    A case's name has the replicas, the experts that have any, and the most of those on a rank.
    """
    if dist.get_backend() != "kingpost":
        return
    comm = kingpost.init(group=dist.group.WORLD, device=str(device), max_blocks=128, timeout=30)
    experts, shape = 8 * comm.size, (3, HIDDEN, 2048)
    group = kingpost.moe.Group(
        comm, experts=experts, top_k=1, hidden=1, max_tokens=8192, spare_slots=2
    )
    torch.manual_seed(0)
    skewed = torch.randn(experts, device=device).exp()
    one_hot = (torch.arange(experts, device=device) == 0).float()
    for name, odds in (("lognormal", skewed), ("one expert", one_hot)):
        route = group.route(torch.multinomial(odds, 8192, replacement=True)[:, None])
        held = route.replicas[route.replicas >= 0]
        most = int((held.unique() // 8).bincount().max())
        label = f"{name} {len(held)}/{len(held.unique())}/{most}"
        for call, dtype in (("sync", torch.bfloat16), ("reduce", torch.float32)):
            masters = torch.zeros(8, *shape, device=device, dtype=dtype)
            spare = group.spare(call, shape, dtype)
            step = functools.partial(group.sync_weights, route, masters, spare)
            if call == "reduce":
                step = functools.partial(group.reduce_gradients, route, spare, masters)
            yield f"{label}: {call}", time_graph(step, 5)
            pair = masters.new_zeros(2, len(held) if comm.rank == 0 else 0, *shape)
            yield f"{label}: copy beside {call}", _time_copy(pair[0], pair[1], len(held))
    comm.close()
