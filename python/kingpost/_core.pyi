from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, Literal, Protocol, SupportsIndex, TypeAlias, TypeVar, final, overload

from kingpost._records import CallRecord, Stats

class _Array(Protocol):
    def __dlpack_device__(self) -> Any: ...

class _Store(Protocol):
    def set(self, key: str, value: str) -> None: ...
    def get(self, key: str) -> str | None: ...

_Out = TypeVar("_Out", bound=_Array)
_Op: TypeAlias = Literal["sum", "avg", "prod", "min", "max"]
_Order: TypeAlias = Literal["rank", "any"]
_Counts: TypeAlias = Iterable[SupportsIndex] | _Array | None

MAX_RANKS: int

@final
class WindowArray:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

@final
class Window:
    @property
    def nbytes(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def peers(self) -> list[int]: ...
    def peer_table(self) -> WindowArray: ...
    def array(
        self, shape: SupportsIndex | Iterable[SupportsIndex], dtype: object, *, offset: int = 0
    ) -> WindowArray: ...

@final
class Arena:
    def __init__(self, window: Window) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def used_bytes(self) -> int: ...
    def take(self, nbytes: int) -> WindowArray: ...
    def callbacks(self) -> tuple[int, int]: ...

@final
class Communicator:
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def max_blocks(self) -> int: ...
    @property
    def workspace_bytes(self) -> int: ...
    @overload
    def all_reduce(
        self,
        x: _Out,
        out: None = None,
        *,
        op: _Op = "sum",
        order: _Order = "rank",
        max_blocks: int | None = None,
        stream: object = None,
    ) -> _Out: ...
    @overload
    def all_reduce(
        self,
        x: _Array,
        out: _Out,
        *,
        op: _Op = "sum",
        order: _Order = "rank",
        max_blocks: int | None = None,
        stream: object = None,
    ) -> _Out: ...
    def all_gather(
        self,
        x: _Array,
        out: _Out,
        *,
        counts: _Counts = None,
        max_blocks: int | None = None,
        stream: object = None,
    ) -> _Out: ...
    def reduce_scatter(
        self,
        x: _Array,
        out: _Out,
        *,
        op: _Op = "sum",
        counts: _Counts = None,
        order: _Order = "rank",
        max_blocks: int | None = None,
        stream: object = None,
    ) -> _Out: ...
    def all_to_all(
        self,
        x: _Array,
        out: _Out,
        *,
        send_counts: _Counts = None,
        recv_counts: _Counts = None,
        send_offsets: _Counts = None,
        recv_offsets: _Counts = None,
        recv_counts_out: _Array | None = None,
        max_blocks: int | None = None,
        stream: object = None,
    ) -> _Out: ...
    def broadcast(
        self, x: _Out, root: int, *, max_blocks: int | None = None, stream: object = None
    ) -> _Out: ...
    def reduce(
        self,
        x: _Array,
        out: _Out | None,
        root: int,
        *,
        op: _Op = "sum",
        order: _Order = "rank",
        max_blocks: int | None = None,
        stream: object = None,
    ) -> _Out | None: ...
    def gather(
        self,
        x: _Array,
        out: _Out | None,
        root: int,
        *,
        max_blocks: int | None = None,
        stream: object = None,
    ) -> _Out | None: ...
    def scatter(
        self,
        x: _Array | None,
        out: _Out,
        root: int,
        *,
        max_blocks: int | None = None,
        stream: object = None,
    ) -> _Out: ...
    def barrier(self, *, max_blocks: int | None = None, stream: object = None) -> None: ...
    @overload
    def all_reduce_rms_norm(
        self,
        x: _Out,
        residual: _Array,
        weight: _Array,
        out: None = None,
        *,
        eps: float = 1e-6,
        scale: _Array | None = None,
        max_blocks: int | None = None,
        stream: object = None,
    ) -> _Out: ...
    @overload
    def all_reduce_rms_norm(
        self,
        x: _Array,
        residual: _Array,
        weight: _Array,
        out: _Out,
        *,
        eps: float = 1e-6,
        scale: _Array | None = None,
        max_blocks: int | None = None,
        stream: object = None,
    ) -> _Out: ...
    def sequence_to_heads(
        self, x: _Array, out: _Out, *, max_blocks: int | None = None, stream: object = None
    ) -> _Out: ...
    def heads_to_sequence(
        self, x: _Array, out: _Out, *, max_blocks: int | None = None, stream: object = None
    ) -> _Out: ...
    def all_gather_last_axis(
        self, x: _Array, out: _Out, *, max_blocks: int | None = None, stream: object = None
    ) -> _Out: ...
    def send(
        self, x: _Array, peer: int, *, max_blocks: int | None = None, stream: object = None
    ) -> None: ...
    def recv(
        self, out: _Out, peer: int, *, max_blocks: int | None = None, stream: object = None
    ) -> _Out: ...
    def exchange(
        self,
        sends: Iterable[tuple[_Array, int]],
        recvs: Iterable[tuple[_Array, int]],
        *,
        max_blocks: int | None = None,
        stream: object = None,
    ) -> None: ...
    def window(self, nbytes: int) -> Window: ...
    def adopt(
        self, peers: Iterable[SupportsIndex], nbytes: int, *, owner: object = None
    ) -> Window: ...
    def error_word(self) -> WindowArray: ...
    @overload
    def split(self, color: int, key: int = 0) -> Communicator: ...
    @overload
    def split(self, color: None, key: int = 0) -> None: ...
    def shrink(self, *, exclude: Iterable[int] = (), force: bool = False) -> Communicator: ...
    def synchronize(self) -> None: ...
    def check(self) -> None: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...
    def stats(self) -> Stats: ...
    def recent_calls(self) -> list[CallRecord]: ...
    def __enter__(self) -> Communicator: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...

@final
class Options: ...

def make_options(
    timeout: float, max_blocks: int | None, workspace_bytes: int | None
) -> Options: ...
def init_from_launcher(device: str | None, options: Options) -> Communicator: ...
def init_from_store(
    store: _Store,
    rank: int,
    size: int,
    device: str | None,
    options: Options,
    name: str | None = None,
) -> Communicator: ...
def init_local(devices: Sequence[str], options: Options) -> list[Communicator]: ...
def gpu_count() -> int: ...
def built_with_cuda() -> bool: ...
def describe_job(process: int, with_calls: bool) -> str: ...
def version() -> str: ...
