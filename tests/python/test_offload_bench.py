"""A rehearsal of the benchmark of offloaded models."""

import re

import pytest

from harness import DEVICES, require_program

torch = pytest.importorskip("torch")
pytest.importorskip("accelerate")

from kingpost.bench.offload import _cases, _llama_cpp, _model, _peers  # noqa: E402
from offloading import RATES, at_small_scale  # noqa: E402

SIZES = {"vocab_size": 1 << 28, "num_hidden_layers": 1 << 20, "hidden_size": 128}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 256}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
DENSE = _cases.Shape("Small", "llama", SIZES, 1 / 2)
MIXTURE = _cases.Shape("Small", "qwen3_moe", SIZES | EXPERTS | {"head_dim": 64}, 1 / 2)


def rehearse(kind, shape, workload, device, folder):
    def compare(case, _gpu_bytes, **_options):
        comparison = _model.Comparison(case, workload, RATES.link, rates=RATES)
        # Kingpost's workspace alone would hold these models.
        comparison.peers_bytes = case.size // 2
        return comparison.report()

    torch.manual_seed(0)
    with torch.no_grad():
        return at_small_scale(compare, kind(shape, 2, torch.device(device), folder), 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "shape", "workload", "rows"),
    [
        (_cases.Case, DENSE, _cases.Workload(4, steps=2, repeats=1), 3),
        (_cases.Mixture, MIXTURE, _cases.Workload(24, repeats=1), 6),
        (_cases.QuantisedMixture, MIXTURE, _cases.Workload(12, steps=2, repeats=1), 10),
    ],
    ids=["model", "mixture", "quantised"],
)
def test_all_contenders_give_the_same_logits(kind, shape, workload, rows, device, tmp_path, capsys):
    results = rehearse(kind, shape, workload, device, tmp_path)
    assert len(results) == rows
    assert all(each.error < 0.04 for each in results)
    assert results[0].link_share != 0
    assert all(each.error == 0 for each in results if "guesses" in each.contender)
    assert len(capsys.readouterr().out.splitlines()) == rows + 3


def test_a_peer_that_skips_its_copies_is_found_out(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_peers._Copier, "copy", lambda *_: None)
    rehearse(_cases.QuantisedMixture, MIXTURE, _cases.Workload(4, repeats=1), "cpu", tmp_path)
    assert capsys.readouterr().out.count("OTHER LOGITS") == 2


@pytest.mark.parametrize("device", DEVICES)
def test_llama_cpp_runs_the_models_that_are_written_for_it(device, tmp_path, capsys, monkeypatch):
    pytest.importorskip("gguf")
    require_program(_llama_cpp.PROGRAM)
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    workloads = _cases.Workload(4, steps=2, repeats=1), _cases.Workload(8, repeats=1)
    _llama_cpp.report(MIXTURE, 2, workloads, tmp_path)
    times = re.findall(r"([\d.]+) ms on", capsys.readouterr().out)
    assert len(times) == 4
    assert all(float(each) > 0 for each in times)
