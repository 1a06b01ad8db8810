"""Experts that are read ahead of their layer's call, on a guess."""

import pytest

from harness import DEVICES

torch = pytest.importorskip("torch")

from kingpost.offload import Experts, _experts, _guesses  # noqa: E402
from kingpost.offload._guesses import Routed, call_experts, guessing  # noqa: E402
from test_offload import TYPES, normal, same_bits  # noqa: E402
from test_offload_experts import ALL, batch, dense_experts, with_slots  # noqa: E402


def router_of(layer, seed=0):
    return (normal(len(layer), layer.hidden, dtype=layer.dtype, seed=seed) / 8).to(layer.device)


def let_it_finish(device):
    if device != "cpu":
        torch.cuda.synchronize()


def early_bytes(first, routed, x, ids):
    """Of a call with `ids`, after the layer before it has had `x`."""
    weights, before = torch.ones_like(ids, dtype=x.dtype), routed.experts.statistics()
    with guessing([Routed(first, None), routed]):
        call_experts(first, x, ids, weights)
        let_it_finish(first.device.type)
        call_experts(routed.experts, x, ids, weights)
    return routed.experts.statistics().early_bytes - before.early_bytes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("chunks", [1, 5, 8, 9, 14, 4096])
def test_no_guess_and_no_size_of_the_buffer_changes_a_bit(chunks, device, monkeypatch):
    """An expert's matrices have 6 and 3 chunks, and more if they do not pack."""
    monkeypatch.setattr(_guesses, "GUESSED_BYTES", chunks * 4096)
    experts = dense_experts(12, 128, 64)
    experts[2].down[:, ::2] = 0
    resident = Experts(experts, ALL, device=device)
    layers = [with_slots(experts, slots, device) for slots in (3, 0, 5)]
    monkeypatch.setattr(_experts, "_STAGING_BYTES", 1)
    layers.append(with_slots(experts, 4, device))
    routed = [Routed(each, router_of(each, seed)) for seed, each in enumerate(layers)]
    for step, tokens in enumerate([1, 1, 3, 1, 70, 1, 1, 1]):
        x, ids, weights = batch(resident, tokens, 4, seed=step)
        with guessing(routed):
            for layer, router, *_ in routed:
                ids[0] = (router.float() @ x[0].float()).topk(6).indices[step % 3 :][:4]
                assert same_bits(call_experts(layer, x, ids, weights), resident(x, ids, weights))
    for layer in layers[1:]:
        assert 0 < layer.statistics().early_bytes < layer.statistics().fetched_bytes
    assert layers[0].statistics().early_bytes == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TYPES)
def test_the_likeliest_missing_pick_comes_first(dtype, device, monkeypatch):
    experts = dense_experts(300, 2112, 8, dtype)
    first, layer = (with_slots(experts, slots, device, pack=False) for slots in (1, 0))
    each = layer._store.slot_bytes
    monkeypatch.setattr(_guesses, "GUESSED_BYTES", sum(x + -x % 4096 for x in layer._store.room))
    x, weight = batch(layer, 1, 1)[0], router_of(layer)
    bias = 4 * normal(300, dtype=dtype, seed=1).to(device)
    correction = 4 * normal(300, seed=2).float().to(device)
    logits = weight.float() @ x[0].float()
    for routed, scores in [
        (Routed(layer, weight), logits),
        (Routed(layer, weight, bias), logits + bias),
        (Routed(layer, -weight.float(), bias.float()), bias - logits),
        (Routed(layer, weight, None, correction), logits.sigmoid() + correction),
    ]:
        order = scores.argsort(descending=True)[None]
        assert early_bytes(first, routed, x, order[:, [0, 7]]) == each
        assert early_bytes(first, routed, x, order[:, 2:4]) == 0
    # The best one is in the cache, so the second takes its place in the buffer.
    weight[0] = x[0]
    ids = (weight.float() @ x[0].float()).topk(2).indices[None]
    assert early_bytes(layer, Routed(first, weight), x, ids) == each


