"""Greedy decoding of one sequence through `generate`, by each contender in the same budget."""

import dataclasses
import functools
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kingpost.bench.offload._cases import Case, Mixture, Workload
from kingpost.bench.offload._routing import ROUTERS, SKEWS, Routing
from kingpost.offload._models._budget import TooSmall

# Of the logits' norm. Kernels differ by some hundredths of it, and unrelated logits by 1.4 times.
_TOLERANCE = 0.1
# The prompt, a step, and two replays of its graph.
_CHECKED_STEPS = 4


@dataclasses.dataclass
class Result:
    contender: str
    routing: str
    milliseconds: float
    peak_bytes: int
    logits: Tensor
    link_share: float | None = None
    """Of the rate of a plain copy: over a step, or for experts while they run."""
    early_share: float | None = None
    """Of the missing experts' bytes, those that a right guess had read ahead."""
    error: float = 0.0
    """How far its logits are from Kingpost's."""

    @property
    def agrees(self) -> bool:
        return self.error <= _TOLERANCE


def _seconds(call: Callable[[], Any], device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    call()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def link_rate(device: torch.device) -> float:
    """Of copies from pinned memory, in bytes a second."""
    source = torch.zeros(256 << 20, dtype=torch.uint8, pin_memory=True)
    target = source.to(device)
    return len(source) / min(_seconds(lambda: target.copy_(source), device) for _ in range(5))


def _error(logits: Tensor, expected: Tensor) -> float:
    """Steps count up to the first after which the two go on from different tokens."""
    alike = (logits.argmax(-1) == expected.argmax(-1)).cumprod(0)
    steps = slice(int(alike.sum()) + 1)
    return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1))[steps].max())


def _kingposts(results: list[Result]) -> dict[str, Result]:
    """By routing: the results that all others are compared with."""
    return {each.routing: each for each in results if each.contender == "Kingpost"}


def _experts_of(model: Any) -> list[Any]:
    return [each.mlp.experts.experts for each in model.model.layers]


def _fetched_and_early(model: Any) -> Tensor:
    return torch.tensor([each.statistics()[2:] for each in _experts_of(model)]).sum(0)


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


