"""Works out which programs a run starts."""

import dataclasses
import importlib.metadata
import importlib.util
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from kingpost._errors import UsageError
from kingpost._paths import EXECUTABLES
from kingpost._timing._results import Peer, Settings, from_json

_GLOO_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
_GLOO_TYPES = ("bfloat16", "float16", "float32", "float64", "int8", "uint8", "int32", "int64")


@dataclass(frozen=True)
class Job:
    """A program that prints rows, for `cells` different calls."""

    label: str
    command: list[str]
    cells: int
    # These yield to the user's own variables.
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    # Added to each row's variant.
    tag: str | None = None


@dataclass(frozen=True)
class Schedule:
    settings: Settings
    peer: Peer | None
    jobs: list[Job]


def schedule(flags: list[str], peer: str | None, nccl_path: str | None) -> Schedule:
    """Raises UsageError for whatever can be seen to fail before anything is timed."""
    command = [_executable("kingpost-bench", "build Kingpost with KINGPOST_BENCH=ON"), *flags]
    if peer in ("mpi", "gloo") and any(_asks_for_gpu(flag) for flag in flags):
        raise UsageError(f"--peer {peer} runs on the CPU: give --device cpu, or --peer nccl")
    settings = _describe(command)
    cells = len(settings.collectives) * len(settings.sizes) * len(settings.buffers)

    if peer == "mpi":
        jobs = [_under_mpirun("Kingpost", command, cells, settings, n) for n in settings.ranks]
    else:
        jobs = _launched("Kingpost", command, cells, settings)

    if peer is None:
        return Schedule(settings, None, jobs)
    if peer == "nccl":
        version, peer_jobs = _nccl_jobs(command, cells, settings, nccl_path or _find_nccl())
    elif peer == "mpi":
        version, peer_jobs = _mpi_jobs(flags, settings)
    else:
        version, peer_jobs = _gloo_jobs(settings)
    return Schedule(settings, Peer(peer, version), jobs + peer_jobs)


def _launched(
    label: str, command: list[str], cells: int, settings: Settings, tag: str | None = None
) -> list[Job]:
    """Thread ranks take one job, and processes one for each number of ranks."""
    if not settings.processes:
        return [Job(label, command, cells * len(settings.ranks), tag=tag)]
    launcher = [sys.executable, "-m", "kingpost", "run", "-n"]
    return [Job(label, [*launcher, str(n), *command], cells, tag=tag) for n in settings.ranks]


def _asks_for_gpu(flag: str) -> bool:
    return flag.startswith(("--device=cuda", "--device=gpus"))


def _executable(name: str, remedy: str) -> str:
    path = EXECUTABLES / name
    if not path.is_file():
        raise UsageError(f"{path} is missing: {remedy}")
    return str(path)


def _describe(command: list[str]) -> Settings:
    done = subprocess.run([*command, "--describe"], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        message = done.stderr.strip().removeprefix("kingpost-bench: ")
        raise UsageError(message or f"{command[0]} ended with status {done.returncode}")
    return from_json(Settings, json.loads(done.stdout.splitlines()[-1]))


def _find_nccl() -> str:
    """pip's packages nvidia-nccl-cu12 and -cu13 both install into `nvidia/nccl`."""
    name = "libnccl.so.2"
    candidates = (Path(folder, "nvidia", "nccl", "lib", name) for folder in sys.path)
    return next((str(path) for path in candidates if path.is_file()), name)


def _nccl_jobs(
    own_command: list[str], cells: int, settings: Settings, path: str
) -> tuple[str, list[Job]]:
    """NCCL reads its settings once, so each set of them needs a process."""
    command = [*own_command, "--library=nccl", f"--nccl={path}"]
    jobs = []
    for name in ("default", "tuned"):
        label = f"NCCL ({name} settings)"
        jobs += _launched(label, [*command, f"--nccl-settings={name}"], cells, settings, name)
    return _describe(command).version, jobs


def _mpi_jobs(flags: list[str], settings: Settings) -> tuple[str, list[Job]]:
    executable = _executable("kingpost-bench-mpi", "install MPI's headers and build Kingpost again")
    command = [executable, *flags, "--buffers=ordinary"]
    cells = len(settings.collectives) * len(settings.sizes)
    jobs = [_under_mpirun("MPI", command, cells, settings, ranks) for ranks in settings.ranks]
    return _describe(command).version, jobs


def _under_mpirun(label: str, command: list[str], cells: int, settings: Settings, n: int) -> Job:
    mpirun = shutil.which("mpirun")
    if mpirun is None:
        raise UsageError("--peer mpi needs mpirun on the PATH")
    # Open MPI 4 and 5 each have a variable that permits more ranks than cores. Others ignore them.
    variables = {
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }
    if n > settings.cores:
        variables["OMPI_MCA_mpi_yield_when_idle"] = "1"
    return Job(label, [mpirun, "-n", str(n), *command], cells, variables)


def _gloo_jobs(settings: Settings) -> tuple[str, list[Job]]:
    if settings.late or settings.hosts:
        raise UsageError("--peer gloo takes neither --late nor --hosts")
    if importlib.util.find_spec("torch") is None:
        raise UsageError("--peer gloo needs PyTorch: pip install torch")
    for flag, chosen, known in (
        ("--collectives", settings.collectives, _GLOO_COLLECTIVES),
        ("--type", [settings.type], _GLOO_TYPES),
        ("--op", [settings.op], ("sum", "prod", "min", "max")),
    ):
        if not set(chosen) <= set(known):
            raise UsageError(f"with --peer gloo, {flag} takes only {', '.join(known)}")
    description = json.dumps(dataclasses.asdict(settings))
    command = [sys.executable, "-m", "kingpost._timing._gloo", description]
    cells = len(settings.ranks) * len(settings.collectives) * len(settings.sizes)
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    version = f"(torch {importlib.metadata.version('torch')})"
    return version, [Job("Gloo", command, cells, variables)]
