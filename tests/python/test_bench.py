"""`kingpost bench` from end to end, on the CPU."""

import contextlib
import json
import os
import pty
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import lines_of, python, run
from kingpost import _core
from kingpost.bench._programs import run_ranks

PACKAGE = Path(_core.__file__).parent
QUICK = ["--device=cpu", "--ranks=2", "--sizes=1K", "--calls=2", "--repeats=2"]
COMMAND = [sys.executable, "-m", "kingpost.bench", *QUICK]


@pytest.fixture
def bench(tmp_path):
    """Returns the finished process, with the saved report as `.report`."""

    def bench(*flags, **variables):
        saved = tmp_path / "report.json"
        done = subprocess.run(
            [*COMMAND, f"--json={saved}", *flags],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=200,
            check=False,
        )
        done.report = json.loads(saved.read_text()) if saved.exists() else None
        return done

    return bench


def right_rows(done):
    assert done.returncode == 0, done.stderr
    assert all(row["wrong"] == 0 for row in done.report["rows"])
    return done.report["rows"]


@pytest.mark.parametrize("counts", ["host", "device"])
def test_every_collective(bench, counts):
    flags = ["--collectives=all", "--ranks=1,3", "--sizes=0,1000,2M", "--offset=1"]
    rows = right_rows(bench(*flags, f"--counts={counts}"))
    assert len(rows) == 12 * 2 * 3 * 2
    gathered = [row for row in rows if (row["collective"], row["ranks"]) == ("all_gather", 3)]
    assert [(row["bytes"], row["count"]) for row in gathered[:2]] == [(0, 0), (996, 83)]


@pytest.mark.parametrize(
    ("element_type", "op"),
    [
        ("bfloat16", "avg"),
        ("float16", "min"),
        ("float64", "max"),
        ("float8_e4m3", "prod"),
        ("float8_e5m2", "sum"),
        ("int8", "avg"),
        ("uint64", "prod"),
    ],
)
def test_types_and_operators(bench, element_type, op):
    done = bench("--collectives=all_reduce", "--ranks=6", f"--type={element_type}", f"--op={op}")
    assert {(row["type"], row["op"]) for row in right_rows(done)} == {(element_type, op)}


def test_each_variant_gets_a_row(bench):
    modes = ["packet", "staged", "direct"]
    variants = [f"--variant=mode={mode}" for mode in modes]
    rows = right_rows(bench("--collectives=all_gather", "--buffers=window", *variants))
    assert [row["modes"] for row in rows] == modes


def test_saved_results_print_the_same(bench, tmp_path):
    done = bench()
    assert done.stderr == ""
    assert done.report["settings"]["version"] == _core.version()
    command = [sys.executable, "-m", "kingpost", "bench", "--load", tmp_path / "report.json"]
    assert subprocess.check_output(command, text=True) == done.stdout


def described(*flags):
    command = [PACKAGE / "bin/kingpost-bench", "--device=cpu", "--describe", *flags]
    return json.loads(subprocess.check_output(command))


def test_a_series_of_sizes():
    settings = described("--min-bytes=2K", "--max-bytes=100K", "--factor=4")
    assert settings["sizes"] == [2048, 8192, 32768]


def test_the_last_list_counts_and_variants_add_up():
    lists = ["--ranks=2,3", "--ranks", "4,010"]
    settings = described(*lists, "--variant=hops=1,mode=packet", "--variant", "default")
    assert settings["ranks"] == [4, 10]
    assert settings["variants"] == ["hops=1,mode=packet", "default"]


def test_a_terminal_gets_a_progress_bar():
    screen, terminal = pty.openpty()
    subprocess.run(COMMAND, stdout=subprocess.DEVNULL, stderr=terminal, check=True, timeout=60)
    os.close(terminal)
    drawn = b""
    with contextlib.suppress(OSError):  # The end of a terminal's output reads as an error.
        while chunk := os.read(screen, 4096):
            drawn += chunk
    os.close(screen)
    assert b" 50% " in drawn
    assert b"100% " in drawn


def test_only_a_progress_bar_imports_tqdm_and_it_leaves_nothing_behind():
    source = """
        import multiprocessing, sys, threading
        import kingpost
        assert "tqdm" not in sys.modules
        from kingpost._progress import Progress
        with Progress(2) as bar:
            bar.show(1, "half")
        print("tqdm" in sys.modules, threading.active_count())
        multiprocessing.set_start_method("spawn")
    """
    assert lines_of(run(python(source))) == ["True 1"]


@pytest.fixture
def faulty_all_to_all(tmp_path):
    """Builds a library that, preloaded, puts `body` in the place of Kingpost's all-to-all."""
    if shutil.which("c++") is None:
        pytest.skip("needs a C++ compiler")

    def build(body):
        source = f"""
            #include <kingpost/communicator.hpp>
            void kingpost::Communicator::all_to_all(ConstArray x, Array out, const CallOptions&) {{
              {body}
            }}"""
        library = tmp_path / "faulty.so"
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{PACKAGE / 'include'}", "-xc++", "-"]
        subprocess.run(["c++", *flags, "-o", library], input=source, text=True, check=True)
        return str(library)

    return build


