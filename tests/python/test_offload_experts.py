"""Offloaded experts and their cache. The CPU runs the GPU's kernels, lane by lane."""

import pickle
import threading

import pytest

from harness import DEVICES

torch = pytest.importorskip("torch")

from kingpost.offload import ClampedSwiglu, Expert, Experts, _experts  # noqa: E402
from kingpost.offload._memory import HostBudget  # noqa: E402
from quantising import SCHEMES, quantised  # noqa: E402
from test_offload import TYPES, normal, same_bits  # noqa: E402

ALL = 1 << 40


def dense_experts(count, hidden, inner, dtype=torch.bfloat16, biases=False, seed=0):
    def expert(seed):
        shapes = (inner, hidden), (inner, hidden), (hidden, inner)
        matrices = [
            normal(*s, dtype=dtype, seed=seed + i) / s[1] ** 0.5 for i, s in enumerate(shapes)
        ]
        added = [normal(s[0], dtype=dtype, seed=seed + 3 + i) for i, s in enumerate(shapes)]
        return Expert(*matrices, *(added if biases else ()))

    return [expert(1000 * seed + 6 * index) for index in range(count)]


def batch(layer, tokens, picks, seed=0, odds=None):
    generator = torch.Generator().manual_seed(seed)
    odds = torch.ones(len(layer)) if odds is None else odds
    ids = torch.multinomial(odds.expand(tokens, -1), picks, generator=generator)
    weights = torch.rand(tokens, picks, generator=generator)
    x = normal(tokens, layer.hidden, dtype=layer.dtype, seed=seed)
    return x.to(layer.device), ids.to(layer.device), weights.to(layer.device)


def check(out, experts, x, ids, weights, activation="silu"):
    """Against fp64. The activations, each pick's result and the sum are rounded."""
    x, ids, weights = x.cpu().double(), ids.cpu(), weights.cpu().double()
    exact, allowed = torch.zeros_like(x), torch.zeros_like(x)
    for index, expert in enumerate(experts):
        gate, up, down, *biases = (0 if each is None else each.double() for each in expert)
        g, u = x @ gate.T + biases[0], x @ up.T + biases[1]
        if isinstance(activation, ClampedSwiglu):
            g, u = g.clamp(max=activation.limit), u.clamp(-activation.limit, activation.limit)
            inner = g * torch.sigmoid(activation.alpha * g) * (u + 1)
        elif activation == "gelu_tanh":
            inner = torch.nn.functional.gelu(g, approximate="tanh") * u
        else:
            inner = torch.nn.functional.silu(g) * u
        share = (weights * (ids == index)).sum(1, keepdim=True)
        result = inner @ down.T + biases[2]
        exact += share * result
        allowed += share * (2 * result.abs() + 6 * (inner**2 @ down.T**2).sqrt())
    assert out.shape == exact.shape
    assert ((out.cpu() - exact).abs() <= allowed * torch.finfo(out.dtype).eps / 2 + 1e-5).all()


def with_slots(experts, slots, device, **options):
    each = Experts(experts, 0, device="cpu", **options)._store.slot_bytes
    layer = Experts(experts, slots * each, device=device, **options)
    assert layer.slots == slots
    return layer


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("hidden", "inner", "activation"),
    [(1, 1, "silu"), (67, 21, "gelu_tanh"), (576, 72, ClampedSwiglu(1.702, 1.5))],
)
def test_any_shape_matches_fp64(hidden, inner, activation, dtype, device):
    experts = dense_experts(5, hidden, inner, dtype, biases=activation != "gelu_tanh")
    layer = with_slots(experts, 2, device, activation=activation)
    for tokens in (1, 19, 70):
        x, ids, weights = batch(layer, tokens, 2, seed=tokens)
        ids[0, 1], ids[-1, 0] = -1, ids[-1, 1].clone()
        weights = weights.to(dtype) if tokens == 19 else weights
        check(layer(x, ids, weights), experts, x, ids, weights, activation)
    assert layer(x[:0], ids[:0], weights[:0]).shape == (0, hidden)
    assert not layer(x, ids[:, :0], weights[:, :0]).any()
    assert not layer(x, torch.full_like(ids, -1).int(), weights).any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantised_experts_compute_with_their_exact_weights(scheme, device):
    pairs = [
        [
            quantised(scheme, *shape, seed=4 * index + i, size=0.1)
            for i, shape in enumerate([(96, 160), (96, 160), (160, 96)])
        ]
        for index in range(4)
    ]
    stored, exact = ([Expert(*(pair[i] for pair in each)) for each in pairs] for i in range(2))
    layer = with_slots(stored, 1, device)
    for tokens in (3, 66):
        arguments = batch(layer, tokens, 2)
        check(layer(*arguments), exact, *arguments)
    for each in layer, Experts(stored, ALL, device=device):
        assert all(map(same_bits, each.expert(2)[:3], exact[2][:3]))
    with pytest.raises(RuntimeError, match="quantised, and cannot hold other values"):
        layer.write(exact)


