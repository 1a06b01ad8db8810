from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from os import PathLike
from types import TracebackType
from typing import Any, Literal, Protocol, SupportsIndex, TypeAlias, TypeVar, final, overload

from kingpost._records import CallRecord, MemoryStats, NetworkStats, PeerPath, RegionStats, Stats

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
MAX_JOB_RANKS: int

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
    def address(self) -> int: ...
    @property
    def peers(self) -> list[int]: ...
    def peer_table(self) -> WindowArray: ...
    def array(
        self, shape: SupportsIndex | Iterable[SupportsIndex], dtype: object, *, offset: int = 0
    ) -> WindowArray: ...

@final
class RemoteWindow:
    def nbytes(self, peer: int) -> int: ...
    def put(self, x: _Array, peer: int, offset: int) -> None: ...
    def put_signal(self, x: _Array, peer: int, offset: int, signal_offset: int) -> None: ...
    def get(self, out: _Out, peer: int, offset: int) -> _Out: ...
    def flush(self) -> None: ...
    def wait(self, offset: int, value: int) -> int: ...
    def fetch_add(self, peer: int, offset: int, value: int) -> int: ...
    def exchange(self, peer: int, offset: int, value: int) -> int: ...
    def compare_exchange(self, peer: int, offset: int, expected: int, value: int) -> int: ...

