"""Runs the checks that could hang or crash, each in a process of its own."""

import argparse
import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from typing import NamedTuple


class Outcome(NamedTuple):
    status: int | None
    """None if the process ran out of time."""
    output: str
    errors: str

    def complaint(self, seconds: float) -> str:
        """What to say about a process that did not succeed."""
        if self.status is None:
            return f"no answer within {seconds:g} s"
        lines = (self.output + self.errors).strip().splitlines()
        return "\n".join([f"ended with status {self.status}", *lines[-4:]])


def run_child(command: Sequence[str], seconds: float) -> Outcome:
    """Returns in time even if the process is stuck in a driver, where no signal ends it."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
    ):
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, start_new_session=True
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)
        output.seek(0)
        errors.seek(0)
        return Outcome(status, output.read(), errors.read())


def positive_seconds(text: str) -> float:
    """Reads a flag that limits a child's time."""
    if not (text.replace(".", "", 1).isdecimal() and float(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)
