"""Quantised weights, against their references. The CPU runs the GPU's kernels, lane by lane."""

import pytest

from harness import DEVICES

torch = pytest.importorskip("torch")

from kingpost.offload import Linear, Quantised, Weight, _products, _read_ahead  # noqa: E402
from quantising import SCHEMES, pack_words, quantised  # noqa: E402
from test_offload import TYPES, check_against_fp64, normal, same_bits  # noqa: E402


def expanded(matrix, device):
    """Through the product's kernels, of which each token picks a column."""
    eye = torch.eye(matrix.shape[1], dtype=matrix.dtype, device=device)
    weight = Weight(matrix, 0.5, device=device)
    return torch.cat([weight.linear(part) for part in eye.split(64)]).T, weight.linear(eye).T


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_weight_is_its_code_times_its_scale(scheme, dtype, device):
    for columns, group in (96, 32), (384, 128), (160, 160):
        matrix, exact = quantised(scheme, 40, columns, dtype, group=group)
        assert same_bits(matrix.to_tensor(), exact)
        assert same_bits(matrix[3:30:2].to_tensor(), exact[3:30:2])
        assert same_bits(Weight(matrix, 0.4, device=device).to_tensor(), exact)
        assert all(torch.equal(each.cpu(), exact) for each in expanded(matrix, device))


@pytest.mark.parametrize("scheme", ["fp8", "gptq", "gptq-shuffled"])
def test_the_last_group_may_be_short(scheme):
    matrix, exact = quantised(scheme, 24, 200, group=64)
    assert same_bits(matrix.to_tensor(), exact)


@pytest.mark.parametrize("device", DEVICES)
def test_fp8_agrees_with_transformers_on_every_code(device):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    codes = torch.arange(256 * 384).remainder(257).to(torch.uint8).view(256, 384)
    weight, scales = codes.view(torch.float8_e4m3fn), normal(2, 3).float().exp() / 7
    for dtype in TYPES:
        reference = fp8.Fp8Dequantize(None)._dequantize_one(weight, scales, dtype)
        found = Quantised.fp8(weight, scales, dtype=dtype).to_tensor()
        torch.testing.assert_close(found, reference, rtol=0, atol=0, equal_nan=True)
        finite = codes.masked_fill(codes & 127 == 127, 0).view(torch.float8_e4m3fn)
        for each in expanded(Quantised.fp8(finite, scales, dtype=dtype), device):
            assert torch.equal(each.cpu(), reference.nan_to_num(0))


def test_mxfp4_agrees_with_transformers_on_every_code_and_exponent():
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    blocks = torch.arange(256, dtype=torch.uint8).view(1, 16, 16).repeat(256, 1, 1)
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 16)
    reference = mxfp4.convert_moe_packed_tensors(blocks[None], scales[None])[0].T
    found = Quantised.mxfp4(blocks, scales).to_tensor()
    assert same_bits(found[:255], reference[:255].cpu())
    assert found[255].isnan().all()


def test_gptq_v2_stores_its_zeros_as_they_are():
    codes, zeros = torch.arange(8 * 32).view(8, 32) % 16, torch.arange(8)[None] * 2
    made = Quantised.gptq(
        pack_words(codes).T, pack_words(zeros), torch.ones(1, 8).half(), zero_offset=0
    )
    assert torch.equal(made.to_tensor(), (codes - zeros.T).half())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_linear_matches_fp64_wherever_its_rows_lie(scheme, device, monkeypatch):
    monkeypatch.setattr(_read_ahead, "_PIECE_BYTES", 12_000)
    monkeypatch.setattr(_products, "EXPANSION_BYTES", 3 * 16 * 2 * 640)
    matrix, exact = quantised(scheme, 120, 608)
    bias = normal(120, seed=1).to(device)
    weights = [Weight(matrix, fraction, device=device) for fraction in (0, 0.5, 1)]
    assert len(weights[2].host_pieces) > 2
    for tokens in (0, 1, 7, 9, 64, 65):
        x = normal(tokens * 608 + 1, seed=tokens).to(device)[tokens % 2 :][: tokens * 608]
        x, added = x.view(tokens, 608), None if tokens == 7 else bias
        first, *others = (each.linear(x, added) for each in weights)
        check_against_fp64(first, x, exact, added, by_cublas=x.is_cuda and tokens > 64)
        assert all(same_bits(first, each) for each in others)
        if 0 < tokens <= 64:
            assert same_bits(weights[1].linear(x[-1], added), first[-1])


@pytest.mark.parametrize(("scheme", "bits"), [("fp8", 8.25), ("mxfp4", 4.25), ("awq", 4.25)])
def test_weights_stay_as_small_as_they_are_stored(scheme, bits):
    weight = Weight(quantised(scheme, 64, 512, group=128)[0], 1, device="cpu")
    assert 8 * weight.host_bytes / (64 * 512) == bits


@pytest.mark.parametrize("device", DEVICES)
def test_a_write_raises_and_changes_nothing(device):
    matrix, exact = quantised("awq", 32, 64)
    layer = Linear(Weight(matrix, 0.5, device=device))
    with pytest.raises(RuntimeError, match="quantised, and cannot hold other values"):
        layer.weight.zero_()
    assert same_bits(layer.weight.clone(), exact)
    with pytest.raises(TypeError, match="no look-up"):
        layer.matrix.look_up(torch.zeros(1, dtype=torch.int64, device=device))


def test_tensors_that_do_not_fit_together_are_named():
    words, half = torch.zeros(8, 8, dtype=torch.int32), torch.ones(2, 8).half()
    eight = torch.zeros(8, 64).to(torch.float8_e4m3fn)
    zeros = words[:2, :1]
    for call, kind, text in [
        (lambda: Quantised.fp8(half, half), TypeError, "weight is torch.float16"),
        (lambda: Quantised.fp8(eight, half), ValueError, r"scales has .* needs \[1, 1\]"),
        (lambda: Quantised.fp8(eight, half[:1, :4], block=(8, 16)), ValueError, "multiple of 32"),
        (lambda: Quantised.fp8(eight, half[:1, :1], dtype=torch.float32), TypeError, "dtype is"),
        (lambda: Quantised.mxfp4(words.byte(), words.byte()), ValueError, r"\[some, some, 16\]"),
        (lambda: Quantised.awq(words, zeros, half), ValueError, r"scales has .* \[some, 64\]"),
        (lambda: Quantised.gptq(words, words, half), ValueError, r"qzeros has .* \[2, 1\]"),
        (lambda: Quantised.gptq(words, zeros, half, torch.arange(64)), ValueError, "g_idx must"),
        (lambda: Quantised.gptq(words, zeros, half, zero_offset=2), ValueError, "0 or 1"),
        (lambda: Quantised.gptq(words.to("meta"), zeros, half), ValueError, "host memory"),
        (lambda: Quantised.gptq(words, zeros, half)[0], TypeError, "a slice of rows"),
    ]:
        with pytest.raises(kind, match=text):
            call()
