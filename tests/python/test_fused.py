"""The calls that read their arrays' shapes, against plain torch and NumPy."""

import numpy as np
import pytest

from harness import DEVICES, in_threads, local_ranks, on_ranks

SIZE = 3


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=DEVICES)
def call(request, torch):
    """Calls a method on every rank with copies of that rank's tensors, and returns those."""
    device = "cuda:0" if request.param == "cuda" else "cpu"

    def call_all(method, arguments, **options):
        placed = [{name: x.to(device, copy=True) for name, x in own.items()} for own in arguments]
        if device == "cpu":
            in_threads(comms, lambda comm: getattr(comm, method)(**placed[comm.rank], **options))
        else:
            streams = [torch.cuda.Stream() for _ in comms]
            torch.cuda.synchronize()
            for comm, own, stream in zip(comms, placed, streams, strict=True):
                getattr(comm, method)(**own, **options, stream=stream)
            for comm in comms:
                comm.synchronize()
        return [{name: x.cpu() for name, x in own.items()} for own in placed]

    with local_ranks(SIZE, device=device, timeout=30 if device == "cpu" else 5) as comms:
        yield call_all


def noise(torch, seed, shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@pytest.mark.parametrize("dtype_name", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("shape", [(1, 4096), (2, 3, 577), (70, 7168), (0, 8)])
def test_norm(torch, call, dtype_name, shape):
    dtype = getattr(torch, dtype_name)
    xs = [noise(torch, rank, shape, dtype) for rank in range(SIZE)]
    residual, weight = noise(torch, 8, shape, dtype), noise(torch, 9, shape[-1], dtype)
    total = sum(x.float() for x in xs).to(dtype) + residual
    inverse = torch.rsqrt(total.float().square().mean(-1, keepdim=True) + 0.01)
    expected = (total.float() * inverse).to(dtype) * weight

    arguments = [{"x": x, "residual": residual, "weight": weight} for x in xs]
    in_place = call("all_reduce_rms_norm", arguments, eps=0.01)
    for own in in_place:
        assert torch.equal(own["residual"], total)
        # The squares are added in another order, which can move a rounding.
        torch.testing.assert_close(own["x"], expected, rtol=4 * torch.finfo(dtype).eps, atol=1e-6)
        assert dtype == torch.float32 or (own["x"] != expected).sum() <= expected.numel() / 100

    for small in (torch.float8_e4m3fn, torch.float8_e5m2):
        extra = {"out": torch.empty(shape, dtype=small), "scale": torch.tensor([2.0**-14])}
        limit = torch.finfo(small).max
        saturated = (in_place[0]["x"].float() * 2**14).clamp(-limit, limit).to(small)
        results = call("all_reduce_rms_norm", [own | extra for own in arguments], eps=0.01)
        for own, x in zip(results, xs, strict=True):
            assert torch.equal(own["out"].float(), saturated.float())
            assert torch.equal(own["x"], x)


@pytest.mark.parametrize("shape", [(2, 4 * SIZE, 2 * SIZE, 64), (SIZE, SIZE, 5)])
def test_ulysses(torch, call, shape):
    whole = noise(torch, 0, shape, torch.bfloat16)
    by_sequence = [part.contiguous() for part in whole.chunk(SIZE, -3)]
    by_heads = [part.contiguous() for part in whole.chunk(SIZE, -2)]
    for method, xs, outs in (
        ("sequence_to_heads", by_sequence, by_heads),
        ("heads_to_sequence", by_heads, by_sequence),
    ):
        results = call(method, [{"x": x, "out": torch.zeros_like(outs[0])} for x in xs])
        assert all(torch.equal(own["out"], out) for own, out in zip(results, outs, strict=True))


@pytest.mark.parametrize("shape", [(7,), (2, 3, 1001), (0, 4), (4, 0)])
def test_last_axis(torch, call, shape):
    xs = [noise(torch, rank, shape, torch.float16) for rank in range(SIZE)]
    whole = torch.cat(xs, -1)
    results = call("all_gather_last_axis", [{"x": x, "out": torch.zeros_like(whole)} for x in xs])
    assert all(torch.equal(own["out"], whole) for own in results)


def test_numpy_and_window_arrays_give_their_shapes():
    def work(comm):
        out = comm.window(1024).array((2, 4), "int32")
        assert comm.all_gather_last_axis(np.full((2, 2), comm.rank, np.int32), out) is out
        return np.from_dlpack(out).tolist()

    assert on_ranks(2, work) == [[[0, 0, 1, 1]] * 2] * 2


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


NORM = "all_reduce_rms_norm"


@pytest.mark.parametrize(
    ("method", "arrays", "options", "message"),
    [
        (NORM, [zeros(2, 8), zeros(8, 2), zeros(8)], {}, r"residual .* like x it needs \[2, 8\]"),
        (
            NORM,
            [zeros(2, 8), zeros(2, 8), zeros(4)],
            {},
            r"weight has the shape \[4\].* needs \[8\]",
        ),
        (NORM, [zeros(2, 8), zeros(2, 8), zeros(8), zeros(16)], {}, r"out has the shape \[16\]"),
        (NORM, [zeros(8), zeros(8), zeros(8, dtype=np.float16)], {}, "weight is float16"),
        (NORM, [zeros(8), zeros(8), zeros(8)], {"eps": -1}, "eps is -1"),
        (NORM, [zeros(8), zeros(8), zeros(8)], {"eps": "small"}, "eps must be a number"),
        (NORM, [zeros(8), zeros(8), zeros(8)], {"scale": 2.0}, "scale must be an array"),
        (NORM, [zeros(), zeros(), zeros(1)], {}, "x is a scalar"),
        ("sequence_to_heads", [zeros(4, 4), zeros(4, 4)], {}, "needs the axes"),
        ("sequence_to_heads", [zeros(4, 3, 2), zeros(8, 1, 2)], {}, "3 heads are no multiple"),
        ("sequence_to_heads", [zeros(4, 4, 2), zeros(4, 4, 2)], {}, r"needs \[8, 2, 2\]"),
        ("heads_to_sequence", [zeros(1, 3, 4, 2), zeros(1, 1, 8, 2)], {}, "3 positions are no"),
        ("all_gather_last_axis", [zeros(2, 3), zeros(4, 3)], {}, r"on 2 ranks it needs \[2, 6\]"),
    ],
)
def test_refusals(method, arrays, options, message):
    with local_ranks(2) as comms:
        with pytest.raises((ValueError, TypeError), match=message):
            getattr(comms[0], method)(*arrays, **options)
        assert comms[0].stats().calls == 0
