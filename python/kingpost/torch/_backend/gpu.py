"""Runs a group's calls on its GPU, on the right streams."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from kingpost._core import Communicator
from kingpost._frameworks import refuse_tracing
from kingpost.torch._backend import tasks
from kingpost.torch._backend.rendezvous import Connection, Rendezvous
from kingpost.torch._backend.work import GpuWork, await_event

Messages = Sequence[tuple[Tensor, int]]


class Gpu:
    """Nothing is set up before the first call, since programs may choose their GPU late."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.device: torch.device | None = None
        self._rendezvous = rendezvous
        self._connection: Connection | None = None
        self._pairs: dict[int, Connection] = {}
        self._streams: dict[Hashable, Any] = {}

    def connection(self, device: torch.device) -> Connection:
        """The whole group's communicator. The first call is collective."""
        if self._connection is None:
            self._connection = self._connect("cuda", range(len(self._rendezvous.job_ranks)), device)
        elif device != self.device:
            self._claim(device)
        return self._connection

    def _claim(self, device: torch.device) -> None:
        if self.device not in (None, device):
            raise ValueError(
                f"kingpost: the tensor is on {device}, but this group uses {self.device}: "
                "make a group for each GPU of a process"
            )
        self.device = device

    def _connect(self, label: str, members: Sequence[int], device: torch.device) -> Connection:
        self._claim(device)
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "kingpost: a group's first call on a GPU cannot be captured in a graph: make "
                    "one call before, or pass device_id to init_process_group"
                )
        return self._rendezvous.connect(label, members, str(device))

    def run_async(
        self, call: str, task: tasks.Task, tensors: Sequence[Tensor], outputs: list[Tensor]
    ) -> GpuWork:
        """A collective that the caller's stream does not wait for."""
        connection = self.connection(tensors[0].device)
        return self._run_on_stream("collectives", call, connection, task, tensors, outputs)

    def exchange(self, call: str, sends: Messages, recvs: Messages, *, batch: bool) -> GpuWork:
        """One message, or a batch that progresses together in one kernel."""
        tensors = [tensor for tensor, _ in (*sends, *recvs)]
        device, rank = tensors[0].device, self._rendezvous.rank
        peer = (sends or recvs)[0][1]
        if not batch and peer == rank:
            raise ValueError(f"kingpost: {call}'s peer is this rank: use batch_isend_irecv")
        if batch or self._connection is not None or len(self._rendezvous.job_ranks) == 2:
            connection = self.connection(device)
        else:
            # The other ranks may never touch this group's GPUs, so the two connect alone.
            members = sorted((rank, peer))
            if peer not in self._pairs:
                self._pairs[peer] = self._connect("cuda{}and{}".format(*members), members, device)
            connection = self._pairs[peer]
            sends = [(x, members.index(peer)) for x, _ in sends]
            recvs = [(out, members.index(peer)) for out, _ in recvs]
        # A send may wait for its receive, so it must hold up no other message.
        stream_key = "batches" if batch else (call, peer)
        outputs = [out for out, _ in recvs]
        return self._run_on_stream(
            stream_key, call, connection, tasks.exchange(sends, recvs), tensors, outputs
        )

    def _run_on_stream(
        self,
        stream_key: Hashable,
        call: str,
        connection: Connection,
        task: tasks.Task,
        tensors: Sequence[Tensor],
        outputs: list[Tensor],
    ) -> GpuWork:
        refuse_tracing()  # Before `record_stream`, on which make_fx fails without naming the cause.
        if stream_key not in self._streams:
            # Peers wait for this rank's blocks, so these go before a long kernel's remaining ones.
            self._streams[stream_key] = torch.cuda.Stream(self.device, priority=-1)
        stream = self._streams[stream_key]
        stream.wait_stream(torch.cuda.current_stream(self.device))
        # The caller may drop its tensors, and the handle, before the kernel has run.
        for tensor in tensors:
            tensor.record_stream(stream)
        with torch.cuda.stream(stream):
            connection.run(task)
        return GpuWork(call, outputs, stream, lambda: _check(connection))

    def drain(self) -> None:
        """Waits for the current stream and the collectives, and raises what went wrong."""
        if self.device is None:
            return
        current = torch.cuda.current_stream(self.device)
        if "collectives" in self._streams:
            current.wait_stream(self._streams["collectives"])
        await_event(current.record_event())
        for connection in (self._connection, *self._pairs.values()):
            if connection is not None:
                _check(connection)


def _check(connection: Connection) -> None:
    """`check` alone would also raise for a peer that did its part and then exited."""

    def task(comm: Communicator) -> None:
        if torch.utils.dlpack.from_dlpack(comm._peek_error_word()).item() != 0:
            comm.check()

    connection.run(task)
