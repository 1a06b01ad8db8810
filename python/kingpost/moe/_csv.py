"""Reads a user's table of loads.

A wide table has a row for each layer and step, and a column for each expert. A long one has the
columns `expert` and `load`, and a row for each expert.
"""

import csv
import re
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

from kingpost.moe._trace import LOAD_LIMIT, Record

_EXPERT_LIMIT = 1024
_ROLES = {
    "layer": ("layer", "layer_id", "layer_index", "layer_idx", "layer_name"),
    "step": ("step", "batch", "iteration", "iter"),
    "expert": ("expert", "expert_id", "expert_index", "expert_idx"),
    "load": ("load", "loads", "tokens", "count", "num_tokens", "token_count"),
}
_EXPERT_COLUMN = re.compile(r"(?:e|exp|expert|load|tokens)?_?(\d{1,9})", re.ASCII)
_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?(e[+-]?\d{1,2})?", re.ASCII | re.IGNORECASE)

Row = tuple[int, list[str]]


def read_table(path: Path, encoding: str) -> tuple[list[Record], list[str]]:
    """The records, and remarks on what it left out.

    Raises ValueError, with the line, for what it cannot read without guessing.
    """
    try:
        rows = _read_rows(path.read_text(encoding=encoding).removeprefix("\ufeff"))
        if not rows:
            raise ValueError("it holds no loads")
        table = _Table(rows)
        return table.records(), table.remarks
    except UnicodeError:
        raise ValueError(
            f"{path}: it is not {encoding} text; name its encoding with --encoding"
        ) from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _read_rows(text: str) -> list[Row]:
    """The rows that hold something, without leading comments and empty cells at their ends."""
    lines = [f"{line}\n" for line in text.split("\n")]
    start = 0
    while start < len(lines) and re.match(r"\s*(#|sep=|$)", lines[start]):
        lines[start] = ""
        start += 1
    first = "".join(lines[start : start + 1])
    delimiter = next((each for each in "\t;,|" if each in first), " ")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    for cells in reader:
        stripped = [cell.strip() for cell in cells]
        while stripped and not stripped[-1]:
            stripped.pop()
        if stripped:
            rows.append((reader.line_num, stripped))
    return rows


def _whole_number(cell: str, line: int, what: str, limit: int) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell):
        raise ValueError(
            f'line {line}: {what} is "{cell}", which may or may not have a thousands separator; '
            "write plain digits"
        )
    value = Decimal(cell) if _NUMBER.fullmatch(cell) else None
    if value is None or value != value.to_integral_value():
        raise ValueError(
            f'line {line}: {what} is "{cell}", but must be a whole number in plain digits'
        )
    if not 0 <= value <= limit:
        reason = "negative" if value < 0 else f"above the limit of {limit}"
        raise ValueError(f"line {line}: {what} is {cell}, which is {reason}")
    return int(value)


class _Table:
    def __init__(self, rows: list[Row]) -> None:
        line, first = rows[0]
        self._width = len(first)
        self._roles: dict[str, int] = {}
        self._expert_columns = list(range(self._width))
        self._rows = rows
        self._ignored: dict[int, str] = {}
        self.remarks: list[str] = []
        # A header of bare numbers, as pandas writes it, cannot be told from loads in any other way.
        counts_up = len(rows) > 1 and len(first) > 2 and first == list(map(str, range(len(first))))
        if counts_up:
            raise ValueError(
                f"line {line} counts from 0 up, so it may be a header or loads; "
                'put a column "layer" first, and name the others e0, e1 and so on'
            )
        if not all(_NUMBER.fullmatch(cell) for cell in first):
            self._read_header(line, first)
            self._rows = rows[1:]
        if not self._rows:
            raise ValueError("it has a header, but no loads")

    def _read_header(self, line: int, cells: list[str]) -> None:
        experts: dict[int, int] = {}
        for column, cell in enumerate(cells):
            name = re.sub(r"[\s-]+", "_", cell.lower())
            role = next((role for role, names in _ROLES.items() if name in names), None)
            numbered = _EXPERT_COLUMN.fullmatch(name)
            if role in self._roles or (numbered and int(numbered[1]) in experts):
                raise ValueError(f'line {line}: the column "{cell}" comes twice')
            if role:
                self._roles[role] = column
            elif numbered:
                experts[int(numbered[1])] = column
            elif column == 0 and not name:  # A data frame's index.
                self._roles["index"] = column
            else:
                self._ignored[column] = cell
        pair = {"expert", "load"} & self._roles.keys()
        if len(pair) != (0 if experts else 2):
            raise ValueError(
                f'line {line} begins with "{cells[0]}", but must be loads, or a header with either '
                "the columns expert and load, or e0, e1 and so on"
            )
        if self._ignored:
            self.remarks.append(f"These columns are left out: {', '.join(self._ignored.values())}.")
        first = min(min(experts, default=0), 1)
        for expert in range(first, first + len(experts)):
            if expert not in experts:
                raise ValueError(f"line {line}: the header has no column for expert {expert}")
        self._expert_columns = [experts[expert] for expert in sorted(experts)]

    def records(self) -> list[Record]:
        if self._rows[-1][1][0].lower() in ("total", "sum") and len(self._rows) > 1:
            self.remarks.append(f"Line {self._rows.pop()[0]} is a total, and is left out.")
        needed = 1 + max(set(range(self._width)) - self._ignored.keys())
        for line, cells in self._rows:
            if not needed <= len(cells) <= self._width:
                raise ValueError(
                    f"line {line} has {len(cells)} values, but the first line has {self._width}"
                )
        return self._wide_records() if self._expert_columns else self._long_records()

    def _layer(self, cells: list[str], default: str) -> str:
        name = cells[self._roles["layer"]] if "layer" in self._roles else default
        # A spreadsheet may write layer 3 as 3.0.
        return re.sub(r"^(\d+)\.0+$", r"\1", name)

    def _step(self, line: int, cells: list[str], default: int) -> int:
        if "step" not in self._roles:
            return default
        return _whole_number(cells[self._roles["step"]], line, "the step", 2**53)

    def _wide_records(self) -> list[Record]:
        records = []
        seen: dict[str, int] = defaultdict(int)
        for number, (line, cells) in enumerate(self._rows):
            label = cells[0] if "index" in self._roles else str(number)
            layer = self._layer(cells, "0" if "step" in self._roles else label)
            loads = [
                _whole_number(cells[column], line, f"the load of expert {expert}", LOAD_LIMIT)
                for expert, column in enumerate(self._expert_columns)
            ]
            records.append(Record(self._step(line, cells, seen[layer]), layer, loads))
            seen[layer] += 1
        return records

    def _long_records(self) -> list[Record]:
        """Experts without a row have no tokens."""
        found: dict[tuple[int, str], dict[int, int]] = defaultdict(dict)
        for line, cells in self._rows:
            loads = found[self._step(line, cells, 0), self._layer(cells, "0")]
            cell = cells[self._roles["expert"]]
            expert = _whole_number(cell, line, "the expert", _EXPERT_LIMIT - 1)
            if expert in loads:
                raise ValueError(f"line {line}: expert {expert} comes twice in one layer and step")
            loads[expert] = _whole_number(cells[self._roles["load"]], line, "the load", LOAD_LIMIT)
        experts = 1 + max(max(loads) for loads in found.values())
        return [
            Record(step, layer, [loads.get(expert, 0) for expert in range(experts)])
            for (step, layer), loads in found.items()
        ]
