"""Writes the modelled tables: `python -m kingpost._tune.model src/tuning/data`.

The counting atom gives each plan's bytes, hops and fences, and a link's constants turn them into a
time. docs/tuning.md says what that leaves out.
"""

import argparse
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kingpost._core import MAX_RANKS
from kingpost._tune import limits
from kingpost._tune.limits import Regime
from kingpost._tune.table import COLLECTIVES, Row, Table, ask_tool, cell_size, size_cell, variant_of


class Link(NamedTuple):
    topology: str
    gigabytes_per_second: float
    """In each direction."""
    round_trip_us: float
    pull_gain: float
    """The bandwidth of reads over that of writes."""
    source: str

    @property
    def scale(self) -> int:
        """How many times 32 MiB of workspace it takes to fill the link.

        With 32 MiB, the first teams of all blocks have about 1.7 MB in flight together. That must
        last while the second teams wait for a fence and a hop.
        """
        return max(round(1e3 * self.gigabytes_per_second * 1.5 * self.round_trip_us / 1.7e6), 1)


_PAPER = "Both are from arXiv 2609.36954."
LINKS = {
    "nvlink-a100": Link("nvlink", 300, 2.2, 1.03, _PAPER),
    "nvlink-h200": Link("nvlink", 450, 2.1, 1.03, _PAPER),
    "nvlink-b200": Link("nvlink", 900, 2.8, 1.03, _PAPER),
    "pcie": Link(
        "pcie", 46, 2.8, 1, "The first is an H100's to host memory, and the second is assumed."
    ),
}

# A row is modelled for the most ranks that it serves.
_RANKS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, MAX_RANKS)
_SIZES = [factor << shift for shift in range(6, 28) for factor in (2, 3)]
_GRAIN_BYTES = 128
# What counts cannot tell is as on an H100 that ranks share. The rest is what is fitted from.
_START = {
    "one_hop": "all",
    "packets": "0",
    "window_packets": "0",
    "staged": "push",
    "staged_long": "all",
    "teams": "2",
    "step": "all",
    "staged_atom": "registers",
    "direct_long": "0",
    "direct": "push",
    "direct_atom": "cp_async",
}
# Push comes first and so wins a tie, since a write needs no answer.
_DIRECTIONS = ("push", "pull")


class Counts(NamedTuple):
    """Of one plan, for calls of any size that take the fewest steps."""

    hops: int
    fences: int
    fixed_bytes: float
    bytes_per_byte: float
    largest_bytes: float
    """That fits in a workspace of 32 MiB."""
    pulls: bool

    def latency_us(self, link: Link) -> float:
        """A fence ends when the stores before it have been acknowledged."""
        return (self.hops / 2 + self.fences) * link.round_trip_us

    def bytes_per_us(self, link: Link) -> float:
        return 1e3 * link.gigabytes_per_second * (link.pull_gain if self.pulls else 1)

    def time_us(self, link: Link, size: int) -> float:
        if size > self.largest_bytes * link.scale:
            return math.inf
        link_bytes = self.fixed_bytes + self.bytes_per_byte * size
        return self.latency_us(link) + link_bytes / self.bytes_per_us(link)

    def long_size(self, link: Link) -> str:
        """Above it, a call's bytes take longer than its hops and fences."""
        size = self.latency_us(link) * self.bytes_per_us(link) / self.bytes_per_byte
        return size_cell(limits.round_size(size))


class Plan(NamedTuple):
    mode: str
    direction: str = "push"
    relayed: bool = False

    def variant(self) -> str:
        packets = "all" if self.mode == "packet" else "0"
        cells = {
            "one_hop": "0" if self.relayed or self.mode == "direct" else "all",
            "packets": packets,
        }
        cells |= {"staged": self.direction, "direct": self.direction}
        # Blocks work side by side, so one has the path of all.
        return f"blocks=1,{variant_of(cells)}"


def _count(
    table: Path, collectives: Sequence[str], ranks: int, unit_bytes: int, plans: Sequence[Plan]
) -> Iterator[tuple[str, Plan, Counts]]:
    """Link bytes are linear in the size, so two sizes tell them all."""
    lines = ask_tool(
        "count",
        f"--table={table}",
        f"--ranks={ranks}",
        f"--collectives={','.join(collectives)}",
        f"--buffers={'window' if plans[0].mode == 'direct' else 'ordinary'}",
        f"--sizes={unit_bytes},{2 * unit_bytes}",
        *(f"--variant={plan.variant()}" for plan in plans),
    )
    found = {(line["collective"], line["variant"], line["bytes"]): line for line in lines}
    for collective in collectives:
        for plan in plans:
            one, two = (found[collective, plan.variant(), n * unit_bytes] for n in (1, 2))
            growth = two["link_bytes"] - one["link_bytes"]
            largest = one["packet_limit_bytes"] if plan.mode == "packet" else math.inf
            line = (one["link_bytes"] - growth, growth / unit_bytes)
            pulls = plan.direction == "pull"
            yield collective, plan, Counts(one["hops"], one["fences"], *line, largest, pulls)


