"""The library that stands in for NCCL, from outside. tests/nccl has the tests of its calls."""

import ctypes
import importlib.util
import os
import signal
import sys
from pathlib import Path

import pytest

from harness import KINGPOST, PROGRAMS, launch, lines_of, python, require_program, run
from kingpost._launcher import nccl
from kingpost._paths import LIBRARIES

LIBRARY = LIBRARIES / "libkingpost_nccl.so"
PRELOADED = [*KINGPOST, "run", "--nccl"]
INVALID_USAGE = 5

TORCH_2_11_IMPORTS = """
    AllGather AllReduce AlltoAll Bcast Broadcast CommAbort CommCount CommDeregister CommDestroy
    CommFinalize CommGetAsyncError CommInitAll CommInitRank CommInitRankConfig CommInitRankScalable
    CommRegister CommShrink CommSplit CommUserRank CommWindowDeregister CommWindowRegister
    DevCommCreate DevCommDestroy GetErrorString GetLastError GetUniqueId GetVersion GroupEnd
    GroupSimulateEnd GroupStart MemAlloc MemFree Recv RedOpCreatePreMulSum RedOpDestroy Reduce
    ReduceScatter Send
"""

PRINT_VERSION = """
    import ctypes
    version = ctypes.c_int()
    for name in (None, "libnccl.so.2"):
        ctypes.CDLL(name).ncclGetVersion(ctypes.byref(version))
        print(version.value)
"""


def symbols(path, which):
    lines = lines_of(run([require_program("nm"), "--dynamic", f"--{which}-only", path]))
    return {line.split()[-1] for line in lines}


def torch_library():
    spec = importlib.util.find_spec("torch") or pytest.skip("torch is not installed")
    path = Path(spec.origin).parent / "lib" / "libtorch_cuda.so"
    return path if path.exists() else pytest.skip("this torch has no CUDA")


def test_exports_nccl_names_and_their_profiling_twins_alone():
    exported = symbols(LIBRARY, "defined")
    names = {name for name in exported if name.startswith("nccl")}
    assert names >= {f"nccl{name}" for name in TORCH_2_11_IMPORTS.split()}
    assert exported - names == {f"p{name}" for name in names}


def test_exports_all_that_the_installed_torch_imports():
    wanted = {name for name in symbols(torch_library(), "undefined") if name.startswith("nccl")}
    assert "ncclAllReduce" in wanted
    assert wanted <= symbols(LIBRARY, "defined")


def test_needs_nothing_of_nccl():
    assert not [
        name for name in symbols(LIBRARY, "undefined") if name.startswith(("nccl", "pnccl"))
    ]
    assert b"libnccl" not in LIBRARY.read_bytes()


@pytest.mark.parametrize("name", ["ncclDevCommCreate", "ncclDevCommDestroy", "pncclCommRevoke"])
def test_unsupported_calls_say_why(name):
    library = ctypes.CDLL(LIBRARY)
    library.ncclGetLastError.restype = ctypes.c_char_p
    assert getattr(library, name)(None, None, None) == INVALID_USAGE
    prefix, _, reason = library.ncclGetLastError(None).decode().partition(": not supported: ")
    assert prefix == name.removeprefix("p")
    assert reason


@pytest.mark.parametrize(("options", "name"), [(["--nccl"], "libnccl.so.2"), ([], LIBRARY)])
def test_processes_survive_a_death_and_an_exit(tmp_path, options, name):
    job = launch(3, [PROGRAMS / "nccl_ranks.py", name, tmp_path], "--keep-going", *options)
    result = run(job, CUDA_VISIBLE_DEVICES="", KINGPOST_NCCL_TIMEOUT=60)
    assert sorted(result.stdout.splitlines()) == ["[0] done", "[1] done"], result.stderr
    assert result.returncode == 128 + signal.SIGKILL


def test_errors_are_printed_only_on_request():
    job = python(f"import ctypes; ctypes.CDLL({str(LIBRARY)!r}).ncclGetVersion(None)")
    assert run(job, NCCL_DEBUG="").stderr == ""
    assert run(job, NCCL_DEBUG="WARN").stderr == "kingpost: ncclGetVersion: version is null\n"


def test_without_ranks_the_program_runs_as_it_is():
    script = 'echo "$LD_PRELOAD"; echo "$VLLM_NCCL_SO_PATH"; echo ${RANK-none}; yes | true; exit 3'
    result = run([*PRELOADED, "sh", "-c", script], LD_PRELOAD="libm.so.6")
    preloads, for_vllm, rank = result.stdout.splitlines()
    assert (preloads.split(":")[0], preloads.split(":")[-1]) == (str(LIBRARY), "libm.so.6")
    assert (for_vllm, rank, result.stderr, result.returncode) == (str(LIBRARY), "none", "", 3)


def test_preloads_from_a_path_with_a_space(tmp_path):
    moved = tmp_path / "my libraries"
    moved.symlink_to(LIBRARIES)
    result = run(python(PRINT_VERSION), **nccl.variables(moved, os.environ))
    assert (lines_of(result), result.stderr) == (["22700", "22700"], "")


def test_refuses_what_the_loader_would_skip(tmp_path):
    with pytest.raises(ValueError, match="is missing"):
        nccl.variables(tmp_path, {})
    (tmp_path / "a:b").symlink_to(LIBRARIES)
    with pytest.raises(ValueError, match="cannot preload"):
        nccl.variables(tmp_path / "a:b", {})


def test_torch_calls_kingpost():
    torch_library()
    source = "import torch; print(torch._C._nccl_unique_id()[:8].decode())"
    assert lines_of(run([*PRELOADED, sys.executable, "-c", source])) == ["kingpost"]


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "non_blocking"), [(2, 0), (3, 1)])
def test_torch_trains(size, non_blocking):
    torch_library()
    result = run(
        launch(size, [PROGRAMS / "nccl_torch.py"], "--nccl"),
        KINGPOST_NCCL_TIMEOUT=30,
        TORCH_NCCL_USE_COMM_NONBLOCKING=non_blocking,
    )
    lines = ("done with version 22700", "trained")
    assert lines_of(result) == [f"[{rank}] {line}" for rank in range(size) for line in lines]
