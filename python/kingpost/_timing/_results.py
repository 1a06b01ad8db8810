"""The results of a run, and their JSON form."""

import dataclasses
import json
import math
import types
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kingpost._errors import UsageError

FORMAT_VERSION = 1

_Record = TypeVar("_Record")


@dataclass(frozen=True)
class Settings:
    """What `kingpost-bench --describe` prints."""

    version: str
    device: str
    hardware: str
    cores: int
    processes: bool
    ranks: list[int]
    collectives: list[str]
    sizes: list[int]
    buffers: list[str]
    variants: list[str]
    type: str
    op: str
    offset: int
    counts: str
    skew: float
    max_blocks: int | None
    calls: int | None
    repeats: int
    cold: bool
    timeout: float
    cuda_driver: str | None = None
    cuda_runtime: str | None = None
    tcp: bool = False
    late: float = 0
    host_memory: bool = False
    hosts: int | None = None
    order: str = "rank"
    eager: bool = False

    @property
    def shares_gpu(self) -> bool:
        return self.device.startswith("cuda")


class Cell(NamedTuple):
    """Rows of one cell time the same call."""

    ranks: int
    collective: str
    buffers: str
    bytes: int


@dataclass(frozen=True)
class Row:
    """One line of the executable's output."""

    library: str
    ranks: int
    collective: str
    buffers: str
    bytes: int
    count: int
    type: str
    op: str
    root: int
    time_us: float
    min_us: float
    max_us: float
    calls: int
    wrong: int
    setup_ms: float
    variant: str = "default"
    modes: str = ""
    workspace_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.ranks < 1 or self.time_us <= 0:
            raise ValueError("a row's ranks and time_us must be positive")

    @property
    def cell(self) -> Cell:
        return Cell(self.ranks, self.collective, self.buffers, self.bytes)


@dataclass(frozen=True)
class Peer:
    library: str
    version: str

    @property
    def name(self) -> str:
        return self.library.capitalize() if self.library == "gloo" else self.library.upper()


@dataclass(frozen=True)
class Report:
    date: str
    settings: Settings
    peer: Peer | None
    rows: list[Row]
    failures: list[str]

    def __post_init__(self) -> None:
        known = ["kingpost", self.peer.library] if self.peer else ["kingpost"]
        for index, row in enumerate(self.rows):
            if row.library not in known:
                raise ValueError(
                    f"rows[{index}].library is {row.library!r}, but the run has only {known}"
                )


def from_json(record: type[_Record], value: object) -> _Record:
    """Builds a dataclass from parsed JSON. Raises ValueError where the two do not fit."""
    return typing.cast(_Record, _convert(record, value, record.__name__.lower()))


def _convert(hint: Any, value: object, where: str) -> object:
    if isinstance(hint, types.UnionType):
        return None if value is None else _convert(typing.get_args(hint)[0], value, where)
    if typing.get_origin(hint) is list and isinstance(value, list):
        (item_hint,) = typing.get_args(hint)
        return [_convert(item_hint, item, f"{where}[{i}]") for i, item in enumerate(value)]
    if isinstance(hint, type) and dataclasses.is_dataclass(hint) and isinstance(value, dict):
        members = {}
        for field in dataclasses.fields(hint):
            if field.name in value:
                place = f"{where}.{field.name}"
                members[field.name] = _convert(field.type, value[field.name], place)
            elif field.default is dataclasses.MISSING:
                raise ValueError(f"{where} lacks '{field.name}'")
        return hint(**members)
    if hint is float and isinstance(value, int | float) and 0 <= value < math.inf:
        return value
    if hint is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if hint is not float and type(value) is hint:
        return value
    raise ValueError(f"{where} cannot be {value!r:.40}")


def save(report: Report, path: Path) -> None:
    document = {"format_version": FORMAT_VERSION, **dataclasses.asdict(report)}
    path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def load(path: Path) -> Report:
    try:
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict) or "format_version" not in document:
            raise ValueError("it has no 'format_version'")
        if document["format_version"] != FORMAT_VERSION:
            raise UsageError(
                f"{path} has format version {document['format_version']!r}, "
                f"but this Kingpost reads version {FORMAT_VERSION}"
            )
        return from_json(Report, document)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a file that --json wrote: {error}") from error
