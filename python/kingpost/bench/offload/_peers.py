"""Other ways to run a model that is larger than the GPU. On the CPU they only rehearse."""

import collections
import contextlib
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

GROUP = 128
"""The inputs that share a scale, in 4 bits."""
_BUFFERS = 3


class _Copier:
    """A stream of its own for copies from pinned memory."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def pin(self, tensor: Tensor) -> Tensor:
        return tensor.cpu().pin_memory() if self._stream else tensor

    def mark(self) -> Any:
        """An event on the current stream."""
        return self._stream and torch.cuda.current_stream().record_event()

    def copy(self, pairs: list[tuple[Tensor, Tensor]], after: Any) -> Any:
        """To the first of each pair, once the event `after` has passed. It returns an event."""
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            self.wait(after)
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
            return self.mark()

    def wait(self, event: Any) -> None:
        if event is not None:
            event.wait()


class Prefetcher:
    """Streams whole matrices from pinned memory through a ring of buffers, on a copy stream.

    The streamed matrices are spread evenly over the model, and copying runs on into the next step,
    so the link never idles. The embedding is not counted against its memory.
    """

    def __init__(self, model: nn.Module, gpu_bytes: int, device: torch.device) -> None:
        layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
        size = max(each.weight.nbytes for each in layers[:-1])
        total = sum(each.weight.nbytes for each in layers)
        share = (total + _BUFFERS * size - gpu_bytes) / (total - layers[-1].weight.nbytes)
        self._sources: list[Tensor] = []
        self._buffers = torch.empty(_BUFFERS, size, dtype=torch.uint8, device=device)
        self._copier = _Copier(device)
        self._landed: list[Any] = [None] * _BUFFERS
        self._turn = 0
        owed = 0.0
        for layer in layers[:-1]:
            owed += share * layer.weight.nbytes
            if owed >= layer.weight.nbytes:
                owed -= layer.weight.nbytes
                self._sources.append(self._copier.pin(layer.weight.data))
                vars(layer)["forward"] = self._multiply
                del layer.weight
        model.to(device)
        for turn in range(_BUFFERS if self._sources else 0):
            self._fetch(turn)

    def _view(self, turn: int) -> Tensor:
        source = self._sources[turn % len(self._sources)]
        return self._buffers[turn % _BUFFERS][: source.nbytes].view(source.dtype).view_as(source)

    def _fetch(self, turn: int) -> None:
        pair = self._view(turn), self._sources[turn % len(self._sources)]
        self._landed[turn % _BUFFERS] = self._copier.copy([pair], self._copier.mark())

    def _multiply(self, x: Tensor) -> Tensor:
        self._copier.wait(self._landed[self._turn % _BUFFERS])
        out = nn.functional.linear(x, self._view(self._turn))
        self._fetch(self._turn + _BUFFERS)
        self._turn += 1
        return out


def pack_four_bits(codes: Tensor, scales: Tensor) -> list[Tensor]:
    """For torch's kernel: uint8 codes [out, in] whose zero is 8, and scales [groups, out]."""
    if codes.is_cuda:
        words = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    else:
        words = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    return [words, torch.stack([scales, torch.zeros_like(scales)], -1)]


class OnDemand(nn.Module):
    """A layer's experts in pinned memory. Those that are picked are copied into an LRU cache.

    It waits for the router once. Copies have their own stream, and overlap the products of the
    experts before them. The products are torch's grouped one, or its kernel for 4 bits.
    """

    def __init__(
        self, experts: Iterator[list[Tensor]], gpu_bytes: int, picks: int, device: torch.device
    ) -> None:
        """An expert is its gate over its up, and its down: two matrices, or their 4-bit forms."""
        super().__init__()
        self._copier = _Copier(device)
        # torch rounds pinned memory up to a power of two, which stacks suffer least from.
        stacks = zip(*([x.cpu() for x in each] for each in experts), strict=True)
        self._host = [self._copier.pin(torch.stack(each)) for each in stacks]
        slots = max(gpu_bytes // sum(each[0].nbytes for each in self._host), picks, 2)
        self._cache = [x.new_zeros((slots, *x.shape[1:]), device=device) for x in self._host]
        # Experts by their last use. Those below 0 stand for empty slots.
        self._slots = collections.OrderedDict((-1 - slot, slot) for slot in range(slots))

    def _admit(self, experts: list[int]) -> list[tuple[Tensor, Tensor]]:
        """Returns the copies that this takes."""
        copies = []
        for expert in experts:
            if expert not in self._slots:
                slot = self._slots[expert] = self._slots.popitem(last=False)[1]
                copies += [
                    (a[slot], b[expert]) for a, b in zip(self._cache, self._host, strict=True)
                ]
            self._slots.move_to_end(expert)
        return copies

    def _project(self, which: int, rows: Tensor, counts: list[int], ends: Tensor) -> Tensor:
        """`rows` are in the order of the slots, each of which has its count."""
        if len(self._cache) == 2:
            return nn.functional.grouped_mm(rows, self._cache[which].mT, offs=ends)
        words, scales = self._cache[2 * which : 2 * which + 2]
        multiply: Callable[..., Tensor] = (
            torch._weight_int4pack_mm if rows.is_cuda else torch._weight_int4pack_mm_for_cpu
        )
        used = [slot for slot, count in enumerate(counts) if count]
        parts = zip(used, rows.split([counts[each] for each in used]), strict=True)
        return torch.cat([multiply(x, words[slot], GROUP, scales[slot]) for slot, x in parts])

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        picks_of = collections.defaultdict(list)
        for pick, expert in enumerate(ids.flatten().tolist()):
            picks_of[expert].append(pick)
        # Those in the cache come first, before they can be evicted.
        needed = sorted(picks_of, key=lambda expert: expert not in self._slots)
        slots = len(self._slots)
        step = slots if len(needed) <= slots else slots // 2
        out = x.new_empty((ids.numel(), x.shape[1]))
        done = [None, None]
        for first in range(0, len(needed), step):
            wave = needed[first : first + step]
            # What it evicts was last used two waves ago, or before the router's picks arrived.
            landed = self._copier.copy(self._admit(wave), done[-2])
            by_slot = {self._slots[each]: picks_of[each] for each in wave}
            groups = [by_slot.get(slot, []) for slot in range(slots)]
            counts = [len(each) for each in groups]
            numbers = [*itertools.accumulate(counts), *itertools.chain(*groups)]
            table = torch.tensor(numbers, dtype=torch.int32, pin_memory=x.is_cuda)
            table = table.to(x.device, non_blocking=True)
            ends, picks = table[:slots], table[slots:]
            rows = x[picks // ids.shape[1]]
            self._copier.wait(landed)
            gate, up = self._project(0, rows, counts, ends).chunk(2, -1)
            out[picks] = self._project(1, nn.functional.silu(gate) * up, counts, ends)
            done.append(self._copier.mark())
        return (weights[:, None] @ out.view(*ids.shape, -1))[:, 0]


def accelerated(model: Any, gpu_bytes: int, device: torch.device) -> Any:
    """Accelerate's CPU offload, as `device_map="auto"` sets it up."""
    accelerate = importlib.import_module("accelerate")
    room = {0: gpu_bytes} if device.type == "cuda" else {}
    places = accelerate.infer_auto_device_map(
        model, room | {"cpu": 1 << 40}, no_split_module_classes=list(model._no_split_modules)
    )
    if room and 0 not in places.values():
        # Not one layer fits, and dispatch_model would then compute on the CPU.
        return accelerate.cpu_offload(model, device)
    return accelerate.dispatch_model(model, places, main_device=device)