@pytest.mark.parametrize("device", DEVICES)
def test_neither_cache_nor_packing_nor_rounds_change_a_bit(device, monkeypatch):
    experts = dense_experts(12, 128, 64)
    # One that spills, and one that does not pack.
    experts[1].gate[:8, :64:2] = 0
    experts[2].down[:, ::2] = 0
    resident = Experts(experts, ALL, pack=False, device=device)
    layers = [with_slots(experts, slots, device) for slots in (0, 1, 5, 11, 12)]
    for staged in (1, 3):
        monkeypatch.setattr(_experts, "_STAGING_BYTES", staged * layers[0]._store.slot_bytes)
        layers.append(with_slots(experts, 4, device))
    for step, tokens in enumerate([1, 1, 2, 30, 1, 70, 1, 3, 1, 130, 1, 1]):
        odds = torch.rand(12, generator=torch.Generator().manual_seed(step // 2)) ** 4 + 1e-3
        arguments = batch(resident, tokens, 4, seed=step, odds=odds)
        expected = resident(*arguments)
        assert all(same_bits(layer(*arguments), expected) for layer in layers)
        if tokens <= 64:
            assert same_bits(layers[2](*(each[-1:] for each in arguments)), expected[-1:])
    for layer in layers:
        assert all(same_bits(layer.expert(i).gate, experts[i].gate) for i in range(12))


@pytest.mark.parametrize("device", DEVICES)
def test_the_cache_follows_the_load(device):
    layer = with_slots(dense_experts(40, 16, 8), 6, device, pack=False)

    def hit_rate(popular, steps, tokens=1):
        odds = torch.ones(40)
        odds[popular] = 60
        before = layer.statistics()
        for step in range(steps):
            layer(*batch(layer, tokens, 2, seed=before.picks + step, odds=odds))
        picks, hits, fetched, _ = (a - b for a, b in zip(layer.statistics(), before, strict=True))
        assert picks == 2 * steps * tokens
        assert tokens > 1 or fetched == (picks - hits) * layer._store.slot_bytes
        return hits / picks

    # The six have 91% of the picks.
    for popular in range(10, 16), range(30, 36):
        assert hit_rate(list(popular), 4) < 0.7
        hit_rate(list(popular), 120)
        assert hit_rate(list(popular), 100) > 0.82


@pytest.mark.parametrize("device", DEVICES)
def test_a_prompt_that_picks_every_expert_leaves_its_favourites(device, monkeypatch):
    monkeypatch.setattr(_experts, "_STAGING_BYTES", 1)
    layer = with_slots(dense_experts(8, 16, 8), 2, device)
    x, ids, weights = batch(layer, 100, 1)
    ids[:, 0] = torch.tensor([*range(8), *[5, 7] * 46])
    layer(x, ids, weights)
    before = layer.statistics()
    layer(x[-2:], ids[-2:], weights[-2:])
    assert layer.statistics() == (before.picks + 2, before.hits + 2, *before[2:])


@pytest.mark.parametrize("device", DEVICES)
def test_calls_at_the_same_time_are_right(device):
    layer = with_slots(dense_experts(8, 128, 64), 3, device)
    batches = [batch(layer, 1, 3, seed=seed) for seed in range(40)]
    expected, found = [layer(*each) for each in batches], {}

    def work(name):
        with torch.cuda.stream(torch.cuda.Stream() if device != "cpu" else None):
            found[name] = [out.cpu() for out in [layer(*each) for each in batches[name:] * 3]]

    layer.statistics()
    threads = [threading.Thread(target=work, args=(name,)) for name in range(3)]
    [each.start() for each in threads]
    [each.join() for each in threads]
    for name in range(3):
        assert all(map(same_bits, found[name], expected[name:] * 3))


@pytest.mark.parametrize("device", DEVICES)
def test_a_call_that_finds_the_cache_held_leaves_it_alone(device):
    layer = with_slots(dense_experts(4, 32, 16), 3, device)
    arguments = batch(layer, 5, 4)
    expected, before = layer(*arguments), layer.statistics()
    layer._gpu[0] = 1
    held = layer._gpu.clone()
    assert same_bits(layer(*arguments), expected)
    assert layer.statistics().hits == before.hits
    assert layer._gpu[0] == 1
    assert torch.equal(layer._gpu[32:], held[32:])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 300])