@pytest.mark.parametrize("body", ["", "__builtin_memcpy(out.data, x.data, x.bytes());"])
def test_wrong_elements_are_counted(bench, faulty_all_to_all, body):
    done = bench("--collectives=all_gather,all_to_all", LD_PRELOAD=faulty_all_to_all(body))
    assert done.returncode == 1
    # A mere copy gets the rank's own part right.
    wrong = 2 * 2 * (128 if body else 256)
    assert [row["wrong"] for row in done.report["rows"]] == [0, wrong, 0, wrong]


def test_a_failing_rank_ends_the_run_and_keeps_earlier_rows(bench, faulty_all_to_all):
    library = faulty_all_to_all('if (rank() == 1) throw Error("broken");')
    done = bench("--collectives=all_gather,all_to_all", LD_PRELOAD=library)
    assert done.returncode == 3
    assert "rank 1, all_to_all of 1024 bytes" in done.stderr
    assert "INCOMPLETE" in done.stdout
    assert [row["collective"] for row in done.report["rows"]] == ["all_gather"]


def test_mpi_as_peer(bench):
    if not (PACKAGE / "bin/kingpost-bench-mpi").exists():
        pytest.skip("built without MPI")
    in_container = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    done = bench("--peer=mpi", "--ranks=3", "--collectives=all", **in_container)
    libraries = [row["library"] for row in right_rows(done)]
    assert libraries == ["kingpost"] * 24 + ["mpi"] * 12
    assert "Speed-up over MPI" in done.stdout


def test_over_tcp(bench):
    done = bench("--tcp", "--ranks=3", "--collectives=all")
    assert len(right_rows(done)) == 24
    assert "over loopback TCP" in done.stdout


def test_on_labelled_hosts(bench):
    done = bench("--hosts=2", "--ranks=3", "--order=any", "--collectives=all")
    assert len(right_rows(done)) == 24
    assert "order any; 2 hosts, over loopback TCP" in done.stdout
    assert "every host needs one of --ranks" in bench("--hosts=3", "--ranks=2").stderr
    assert "either --tcp or --hosts" in bench("--hosts=2", "--tcp").stderr


def test_traffic_between_hosts_is_near_its_bound():
    lines = lines_of(run([sys.executable, "-m", "kingpost.bench.hosts", "traffic"]))
    shares = [float(line.split()[4].rstrip("%")) for line in lines]
    assert len(shares) == 3
    assert all(100 <= share <= 105 for share in shares)


def test_rank_0s_figure_is_found_among_labels_of_two_digits():
    assert run_ranks("hosts", 11, ["traffic", str(1 << 20)])["figure"] >= 1


def test_gloo_as_peer(bench):
    pytest.importorskip("torch")
    done = bench("--peer=gloo", "--ranks=3", "--buffers=ordinary")
    rows = right_rows(done)
    assert [row["library"] for row in rows] == ["kingpost"] * 4 + ["gloo"] * 4
    assert [row["bytes"] for row in rows[:4]] == [row["bytes"] for row in rows[4:]]
    assert "Python loop" in done.stdout


def test_a_late_rank_is_waited_for_and_its_delay_left_out(bench):
    start = time.monotonic()
    done = bench("--late=500000", "--calls=2", "--collectives=all_reduce", "--buffers=ordinary")
    # A warm-up and a timed batch.
    assert time.monotonic() - start > 2
    (row,) = right_rows(done)
    assert row["time_us"] < 250_000
    assert "beyond the 500000 us by which one rank is late" in done.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--cold"], ["--late=100"], ["--eager"]])
def test_on_a_shared_gpu(bench, flags):
    rows = right_rows(bench("--device=cuda", "--collectives=all", "--sizes=1K,2M", *flags))
    assert len(rows) == 12 * 2 * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ranks=0", "--ranks takes a whole number from 1 to 72, not '0'"),
        ("--ranks=2,", "not ''"),
        ("--sizes=1X", "--sizes takes a size"),
        ("--sizes=-1", "--sizes takes a size"),
        ("--factor=2", "give either --sizes or"),
        ("--collectives=allreduce", "one of all_reduce, all_gather"),
        ("--type=bits8", "--type takes one of bfloat16"),
        ("--timeout=nan", "--timeout takes a number"),
        ("--device=tpu", "--device takes cpu, cuda"),
        ("--device=cuda:99", "--device cuda:99: this"),
        ("--variant=mode=fast", "--variant mode=fast: "),
        ("--cold", "--cold needs a GPU"),
        ("--late=-1", "--late takes a number"),
        ("--late=5 --peer=gloo", "takes neither --late nor --hosts"),
        ("--peer=nccl", "NCCL needs a GPU"),
        ("--peer=mpi --device=cuda", "runs on the CPU"),
        ("--nccl=libnccl.so.2", "--nccl needs --peer nccl"),
        ("--load=report.json", "--load times nothing"),
        ("--json=missing/report.json", "the folder missing does not exist"),
        ("--plot=plot.txt", "end the name in .png"),
    ],
)
def test_bad_flags(bench, flags, message):
    done = bench(*flags.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