@final
class CoherentRegion:
    @property
    def nbytes(self) -> int: ...
    def home(self, offset: int) -> int: ...
    def read(self, out: _Out, offset: int) -> _Out: ...
    def write(self, x: _Array, offset: int) -> None: ...
    def release(self) -> None: ...
    def acquire(self) -> None: ...
    def lock(self) -> None: ...
    def unlock(self) -> None: ...
    def barrier(self) -> None: ...
    def stats(self) -> RegionStats: ...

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
    def hosts(self) -> list[int]: ...
    @property
    def paths(self) -> list[PeerPath]: ...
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
    def all_gather_matmul(
        self,
        x: _Array,
        weights: Sequence[_Array],
        gathered: _Array,
        outs: Sequence[_Array],
        *,
        workspace: _Array | None = None,
        pieces: int | None = None,
        max_blocks: int | None = None,
        stream: object = None,
    ) -> None: ...
    def matmul_reduce_scatter(
        self,
        x: _Array,
        weight: _Array,
        out: _Out,
        partial: _Array,
        *,
        op: _Op = "sum",
        workspace: _Array | None = None,
        pieces: int | None = None,
        max_blocks: int | None = None,
        stream: object = None,
    ) -> _Out: ...
    def matmul_all_reduce(
        self,
        x: _Array,
        weight: _Array,
        out: _Out,
        *,
        op: _Op = "sum",
        workspace: _Array | None = None,
        pieces: int | None = None,
        max_blocks: int | None = None,
        stream: object = None,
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
    @property
    def on_failure(self) -> str: ...
    @on_failure.setter
    def on_failure(self, value: str | None) -> None: ...
    @property
    def timeout(self) -> float: ...
    @timeout.setter
    def timeout(self, seconds: float) -> None: ...
    def _give_up(self) -> None: ...
    def _lend(self) -> object: ...
    def _serve_framework(
        self,
        *,
        job_ranks: Iterable[int] | None = None,
        on_error: Callable[[Any], object] | None = None,
    ) -> None: ...
    def _name_in_job(self, message: str, ranks: list[int]) -> tuple[str, list[int]]: ...
    @overload
    def split(self, color: int, key: int = 0) -> Communicator: ...
    @overload
    def split(self, color: None, key: int = 0) -> None: ...
    def shrink(self, *, exclude: Iterable[int] = (), force: bool = False) -> Communicator: ...
    def invite(self, file: str | PathLike[str] | None = None) -> str: ...
    def newcomers(self) -> int: ...
    def grow(self, size: int, *, timeout: float | None = None) -> Communicator: ...
    def suspend(self) -> None: ...
    def resume(self) -> None: ...
    @property
    def is_suspended(self) -> bool: ...
    def memory_stats(self) -> MemoryStats: ...
    def expose(self, window: Window) -> RemoteWindow: ...
    def region(self, nbytes: int, *, cache_bytes: int = 268435456) -> CoherentRegion: ...
    def synchronize(self) -> None: ...
    def check(self) -> None: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...
    def stats(self) -> Stats: ...
    def network_stats(self) -> NetworkStats: ...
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
class MoeLayout:
    def __init__(
        self,
        experts: int,
        ranks: int,
        spare_slots: int,
        masters: Iterable[int] | None,
        domains: Iterable[int] | None,
        tolerance: float,
        min_quota: int,
    ) -> None: ...
    experts: int
    ranks: int
    spare_slots: int
    slots: int
    masters: list[int]
    domains: list[int]
    tolerance: float
    min_quota: int
    def plan_list(self, loads: Iterable[int]) -> tuple[list[int], list[int]]: ...
    def plan(self, loads: _Array, quota: _Array, replicas: _Array, status: _Array) -> None: ...
    def count(
        self, routing: _Array, top_k: int, loads: _Array, scratch: _Array, status: _Array
    ) -> None: ...
    def reroute(
        self,
        routing: _Array,
        top_k: int,
        loads: _Array,
        quota: _Array,
        replicas: _Array,
        rank: int,
        experts: _Array,
        physical: _Array,
        dense: _Array | None,
        scratch: _Array,
        status: _Array,
    ) -> None: ...
    def scratch_count(self) -> int: ...

def check_moe_status(status: Iterable[int]) -> None: ...
def element_bytes(dtype: object) -> int: ...

class GemmForm(Enum):
    PLAIN = 0
    SWIGLU = 1
    SWIGLU_BACKWARD = 2
    WEIGHT_GRADIENT = 3
    WIDE_WEIGHT_GRADIENT = 4

def load_grouped_gemm(gpu: int, /) -> bool: ...
def grouped_gemm(
    form: GemmForm,
    is_float16: bool,
    arrays: tuple[int, ...],
    is_transposed: bool,
    sizes: tuple[int, int, int, int],
    gpu: int,
    stream: int,
    /,
) -> None: ...

@final
class MoeGroup:
    def __init__(
        self,
        comm: Communicator,
        layout: MoeLayout,
        top_k: int,
        max_tokens: int,
        hidden: int,
        dtype: object,
        capacity: int | None,
        row_alignment: int,
        slot_rows: int | None,
    ) -> None: ...
    layout: MoeLayout
    capacity: int
    buffer_bytes: int
    overhead_bytes: int
    def replica_cost(self, expert_bytes: int, row_flop: int) -> int: ...
    def route_map(self, tokens: int) -> dict[str, int]: ...
    def route(
        self,
        routing: _Array,
        route: _Array,
        exact: bool,
        replica_cost: int,
        max_blocks: int | None,
        stream: object,
    ) -> None: ...
    def dispatch(
        self,
        route: _Array,
        tokens: int,
        most_tokens: int,
        x: _Array,
        scales: _Array | None,
        weights: _Array | None,
        out: _Array,
        scales_out: _Array | None,
        max_blocks: int | None,
        stream: object,
    ) -> None: ...
    def combine(
        self,
        route: _Array,
        tokens: int,
        most_tokens: int,
        rows: _Array,
        scales: _Array | None,
        weights: _Array | None,
        out: _Array,
        picked: _Array | None,
        max_blocks: int | None,
        stream: object,
    ) -> None: ...
    def sync_weights(
        self,
        route: _Array,
        tokens: int,
        masters: _Array,
        replicas: _Array,
        max_blocks: int | None,
        stream: object,
    ) -> None: ...
    def reduce_gradients(
        self,
        route: _Array,
        tokens: int,
        replicas: _Array,
        masters: _Array,
        max_blocks: int | None,
        stream: object,
    ) -> None: ...

# kingpost.offload passes addresses and streams as integers, and checks them itself.

def packed_bytes(x: _Array) -> int: ...
def offload_survey(weights: int, rows: int, columns: int) -> tuple[int, int]: ...
def offload_encode(
    weights: int, rows: int, columns: int, block_bytes: int, spills: int, out: int
) -> None: ...
def offload_decode(strips: OffloadStrips, rows: int, columns: int, out: int) -> None: ...

@final
class OffloadStrips:
    def __init__(
        self, blocks: int, spills: int, block_bytes: int, first: int, count: int
    ) -> None: ...

@final
class OffloadWeight:
    def __init__(
        self,
        dtype: object,
        rows: int,
        columns: int,
        gpu: OffloadStrips,
        host: OffloadStrips,
        spills: int,
    ) -> None: ...

class OffloadPart(Enum):
    whole = ...
    some = ...
    last = ...

class OffloadScheme(Enum):
    sixteen_bits = ...
    fp8 = ...
    mxfp4 = ...
    int4 = ...

@final
class OffloadLayout:
    def __init__(
        self, dtype: object, scheme: OffloadScheme, rows: int, columns: int, group_columns: int
    ) -> None: ...
    @property
    def block_bytes(self) -> int: ...
    def strip_bytes(self, block_bytes: int) -> int: ...

def offload_arrange(
    layout: OffloadLayout, rows: int, codes: int, scales: int, out: int
) -> None: ...
def offload_fetch(to: int, source: int, nbytes: int, gpu: int, stream: int) -> None: ...
def offload_multiply(
    layout: OffloadLayout,
    strips: OffloadStrips,
    x: int,
    tokens: int,
    bias: int,
    out: int,
    gpu: int,
    stream: int,
) -> None: ...
def offload_expand(
    layout: OffloadLayout, strips: OffloadStrips, out: int, gpu: int, stream: int
) -> None: ...

OFFLOAD_EXPERT_LIMIT: int

class OffloadGating(Enum):
    silu = ...
    gelu_tanh = ...
    clamped_swiglu = ...

@final
class OffloadExpertMatrix:
    def __init__(
        self, host: int, nbytes: int, block_bytes: int, spills: int, bias: int, order: int
    ) -> None: ...

def offload_directory_bytes(experts: int) -> int: ...
def offload_write_directory(
    matrices: Sequence[OffloadExpertMatrix], slots: int, out: int
) -> None: ...

OFFLOAD_GUESS_BYTES: int

@final
class OffloadAhead:
    def __init__(self, guess: int, chunks: int, nbytes: int) -> None: ...

@final
class OffloadRouter:
    def __init__(self, has_floats: bool, weight: int, bias: int, correction: int) -> None: ...

@final
class OffloadExperts:
    def __init__(
        self,
        first: OffloadLayout,
        second: OffloadLayout,
        experts: int,
        directory: int,
        cache: int,
        slots: int,
        room: Sequence[int],
        staging_bytes: int,
        gating: OffloadGating,
        alpha: float,
        limit: float,
    ) -> None: ...
    def workspace_bytes(self, tokens: int, picks: int) -> int: ...
    def guess(
        self, router: OffloadRouter, x: int, picks: int, ahead: OffloadAhead, gpu: int, stream: int
    ) -> None: ...
    def read_ahead(self, ahead: OffloadAhead, gpu: int, stream: int) -> None: ...
    def run(
        self,
        tokens: int,
        picks: int,
        x: int,
        ids: int,
        weights: int,
        weights_are_floats: bool,
        out: int,
        workspace: int,
        ahead: OffloadAhead,
        arrived: int,
        gpu: int,
        stream: int,
    ) -> None: ...

@final
class OffloadCache:
    def __init__(
        self,
        gpu: tuple[int, int, int],
        host: tuple[int, int, int],
        lengths: int,
        batch: int,
        heads: int,
        head_size: int,
    ) -> None: ...

@final
class PinnedMemory:
    address: int

@final
class OffloadTuning:
    portable: bool

@final
class Offloader:
    def __init__(self, device: int) -> None: ...
    tuning: OffloadTuning
    def pin(self, nbytes: int) -> PinnedMemory: ...
    def linear_workspace(self, weight: OffloadWeight, x: int, tokens: int) -> int: ...
    def linear(
        self,
        weight: OffloadWeight,
        part: OffloadPart,
        x: int,
        tokens: int,
        bias: int,
        out: int,
        workspace: int,
        stream: int,
    ) -> None: ...
    def look_up(
        self, weight: OffloadWeight, indices: int, count: int, out: int, stream: int
    ) -> None: ...
    def attention_workspace(self, cache: OffloadCache, group: int) -> int: ...
    def attend(
        self,
        cache: OffloadCache,
        group: int,
        dtype: object,
        scale: float,
        queries: int,
        out: int,
        workspace: int,
        stream: int,
    ) -> None: ...
    def append(
        self, cache: OffloadCache, keys: int, values: int, tokens: int, stream: int
    ) -> None: ...

@final
class Options: ...

def make_options(
    timeout: float,
    max_blocks: int | None,
    workspace_bytes: int | None,
    on_failure: str | None = None,
    gates: bool = False,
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
def join(
    where: str,
    is_file: bool,
    rank: int | None,
    size: int | None,
    device: str | None,
    options: Options,
) -> Communicator: ...
def gpu_count() -> int: ...
def usable_gpu_count() -> int: ...
def set_trace(thread: int, function: Callable[[Any], None]) -> object: ...
def built_with_cuda() -> bool: ...
def describe_job(process: int, with_calls: bool) -> str: ...
def describe_model(ranks_per_host: int, rdma: bool, dtype: str, order: _Order) -> str: ...
def describe_network() -> str: ...
def check_host_settings() -> None: ...
def version() -> str: ...
