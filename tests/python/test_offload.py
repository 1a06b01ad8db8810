"""Offloaded weights, their codec, and the planner. Attention and models have files of their own."""

import itertools
import os
import pickle
import random

import pytest

from harness import DEVICES

torch = pytest.importorskip("torch")

from kingpost.offload import (  # noqa: E402
    Embedding,
    Linear,
    Operation,
    Rates,
    Weight,
    _memory,
    measure_rates,
    plan,
)

TYPES = [torch.bfloat16, torch.float16]
RATES = Rates(gpu=3000e9, link=50e9)


def normal(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def same_bits(a, b):
    return torch.equal(a.cpu().view(torch.int16), b.cpu().view(torch.int16))


def bits_a_weight(weight):
    return 8 * weight.host_bytes / (weight.host_rows * weight.shape[1])


def every_pattern():
    """All 65536 patterns, one in every 256 weights, and some blocks of nothing but noise."""
    matrix = normal(2048, 8192)
    patterns = torch.randperm(65536, generator=torch.Generator().manual_seed(1)).to(torch.int16)
    matrix.view(-1, 256)[:, 77] = patterns.view(torch.bfloat16)
    matrix[100:132, :64] = patterns[:2048].view(torch.bfloat16).view(32, 64)
    matrix[5] = 0
    matrix[6] *= 2.0**-130
    matrix[7] = matrix[7] * 2.0**127
    return matrix


@pytest.mark.parametrize("device", DEVICES)
def test_every_bit_pattern_survives_packing(device):
    matrix = every_pattern()
    weight = Weight(matrix, 1, device=device)
    assert weight.packed
    assert 11 <= bits_a_weight(weight) <= 12
    assert same_bits(weight.to_tensor(), matrix)
    assert same_bits(weight.look_up(torch.arange(len(matrix), device=device)), matrix)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(1, 1), (17, 65), (100, 1000), (48, 4096)])
def test_any_shape_and_split_comes_back(device, shape):
    for dtype, fraction in itertools.product(TYPES, (0, 0.4, 1)):
        matrix = normal(*shape[::-1], dtype=dtype).T
        weight = Weight(matrix, fraction, device=device)
        assert same_bits(weight.to_tensor(), matrix)
        assert abs(weight.host_rows - fraction * shape[0]) <= 16
        rows = Embedding(weight)(torch.tensor([[shape[0] - 1, 0]], device=device))
        assert same_bits(rows[0], matrix[[-1, 0]])
    for index in (shape[0], -1):
        with pytest.raises(IndexError, match=f"an index is {index}, but the matrix has only rows"):
            pytest.fail(str(weight.look_up(torch.tensor([0, index], device=device)).tolist()))


def test_what_does_not_pack_stays_plain():
    noise = torch.randint(-(2**15), 2**15, (64, 256), dtype=torch.int16).view(torch.bfloat16)
    for matrix, pack in (noise, True), (normal(64, 256).half(), True), (normal(64, 256), False):
        weight = Weight(matrix, 1, pack=pack, device="cpu")
        assert (weight.packed, bits_a_weight(weight)) == (False, 16)
        assert same_bits(weight.to_tensor(), matrix)


def test_a_pretrained_model_packs():
    hub = pytest.importorskip("huggingface_hub")
    from safetensors.torch import load_file

    try:
        path = hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download the model: {error}")
    matrices = [each for each in load_file(path).values() if each.dim() == 2]
    weights = [Weight(each, 1, device="cpu") for each in matrices]
    rate = 8 * sum(each.host_bytes for each in weights) / sum(each.numel() for each in matrices)
    print(f"{sum(each.packed for each in weights)} of {len(weights)} packed, {rate:.2f} bits")
    assert 11 <= rate <= 12
    assert all(same_bits(w.to_tensor(), m) for w, m in zip(weights, matrices, strict=True))


@pytest.fixture(params=["bulk copies", "portable"])
def either_path(request):
    tuning = _memory.offloader(0).tuning
    usual = tuning.portable
    if usual and request.param == "bulk copies":
        pytest.skip("this GPU takes the portable path")
    tuning.portable = request.param == "portable"
    yield
    tuning.portable = usual