@pytest.mark.parametrize("device", DEVICES)
def test_scores_that_are_equal_or_no_numbers_give_a_guess(device):
    first, layer = (with_slots(dense_experts(6, 64, 16), 0, device, pack=False) for _ in range(2))
    x, ids = batch(layer, 1, 1)[0], torch.tensor([[1, 0, 4]], device=device)
    for value in 0, torch.nan, torch.inf:
        routed = Routed(layer, torch.full_like(router_of(layer), value))
        assert early_bytes(first, routed, x, ids) == 2 * layer._store.slot_bytes


@pytest.mark.parametrize("device", DEVICES)
def test_layers_may_be_skipped_repeated_empty_or_fail(device):
    stores = [dense_experts(4, 64, 32, seed=seed) for seed in range(4)]
    layers = [with_slots(each, 1, device) for each in stores]
    routed = [Routed(each, router_of(each)) for each in layers]
    arguments = x, ids, weights = batch(layers[0], 2, 4)
    expected = [each(*arguments) for each in layers]
    for order in (0, 2, 3), (0, 0, 1, 1, 2), (3, 2, 1, 0), (0, 1, 0, 1), (0,):
        with guessing(routed):
            assert all(same_bits(call_experts(layers[i], *arguments), expected[i]) for i in order)
    with guessing(routed):
        call_experts(layers[0], *arguments)
        with pytest.raises(ValueError, match="weights has the shape"):
            call_experts(layers[1], x, ids, weights[:1])
        assert len(call_experts(layers[1], x[:0], ids[:0], weights[:0])) == 0
        unaligned = torch.cat([x[0, :1], x.flatten()])[1:].view_as(x)
        assert same_bits(call_experts(layers[1], unaligned, ids, weights), expected[1])
        assert same_bits(call_experts(layers[2], *arguments), expected[2])


def test_a_call_stops_the_reading():
    layer = with_slots(dense_experts(4, 64, 32), 0, "cpu")
    arguments, router = batch(layer, 1, 4), router_of(layer)
    expected = layer(*arguments)
    guess, chunks = torch.zeros(2, 1 << 16, dtype=torch.uint8)
    ahead = _guesses._core.OffloadAhead(guess.data_ptr(), chunks.data_ptr(), len(chunks))
    layer._native.guess(Routed(layer, router).native(), arguments[0].data_ptr(), 4, ahead, -1, 0)
    assert same_bits(layer._run(*arguments, ahead), expected)
    layer._native.read_ahead(ahead, -1, 0)
    assert guess.any()
    assert not chunks.any()
    assert same_bits(layer._run(*arguments, ahead), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_a_write_after_the_reading_takes_effect(device):
    old, new = (dense_experts(4, 64, 32, seed=seed) for seed in range(2))
    first, layer, written = (with_slots(each, 0, device) for each in (old, old, new))
    arguments = batch(layer, 1, 4)
    with guessing([Routed(each, router_of(each)) for each in (first, layer)]):
        call_experts(first, *arguments)
        layer.write(new)
        assert same_bits(call_experts(layer, *arguments), written(*arguments))


@pytest.mark.gpu
def test_a_graph_stops_the_reading_wherever_it_is():
    experts = dense_experts(24, 2048, 768)
    resident = Experts(experts, ALL)
    layers = [with_slots(experts, 4, "cuda") for _ in range(4)]
    routed = [Routed(each, router_of(each, seed)) for seed, each in enumerate(layers)]
    x, ids, weights = batch(resident, 1, 8)
    picks, outs, graph = [ids.clone() for _ in layers], [], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), guessing(routed):
        # About 0, 25 and 150 microseconds, which the buffer outlasts.
        for layer, own, cycles in zip(layers, picks, (0, 0, 50_000, 300_000), strict=True):
            torch.cuda._sleep(cycles)
            outs.append(call_experts(layer, x, own, weights))
    for seed in range(100):
        x.copy_(batch(resident, 1, 8, seed=seed)[0])
        for own, each in zip(picks, routed, strict=True):
            own[0] = (each.weight @ x[0]).topk(9).indices[seed % 2 :][:8]
        graph.replay()
        assert all(map(same_bits, outs, (resident(x, own, weights) for own in picks)))
    assert 0 < layers[-1].statistics().early_bytes < layers[-1].statistics().fetched_bytes
