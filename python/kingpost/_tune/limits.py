"""Fits a row's size limits to times, be they measured or modelled."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from kingpost._tune.table import cell_size, size_cell

Regime = dict[str, str]
"""For each limit, "all" if a call's size lies within it, and "0" if above. As a forced plan, it
makes calls of every size run as such a call would."""

_PACKET_LIMITS = ("packets", "window_packets")


def sends_packets(regime: Regime) -> bool:
    return any(regime.get(limit) == "all" for limit in _PACKET_LIMITS)


def regimes(limits: Sequence[str]) -> list[Regime]:
    """All that differ in their plans."""
    every = (_regime(limits, way) for way in itertools.product((True, False), repeat=len(limits)))
    return list({str(regime): regime for regime in every}.values())


def _regime(limits: Sequence[str], within: Sequence[bool]) -> Regime:
    regime = {limit: "all" if inside else "0" for limit, inside in zip(limits, within, strict=True)}
    if sends_packets(regime):  # Packets have no long form.
        regime.update({limit: "all" for limit in limits if limit.endswith("_long")})
    return regime


def fit(
    known: Mapping[str, str], sizes: Sequence[int], time: Callable[[Regime, int], float]
) -> dict[str, str]:
    """The limits with the least geometric mean of `time` over the ascending `sizes`.

    `time` is infinite where a regime cannot serve. A limit falls between two sizes. Where it lies
    beyond them all, and among equally good limits, the value in `known` decides.
    """
    limits = list(known)
    # Running sums of logarithms, in whole numbers so that equal costs compare equal.
    sums = {}
    for within in itertools.product((True, False), repeat=len(limits)):
        times = (min(time(_regime(limits, within), size), 1e300) for size in sizes)
        sums[within] = [0, *itertools.accumulate(round(1e9 * math.log(each)) for each in times)]
    # A cut is the number of sizes that lie within a limit.
    known_cuts = [sum(size <= cell_size(known[limit]) for size in sizes) for limit in limits]

    def badness(cuts: Sequence[int]) -> tuple[int, int]:
        cost = 0
        for start, end in itertools.pairwise(sorted((0, *cuts, len(sizes)))):
            running = sums[tuple(start < cut for cut in cuts)]
            cost += running[end] - running[start]
        return cost, sum(abs(a - b) for a, b in zip(cuts, known_cuts, strict=True))

    best = min(itertools.product(range(len(sizes) + 1), repeat=len(limits)), key=badness)
    return {
        limit: known[limit] if cut == known_cut else size_cell(_boundary(sizes, cut))
        for limit, cut, known_cut in zip(limits, best, known_cuts, strict=True)
    }


def _boundary(sizes: Sequence[int], cut: int) -> int:
    if cut == 0:
        return round_size(sizes[0] / 2)
    if cut == len(sizes):
        return max(round_size(1.5 * sizes[-1]), sizes[-1])
    return max(round_size(math.sqrt(sizes[cut - 1] * sizes[cut])), sizes[cut - 1])


def round_size(size: float) -> int:
    """Down, to three binary digits."""
    shift = max(int(size).bit_length() - 3, 0)
    return int(size) >> shift << shift