def _count_plans(table: Path, ranks: int) -> dict[str, dict[Plan, Counts]]:
    plain = [Plan("packet"), *(Plan("staged", direction) for direction in _DIRECTIONS)]
    relayed = [plan._replace(relayed=True) for plan in plain]
    direct = [Plan("direct", direction) for direction in _DIRECTIONS]
    counts: dict[str, dict[Plan, Counts]] = {collective: {} for collective in COLLECTIVES}
    # A relay's shares are equal only if each has whole grains.
    for collectives, unit_bytes, plans in (
        (COLLECTIVES, _GRAIN_BYTES, plain),
        (COLLECTIVES[:1], _GRAIN_BYTES * ranks, relayed),
        (COLLECTIVES, _GRAIN_BYTES * ranks, direct),
    ):
        for collective, plan, each in _count(table, collectives, ranks, unit_bytes, plans):
            counts[collective][plan] = each
    return counts


def _model_row(link: Link, counts: Mapping[Plan, Counts]) -> Row:
    can_relay = any(plan.relayed for plan in counts)

    def cost(plan: Plan) -> float:
        return sum(math.log(counts[plan].time_us(link, size)) for size in _SIZES)

    staged = min((Plan("staged", way, can_relay) for way in _DIRECTIONS), key=cost)
    direct = min((Plan("direct", way) for way in _DIRECTIONS), key=cost)

    def on_ordinary(regime: Regime, size: int) -> float:
        plan = Plan("packet") if limits.sends_packets(regime) else staged
        return counts[plan._replace(relayed=regime.get("one_hop") == "0")].time_us(link, size)

    free = ["one_hop", "packets"] if can_relay else ["packets"]
    cells = {"one_hop": "0"} | limits.fit({key: _START[key] for key in free}, _SIZES, on_ordinary)
    if can_relay and cell_size(cells["one_hop"]) < 1024:
        cells["one_hop"] = (
            "1K"  # Shares are whole grains, so a relay cannot spread so short a call.
        )

    def on_windows(regime: Regime, size: int) -> float:
        if not limits.sends_packets(regime):
            return counts[direct].time_us(link, size)
        relayed = can_relay and size > cell_size(cells["one_hop"])
        fits = size <= cell_size(cells["packets"])
        return counts[Plan("packet", relayed=relayed)].time_us(link, size) if fits else math.inf

    cells |= limits.fit({"window_packets": "0"}, _SIZES, on_windows)
    cells |= {"staged": staged.direction, "staged_long": counts[staged].long_size(link)}
    cells |= {"direct": direct.direction, "direct_long": counts[direct].long_size(link)}
    return Row(_START | cells)


def _empty_table(link: Link) -> Table:
    head = {"topology": link.topology, "hardware": "any", "origin": "modelled"}
    comments = [
        "Modelled, and never measured. `python -m kingpost._tune.model` writes this file.",
        f"A link carries {link.gigabytes_per_second} GB/s each way, and a round trip takes "
        f"{link.round_trip_us} microseconds.",
        link.source,
    ]
    rows = {(name, n): Row(_START) for name in COLLECTIVES for n in range(1, MAX_RANKS + 1)}
    # On NVLink, send and receive take as much again.
    mebibytes = 32 * link.scale * (2 if link.topology == "nvlink" else 1)
    head |= {"max_blocks": "32", "workspace": f"{mebibytes}M"}
    if link.topology == "pcie":
        head["pack_from"] = "1M"
    return Table(head, rows, comments)


def model_tables() -> dict[str, str]:
    """The text of each table, by name. It depends on no table that exists."""
    tables = {name: _empty_table(link) for name, link in LINKS.items()}
    with tempfile.TemporaryDirectory() as folder:
        start = Path(folder, "start.table")
        start.write_text(tables["nvlink-h200"].render(), encoding="utf-8")
        for fewer, most in zip((0, *_RANKS), _RANKS, strict=False):
            for collective, counts in _count_plans(start, most).items():
                for name, link in LINKS.items():
                    served = ((collective, ranks) for ranks in range(fewer + 1, most + 1))
                    tables[name].rows |= dict.fromkeys(served, _model_row(link, counts))
    return {name: table.render() for name, table in tables.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Writes the modelled tuning tables.")
    parser.add_argument("folder", type=Path)
    destination = parser.parse_args().folder
    for table_name, text in model_tables().items():
        (destination / f"{table_name}.table").write_text(text, encoding="utf-8")
