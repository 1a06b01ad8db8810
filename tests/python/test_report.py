"""`kingpost report`."""

import json
import re

import pytest

from harness import KINGPOST, run
from kingpost._cli import main


def sections_of(path):
    head, *rest = re.split(r"^=== (.*)\n", path.read_text(), flags=re.MULTILINE)
    return {"head": head, **dict(zip(rest[::2], rest[1::2], strict=True))}


def test_a_suite_that_skips_all_fails_and_the_other_steps_still_run(tmp_path):
    suite = tmp_path / "suite"
    suite.write_text('#!/bin/sh\nprintf "%s\\033[2J\\n[  PASSED  ] 0 tests.\\n" "$1"\n')
    suite.chmod(0o755)
    path = tmp_path / "report.txt"
    flags = ["--device=cpu", "--quick", f"--tests={suite}", f"--output={path}"]
    result = run([*KINGPOST, "report", *flags], CUDA_VISIBLE_DEVICES="", HOME=tmp_path)
    assert result.returncode == 1, result.stdout + result.stderr

    sections = sections_of(path)
    name, _, _, *summary = sections["head"].strip().splitlines()
    assert name == "kingpost-report 1"
    assert summary == [
        "noted    machine",
        "passed   doctor",
        "FAILED   test suite",
        "passed   soak",
        "not run  against NCCL",
        "passed   Kingpost alone",
        "passed   tune",
    ]
    assert "$ ~/suite" in sections["test suite"]
    assert r"--gtest_filter=Smoke*/CpuThreads\x1b[2J" in sections["test suite"]
    assert sections["tuned table"].startswith("kingpost-table 1\n")
    results = sections["Kingpost alone, for bench --load"]
    assert len(json.loads(results)["rows"]) == 16
    (tmp_path / "run.json").write_text(results)
    assert main(["bench", f"--load={tmp_path / 'run.json'}"]) == 0


@pytest.mark.parametrize(
    "flag", ["--output=/no/such/folder/r", "--tests=/no/such/suite", "--ranks=1", "--device=tpu"]
)
def test_refuses_bad_flags_before_any_step(flag, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["report", "--device=cpu", flag]) == 2
    assert flag.split("=")[0] in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
