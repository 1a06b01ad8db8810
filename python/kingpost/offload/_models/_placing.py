"""Puts each of a model's tensors in its place, one part at a time."""

import contextlib
import dataclasses
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from kingpost._progress import Progress
from kingpost.offload._layers import check_unmoved, convert, mix_in
from kingpost.offload._memory import HostBudget, resolve_device
from kingpost.offload._models._budget import Budget, check_free, use_expandable_segments
from kingpost.offload._models._cache import Share
from kingpost.offload._models._expert_adapters import expect_adapters
from kingpost.offload._models._graphs import check_capturable, decode_in_graphs
from kingpost.offload._models._lengths import hold_to_share
from kingpost.offload._models._override import override
from kingpost.offload._models._parts import ExpertsPart, Held, MatrixPart, Part, Site
from kingpost.offload._models._source import Source
from kingpost.offload._models._stacks import OverExperts
from kingpost.offload._models._survey import outermost_models, survey
from kingpost.offload._options import Options
from kingpost.offload._parameter import release, take_over
from kingpost.offload._planner import Plan
from kingpost.offload._rates import measure_rates
from kingpost.offload._read_ahead import read_ahead
from kingpost.offload._state_dict import guard_loading
from kingpost.offload._stores import Store, Transposed
from kingpost.offload._tensor import WeightTensor
from kingpost.offload._weight import Weight

# Where each tensor has gone: to a store, or whole to the GPU.
_Places = dict[Held, Store | Tensor]


class _Arena:
    """One allocation on the GPU for all matrices, so that no page is left part used."""

    def __init__(self, parts: list[Part], chosen: Plan, device: torch.device) -> None:
        pairs = zip(parts, chosen.host_units, strict=True)
        total = sum(
            (part.operation.units - host) * part.operation.unit_bytes
            for part, host in pairs
            if isinstance(part, MatrixPart)
        )
        self._rest = torch.empty(total, dtype=torch.uint8, device=device)

    def take(self, count: int) -> Tensor:
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken


def _move(held: Held, device: torch.device) -> Tensor:
    moved = held.source.tensor().to(device)
    held.source.close()
    return moved


def _build(
    parts: list[Part], resident: list[Held], chosen: Plan, site: Site, *, verbose: bool
) -> tuple[_Places, Plan]:
    """Returns the plan with the packing that was reached. If it raises, the model is as it was."""
    places: _Places = {}
    reached = list(chosen.operations)
    sizes = [sum(each.tensor.nbytes for each in part.helds) for part in parts]
    with contextlib.ExitStack() as undo, Progress(sum(sizes), visible=verbose) as bar:
        try:
            # A part is in memory twice for a moment, so the large ones go while there is most room.
            for index in sorted(range(len(parts)), key=lambda index: -sizes[index]):
                part, host = parts[index], chosen.host_units[index]
                bar.show(bar.n, f"placing {part.operation.name}")
                stores, host_bytes = part.build(host, site)
                for held in part.helds:
                    held.source.close()
                    places[held] = stores[held] if stores else _move(held, site.device)
                    for parameter in held.parameters() if stores and held.is_loaded else ():
                        undo.callback(release(parameter, stores[held]))
                units = part.operation.host_units_held(host)
                packing = host_bytes / (units * part.operation.unit_bytes) if units else 1
                reached[index] = dataclasses.replace(part.operation, packing=packing)
                bar.n += sizes[index]
            bar.show(bar.n, "placing the small tensors")
            places |= {held: _move(held, site.device) for held in resident}
        except BaseException:
            # Each store is then freed as soon as its tensor is back.
            places.clear()
            raise
        undo.pop_all()
    return places, dataclasses.replace(chosen, operations=tuple(reached))


def _hand_over(model: nn.Module, parts: list[Part], places: _Places) -> None:
    for part in parts:
        if isinstance(part, ExpertsPart):
            user = part.helds[0].users[0]
            mix_in(user.module, OverExperts)
            block, child = user.block_in(model)
            expect_adapters(block, child)
            # A kernel from the hub in its place would read the experts' parameters itself.
            if hasattr(block, "kernel_layer_name"):
                vars(block).pop("forward", None)
    for held, place in places.items():
        if isinstance(place, Tensor):
            for tensor in held.parameters():
                tensor.requires_grad_(False).data = place
            continue
        parameter = take_over(held.parameters(), place)
        for _, module, attribute in held.users:
            convert(module, attribute, place, parameter)


def _apply_if_unmoved(model: nn.Module, fn: Any, recurse: bool = True) -> Any:
    """Refuses before the first module has been converted."""
    offloaded = (each for each in model.parameters() if isinstance(each, WeightTensor))
    for dtype, device in {(each.dtype, each.device) for each in offloaded}:
        check_unmoved(fn, dtype, device)
    return type(model)._apply(model, fn, recurse)


def _refuse_copy(*_: Any) -> NoReturn:
    raise TypeError(
        "an offloaded model cannot be copied or pickled: "
        "save its state_dict(), or copy it before offload.apply"
    )


def _prepare_to_run(model: Any, parts: list[Part], places: _Places, share: Share) -> None:
    """`model` is one of transformers'."""
    own = set(model.modules())
    helds = (part.helds[0] for part in parts if part.operation.reads)
    read = (places[each] for each in helds if each.users[0].module in own)
    stores = (each.weight if isinstance(each, Transposed) else each for each in read)
    if weights := [each for each in stores if isinstance(each, Weight) and each.host_rows]:
        read_ahead(model, weights)
    if model.can_generate():
        hold_to_share(model, share)
    override(model, "_apply", _apply_if_unmoved)
    vars(model).update(__deepcopy__=_refuse_copy, __reduce_ex__=_refuse_copy)


def place(model: nn.Module, sources: Mapping[Tensor, Source], options: Options) -> None:
    """A tensor that has no source holds its own values."""
    models = outermost_models(model)
    if not models:
        raise TypeError(
            f"model must be or hold a model of transformers, not {type(model).__name__}"
        )
    if any(getattr(each, "hf_quantizer", None) is not None for each in models):
        raise ValueError(
            "this model's quantised layers belong to another library: "
            "give its checkpoint to offload.load"
        )
    for each in models if options.graphs else ():
        check_capturable(each)
    parts, resident = survey(model, sources, options)
    budget = Budget(models, parts, resident, options)
    device, rates = resolve_device(options.device), options.rates
    if rates is None:
        rates = measure_rates(device, gpu_bytes=min(256 << 20, options.gpu_bytes // 2))
        torch.cuda.empty_cache()
    chosen = budget.divide(rates)
    check_free(device, chosen.gpu_bytes)
    host = HostBudget(options.host_bytes)
    least = sum(
        x.least_host_bytes(units) for x, units in zip(parts, chosen.host_units, strict=True)
    )
    # A model that is in memory makes room as it goes, so only the limit can refuse it now.
    if sources or (host.limit is not None and least > host.limit):
        host.check(least)
    site = Site(device, options.pack, host, _Arena(parts, chosen, device).take)
    places, chosen = _build(parts, resident, chosen, site, verbose=options.verbose)

    # Nothing from here on can fail.
    _hand_over(model, parts, places)
    guard_loading(model)
    if device.type == "cuda":
        use_expandable_segments()
    share = Share(options.max_tokens, options.max_batch, host)
    for each in models:
        _prepare_to_run(each, parts, places, share)
        if options.graphs:
            decode_in_graphs(each, share)
    for each in model, *models:
        vars(each)["offload_plan"] = chosen
    if options.verbose:
        print(chosen, file=sys.stderr)
