"""Notices a failed communicator for a program that never asks."""

import ctypes
import logging
import threading
from collections.abc import Callable

import torch

import kingpost

_PERIOD_SECONDS = 0.05
_log = logging.getLogger("kingpost")


class Watch:
    """Reports the first failed call: to the log, and then to `on_error` on a thread of its own."""

    def __init__(
        self, comm: kingpost.Communicator, on_error: Callable[[kingpost.Error], None]
    ) -> None:
        self.error: kingpost.Error | None = None
        self._comm = comm
        self._on_error = on_error
        self._word = torch.utils.dlpack.from_dlpack(comm.error_word())
        # The server's streams may be stuck, or being captured.
        self._stream = torch.cuda.Stream(self._word.device) if self._word.is_cuda else None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kingpost-watch", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._stopped.wait(_PERIOD_SECONDS):
            try:
                self._comm.check()  # It reads host memory only.
            except kingpost.Error as error:
                if isinstance(error, kingpost.PeerLost) and not self._call_failed():
                    continue  # At shutdown peers exit one by one, and no call misses them.
                self.error = error
                _log.error("%s. Every result from now on is NaN.", error)
                self._on_error(error)
                return

    def _call_failed(self) -> bool:
        if self._stream is None:
            return bool(self._word.item())
        with torch.cuda.stream(self._stream):
            return bool(self._word.item())

    def stop(self) -> None:
        self._stopped.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()


class Interrupter:
    """Raises an error in a thread that only replays graphs, and so makes no call that could.

    A server treats that like any exception in a step: it fails its requests, and stops.
    """

    grace_seconds = 1.0

    def __init__(self) -> None:
        self.thread: int | None = None
        self.needless = threading.Event()

    def __call__(self, error: kingpost.Error) -> None:
        if self.thread is None or self.needless.wait(self.grace_seconds):
            return
        kind = type(error)

        # Python takes only a class for this, and makes the instance without arguments.
        def fill_in(instance: kingpost.Error, *_: object) -> None:
            kind.__init__(instance, str(error), error.ranks)

        members = {
            "__init__": fill_in,
            "__module__": kind.__module__,
            "__reduce__": lambda _: error.__reduce__(),
        }
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self.thread), ctypes.py_object(type(kind.__name__, (kind,), members))
        )
