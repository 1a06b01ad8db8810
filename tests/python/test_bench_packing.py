"""The benchmark of packing, and what a pretrained model's tensors pack to."""

import os
import sys

import pytest

from harness import lines_of, run
from kingpost import _core

torch = pytest.importorskip("torch")
COMMAND = [sys.executable, "-m", "kingpost.bench.packing", "--mebibytes=1"]


def test_a_pretrained_models_tensors_shrink(tmp_path):
    pytest.importorskip("transformers")
    result = run([*COMMAND, f"--samples={tmp_path / 'samples.pt'}", "samples"], patience=200)
    if "OSError" in result.stderr and not os.environ.get("CI"):
        pytest.skip("cannot download the model")
    assert result.returncode == 0, result.stderr
    samples = torch.load(tmp_path / "samples.pt")
    shares = {name: _core.packed_bytes(each) / (1 << 20) for name, each in samples.items()}
    expected = {"weights": 0.72, "activations": 0.73, "gradients": 0.76, "fp32 gradients": 0.88}
    assert shares == pytest.approx(expected, abs=0.03)


@pytest.mark.gpu
def test_counts_the_bytes_over_tcp(tmp_path):
    torch.save({}, tmp_path / "samples.pt")
    lines = lines_of(run([*COMMAND, "--ranks=2", f"--samples={tmp_path / 'samples.pt'}", "tcp"]))
    shares = [float(line.split()[-1]) for line in lines if " 1 MiB " in line]
    assert shares == pytest.approx([0.72] * 5 + [1] * 3, abs=0.011)