def test_a_graph_follows_the_picks_at_a_real_size(tokens):
    experts = dense_experts(24, 2048, 768)
    layer, resident = with_slots(experts, 6, "cuda"), Experts(experts, ALL, pack=False)
    arguments = batch(layer, tokens, 8)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(*arguments)
    for seed in range(20):
        for own, new in zip(arguments, batch(layer, tokens, 8, seed=seed), strict=True):
            own.copy_(new)
        graph.replay()
        assert same_bits(out, resident(*arguments))
    check(out, experts, *arguments)
    with pytest.raises(RuntimeError, match="a CUDA graph has captured"):
        layer.write(experts)
    layer.forget_graphs()
    layer.write(experts)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("slots", [2, 4])
def test_a_write_takes_effect_or_changes_nothing(device, slots):
    old, new = (dense_experts(4, 64, 64, biases=True, seed=seed) for seed in range(2))
    budget = HostBudget()
    each = Experts(old, 0, device="cpu")._store.slot_bytes
    layer = Experts(old, slots * each, device=device, budget=budget)
    assert budget.used == layer.host_bytes
    assert (layer.host_bytes == 0) == (slots == 4)
    arguments = batch(layer, 9, 2)
    expected = layer(*arguments)
    # These do not pack, so they need more room.
    for expert in new:
        expert.gate[:, ::2] = 0
    budget.limit = budget.used
    with pytest.raises(MemoryError, match="host_bytes is"):
        layer.write(new)
    with pytest.raises(ValueError, match="the new experts are 3 of"):
        layer.write(new[:3])
    assert same_bits(layer(*arguments), expected)
    budget.limit = None
    layer.write(new)
    check(layer(*arguments), new, *arguments)
    assert all(map(same_bits, layer.expert(-1), new[-1]))
    assert budget.used == layer.host_bytes


def test_sizes_are_known_beforehand():
    experts = dense_experts(6, 512, 256, biases=True)
    shapes = Expert(*(each.to("meta") for each in experts[0]))
    for pack in (True, False):
        layer = Experts(experts, 0, pack=pack, device="cpu")
        assert 6 * _experts.expert_bytes(shapes, pack) == pytest.approx(layer.host_bytes, rel=0.03)
        for tokens in (1, 500):
            bound = _experts.experts_workspace_bytes(shapes, tokens, 2)
            assert layer.workspace_bytes(tokens, 2) <= bound


@pytest.mark.parametrize("device", DEVICES)
def test_bad_arguments_are_named(device):
    experts = dense_experts(3, 32, 16)
    first = experts[0]
    layer = Experts(experts, 0, device=device)
    x, ids, weights = batch(layer, 4, 2)

    def make(*given, **options):
        return Experts(given, 0, device=device, **options)

    for call, kind, words in [
        (make, ValueError, "there are 0 experts"),
        (lambda: make(*[first] * 1025), ValueError, "takes 1 to 1024"),
        (lambda: make(tuple(first)), TypeError, "must be an offload.Expert"),
        (lambda: make(first, activation="relu"), ValueError, "activation is 'relu'"),
        (lambda: make(first._replace(up=first.down)), ValueError, r"its up is \[32, 16\]"),
        (lambda: make(first._replace(down=first.up)), ValueError, r"its down is \[16, 32\]"),
        (lambda: make(first._replace(up_bias=x[0])), ValueError, r"up_bias must be \[16\]"),
        (lambda: make(first, *dense_experts(1, 32, 8)), ValueError, r"experts\[1\] is \[8, 32\]"),
        (lambda: layer(x[:, :5], ids, weights), ValueError, r"need \[tokens, 32\]"),
        (lambda: layer(x, ids[:3], weights), ValueError, r"\[4, 32\] and \[3, 2\]"),
        (lambda: layer(x, ids, weights[:, :1]), ValueError, "weights has the shape"),
        (lambda: layer(x, ids.byte(), weights), TypeError, "ids is torch.uint8"),
        (lambda: layer(x, ids, weights.double()), TypeError, "weights is torch.float64"),
        (lambda: layer.workspace_bytes(2**30, 2), ValueError, "but the limit is"),
        (lambda: pickle.dumps(layer), TypeError, "cannot be copied"),
    ]:
        with pytest.raises(kind, match=words):
            call()
    expected = layer(x, ids, weights)
    for wrong in (3, -2):
        bad = ids.clone()
        bad[2, 1] = wrong
        with pytest.raises(ValueError, match=f"token 2 picks expert {wrong}, but there are only"):
            pytest.fail(str(layer(x, bad, weights).tolist()))
    assert same_bits(layer(x, ids, weights), expected)