def check_against_fp64(out, x, matrix, bias, by_cublas=False):
    """Within half a last place, and the error of an fp32 sum. cuBLAS may round before the bias."""
    x, matrix = x.double(), matrix.to(x.device).double()
    product = x @ matrix.T
    exact = product + (0 if bias is None else bias.double())
    rounded = exact.abs() + (product.abs() if by_cublas else 0)
    allowed = rounded * torch.finfo(out.dtype).eps / 2 + (x.abs() @ matrix.abs().T + 1) * 1e-6
    assert out.shape == exact.shape
    assert ((out - exact).abs() <= allowed).all()


@pytest.mark.gpu
@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "shape", [(1, 1), (17, 65), (250, 1001), (33, 9000), (4099, 1088), (40001, 136)]
)
def test_linear_matches_fp64_wherever_its_rows_lie(shape, dtype):
    matrix = normal(*shape, dtype=dtype)
    bias = normal(shape[0], dtype=dtype, seed=1).cuda()
    forms = [(0, False), (0.02, True), (0.5, False), (0.5, True), (1, True)]
    weights = [Weight(matrix, fraction, pack=pack) for fraction, pack in forms]
    for tokens in (0, 1, 7, 9, 17, 33, 64, 65, 200):
        # One element off any alignment, at every other count.
        memory = normal(tokens * shape[1] + 1, dtype=dtype, seed=tokens).cuda()
        x = memory[tokens // 8 % 2 :][: tokens * shape[1]].view(tokens, shape[1])
        added = None if tokens == 7 else bias
        first, *others = (each.linear(x, added) for each in weights)
        check_against_fp64(first, x, matrix, added)
        assert all(same_bits(first, each) for each in others)
        if 0 < tokens <= 64:
            assert same_bits(weights[3].linear(x[-1], added), first[-1])


@pytest.mark.gpu
@pytest.mark.usefixtures("either_path")
def test_linear_decodes_spills_and_special_values_as_plain_reads_them():
    matrix = every_pattern()
    packed, plain = Weight(matrix, 1), Weight(matrix, 0)
    assert packed.host_bytes > 16 << 20, "so that many tokens take two pieces"
    finite = matrix.nan_to_num(0, 0, 0).clamp(-(2.0**60), 2.0**60)
    # Each token picks one column, so every weight of those shows by itself.
    x = torch.eye(8192, dtype=torch.bfloat16, device="cuda")[:130]
    for tokens in (64, 130):
        assert same_bits(packed.linear(x[:tokens]), plain.linear(x[:tokens]))
        picked = Weight(finite, 1).linear(x[:tokens]).cpu()
        torch.testing.assert_close(picked, finite.T[:tokens], rtol=0, atol=1e-37)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "width"), [(3, 1024), (3, 1021), (70, 1024)])
def test_a_graph_of_layers_follows_its_input(tokens, width):
    layers = [Linear(Weight(normal(width, width, seed=i) / 32, i / 4)) for i in range(5)]
    x = normal(2, tokens, width).cuda()

    def step(pause):
        out = x
        for layer in layers * 4:
            out = layer(out)
            pause()
        return out

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step(lambda: None)
    for seed in range(5):
        x.copy_(normal(*x.shape, seed=seed))
        graph.replay()
        assert same_bits(out, step(torch.cuda.synchronize))


@pytest.mark.gpu
def test_measured_rates_are_those_of_a_gpu_and_its_link():
    rates = measure_rates()
    assert 1e9 < rates.link < rates.gpu < 2e13


