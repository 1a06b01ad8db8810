"""Runs test code on several ranks, as threads or as processes."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kingpost

PATIENCE_SECONDS = 90
PROGRAMS = Path(__file__).parent / "programs"
KINGPOST = [sys.executable, "-m", "kingpost"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

_LAUNCHER_PREFIXES = ("SLURM_", "PMI_", "PMIX_", "OMPI_COMM_", "TORCHELASTIC_", "MASTER_")
_LAUNCHER_NAMES = ("KINGPOST_RANK", "KINGPOST_SIZE", "KINGPOST_JOB", "RANK", "WORLD_SIZE")


def in_threads(comms, work):
    """Returns `work(comm)` for each rank. A rank that raises releases the others."""
    failures = []

    def guarded(comm):
        try:
            return work(comm)
        except BaseException as error:
            failures.append(error)
            comm.abort()

    with ThreadPoolExecutor(len(comms)) as pool:
        results = list(pool.map(guarded, comms))
    if failures:
        raise failures[0]
    return results


@contextlib.contextmanager
def local_ranks(size, **options):
    comms = kingpost.local(size, **{"timeout": 30, **options})
    try:
        yield comms
    finally:
        for comm in comms:
            comm.close()


def on_ranks(size, work, **options):
    with local_ranks(size, **options) as comms:
        return in_threads(comms, work)


def clean_environment(**variables):
    """This environment without the traces of a launcher that may have started the tests."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_LAUNCHER_PREFIXES) and name not in _LAUNCHER_NAMES
    }
    return kept | {name: str(value) for name, value in variables.items()}


@contextlib.contextmanager
def started(command, stdin=subprocess.DEVNULL, **variables):
    """A process in a group of its own, which is killed at the end if it still runs."""
    with subprocess.Popen(
        [str(word) for word in command],
        env=clean_environment(**variables),
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell starts its background jobs with SIGINT ignored, which children would inherit.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, text=None, patience=PATIENCE_SECONDS):
    output, errors = process.communicate(text, timeout=patience)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def run(command, patience=PATIENCE_SECONDS, **variables):
    with started(command, **variables) as process:
        return finish(process, patience=patience)


def lines_of(result):
    """The sorted output of a process that must have succeeded."""
    assert result.returncode == 0, result.stdout + result.stderr
    return sorted(result.stdout.splitlines())


def python(source):
    return [sys.executable, "-c", textwrap.dedent(source)]


def launch(size, command, *options):
    return [*KINGPOST, "run", "-n", size, *options, *command]


def require_program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def process_state(pid):
    """The letter that `ps` shows, or None for a process that has ended."""
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state in "ZX" else state