class Comparison:
    """Of all contenders on one case and one workload. `options` are for Kingpost."""

    def __init__(self, case: Case, workload: Workload, link: float, **options: Any) -> None:
        self._case, self._workload, self._link, self._device = case, workload, link, case.device
        config = case.config
        tokens = workload.prompt_tokens + max(workload.steps + 1, _CHECKED_STEPS)
        # A dense model's step waits for the link, and not for Python.
        graphs = isinstance(case, Mixture) and workload.steps > 0
        self._options = {"max_tokens": tokens, "graphs": graphs, "verbose": False} | options
        # What does not shrink with the layers takes only its share of a smaller model's budget.
        cut = 1 - config.num_hidden_layers / case.shape.settings["num_hidden_layers"]
        self.budget = int(case.size * case.shape.budget + cut * self._least_budget())
        token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        self.peers_bytes = self.budget - tokens * token_bytes
        draw = torch.Generator().manual_seed(0)
        prompt = torch.randint(config.vocab_size, (1, workload.prompt_tokens), generator=draw)
        self._prompt = prompt.to(self._device)

    def _least_budget(self) -> int:
        try:
            self._case.kingpost(0, **self._options)
        except TooSmall as error:
            return error.least_bytes
        return 0

    def _generate(self, model: Any, count: int, **options: Any) -> Any:
        lengths = {"max_new_tokens": count, "min_new_tokens": count}
        return model.generate(self._prompt, do_sample=False, **lengths, **options)

    def _time(self, model: Any, steps: int) -> float:
        """A step is the difference of a long and a short `generate`."""
        short = _seconds(lambda: self._generate(model, 1), self._device)
        if not steps:
            return short
        return (_seconds(lambda: self._generate(model, 1 + steps), self._device) - short) / steps

    def _link_share(self, model: Any, routing: Routing, seconds: float) -> float:
        if not isinstance(self._case, Mixture):
            plan = model.offload_plan
            pairs = zip(plan.operations, plan.host_units, strict=True)
            read = sum(x.reads * host * x.unit_bytes * x.packing for x, host in pairs)
            return float(read / seconds / self._link)
        layers = _experts_of(model)
        tokens = 1 if self._workload.steps else self._workload.prompt_tokens
        x = torch.randn(tokens, layers[0].hidden, dtype=torch.bfloat16, device=self._device)
        weights = x.new_ones(tokens, model.config.num_experts_per_tok)

        steps = [routing.picks(tokens).unbind() for _ in range(self._workload.steps or 1)]

        def run() -> None:
            for step in steps:
                for layer, picks in zip(layers, step, strict=True):
                    layer(x, picks, weights)

        before = _fetched_and_early(model)
        seconds = _seconds(run, self._device)
        fetched, _ = _fetched_and_early(model) - before
        return float(fetched / seconds / self._link)

    def _early_share(self, model: Any) -> float:
        """In the steps alone."""
        counts = [_fetched_and_early(model)]
        for tokens in 1, 1 + self._workload.steps:
            self._generate(model, tokens)
            counts.append(_fetched_and_early(model))
        fetched, early = (counts[2] - counts[1]) - (counts[1] - counts[0])
        return float(early / fetched)

    def _prepare(self, make: Callable[[], Any]) -> tuple[Any, Routing]:
        if self._device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        model = make()
        return model, Routing(model, self._device)

    def _measure(self, name: str, model: Any, routing: Routing, *more: str) -> list[Result]:
        """On the drawn routings, and on `more`."""
        # Accelerate takes seconds a step, and has no cache to warm.
        is_slow = name == "Accelerate"
        steps = min(self._workload.steps, 3) if is_slow else self._workload.steps
        results = []
        for kind in [*SKEWS, *more] if isinstance(self._case, Mixture) else [""]:
            if kind:
                routing.start(kind)
            first = self._generate(
                model, _CHECKED_STEPS, output_logits=True, return_dict_in_generate=True
            )
            logits = torch.cat(first.logits).cpu()
            del first
            # The first run is to warm the caches.
            runs = 1 if is_slow else 1 + self._workload.repeats
            times = [self._time(model, steps) for _ in range(runs)]
            seconds = statistics.median(times[-self._workload.repeats :])
            peak = torch.cuda.max_memory_reserved() if self._device.type == "cuda" else 0
            results.append(Result(name, kind, seconds * 1e3, peak, logits))
            if name == "Kingpost" and kind != ROUTERS:
                results[-1].link_share = self._link_share(model, routing, seconds)
            if name == "Kingpost" and self._options["graphs"]:
                results[-1].early_share = self._early_share(model)
        return results

    def _measure_kingpost(self) -> tuple[list[Result], Any]:
        """Also returns its plan."""
        model, routing = self._prepare(lambda: self._case.kingpost(self.budget, **self._options))
        if not self._options["graphs"]:
            return self._measure("Kingpost", model, routing), model.offload_plan
        results = self._measure("Kingpost", model, routing, ROUTERS)
        for each in _experts_of(model):
            each.reads_ahead = False
        results += self._measure("Kingpost without guesses", model, routing, ROUTERS)
        model.generation_config.disable_compile = True
        results += self._measure("Kingpost without graphs", model, routing)
        return results, model.offload_plan

    def _run(self) -> list[Result]:
        """Kingpost's come first. A peer may fill all but the KV cache's room with weights."""
        results, plan = self._measure_kingpost()
        for name, peer in self._case.peers().items():
            make = functools.partial(peer, plan, self.peers_bytes)
            results += self._measure(name, *self._prepare(make))
        ours = _kingposts(results)
        for each in results:
            each.error = _error(each.logits, ours[each.routing].logits)
        return results

    def report(self) -> list[Result]:
        """Runs it, and prints a table."""
        case = self._case
        print(
            f"\n{case.shape.title}'s shape with {case.config.num_hidden_layers} layers, "
            f"{case.kind}: {case.size / 2**30:.2f} GiB in a budget of "
            f"{self.budget / 2**30:.2f} GiB; {self._workload.title}",
            flush=True,
        )
        results = self._run()
        ours = _kingposts(results)
        print(
            f"{'':26}{'routing':8}{'ms':>10}{'speed-up':>10}{'peak GiB':>10}{'link':>6}"
            f"{'early':>6}{'error':>8}"
        )
        for each in sorted(results, key=lambda each: each.routing):
            print(
                f"{each.contender:26}{each.routing:8}{each.milliseconds:10.2f}"
                f"{each.milliseconds / ours[each.routing].milliseconds:9.2f}x"
                f"{each.peak_bytes / 2**30:10.2f}{_percent(each.link_share):>6}"
                f"{_percent(each.early_share):>6}{each.error:8.3f}"
                f"{'' if each.agrees else '  OTHER LOGITS'}",
                flush=True,
            )
        return results