@pytest.mark.parametrize("device", DEVICES)
def test_bad_arguments_are_named(device):
    weight = Weight(normal(20, 8), 0.5, device=device)
    x = normal(3, 8).to(device)
    for call, kind, words in [
        (lambda: Weight(x.float(), 0, device=device), TypeError, "float32.*bfloat16 or float16"),
        (lambda: Weight(x[0], 0, device=device), ValueError, "must be a matrix"),
        (lambda: Weight(x[:0], 0, device=device), ValueError, "rows of matrix is 0"),
        (lambda: Weight(x, 1.5, device=device), ValueError, "host_fraction is 1.5"),
        (lambda: weight.linear(x[:, :7]), ValueError, "last axis must be 8"),
        (lambda: weight.linear(x.half()), TypeError, "x is torch.float16"),
        (lambda: weight.linear(x.to("meta")), ValueError, "x is on meta"),
        (lambda: weight.linear(x, x[0]), ValueError, r"needs \[20\]"),
        (lambda: weight.linear(x.clone().requires_grad_()), ValueError, "no_grad"),
        (lambda: weight.look_up(x), TypeError, "indices is torch.bfloat16"),
        (lambda: pickle.dumps(weight), TypeError, "to_tensor"),
    ]:
        with pytest.raises(kind, match=words):
            call()


def test_the_first_bytes_to_move_cost_nothing():
    layers = [Operation(f"layers.{i}.up", 6100, 1000) for i in range(4)]
    table = Operation("table", 100, 1000, reads=0)
    whole = plan([*layers, table], gpu_bytes=10**9, rates=RATES)
    assert whole.host_units == (0,) * 5
    tight = plan([*layers, table], gpu_bytes=24_000_000, rates=RATES)
    assert tight.host_units == (100,) * 5
    assert tight.seconds == pytest.approx(24e6 / RATES.gpu)
    assert tight.seconds < whole.seconds


def test_what_packs_moves_before_a_cache_does():
    operations = [Operation("cache", 1000, 4096), Operation("weights", 1000, 4096, packing=0.72)]
    chosen = plan(operations, gpu_bytes=1300 * 4096 + 7, rates=RATES, reserved_bytes=7)
    assert chosen.host_units == (16, 684)
    assert chosen.gpu_bytes == 1300 * 4096 + 7
    assert chosen.seconds == pytest.approx(984 * 4096 / 3000e9 + 684 * 4096 * 0.72 / 50e9)
    lines = str(chosen).splitlines()
    assert lines[2].split() == ["weights", "1", "3.91", "MiB", "68.4%", "72%", "0.040"]
    assert lines[-1].startswith("Predicted: 0.04 ms a step, at 3000 GB/s")


def test_a_plan_is_within_a_unit_of_the_best_that_fits():
    draw = random.Random(0)
    rates = Rates(gpu=5, link=1)
    for _ in range(100):
        operations = [
            Operation(
                str(i), draw.randint(0, 16), 10, draw.choice([0.7, 1]), draw.choice([0, 1, 2])
            )
            for i in range(3)
        ]
        total = sum(each.units for each in operations)
        moved = draw.randint(0, total)
        chosen = plan(operations, gpu_bytes=10 * (total - moved), rates=rates)
        assert sum(chosen.host_units) == moved
        best = min(
            sum(each.seconds(units, rates) for each, units in zip(operations, split, strict=True))
            for split in itertools.product(*(range(each.units + 1) for each in operations))
            if sum(split) == moved
        )
        # Among the free bytes, some save a little of the faster memory's time, which it ignores.
        unit_seconds = max(each.reads * 10 * each.packing / rates.link for each in operations)
        assert best - 1e-9 <= chosen.seconds <= best + unit_seconds + 1e-9


def test_a_plan_refuses_what_cannot_be():
    with pytest.raises(ValueError, match=r"gpu_bytes is 5 .* 2048 \(2.00 KiB\) must stay"):
        plan([], gpu_bytes=5, rates=RATES, reserved_bytes=2048)
    with pytest.raises(TypeError, match="gpu_bytes must be a number, not '8GB'"):
        plan([], gpu_bytes="8GB", rates=RATES)
    with pytest.raises(ValueError, match="both must be positive"):
        Rates(1, 0)
    with pytest.raises(ValueError, match="cannot be right"):
        Operation("x", -1, 1)
