"""Dry runs of mlx-lm: its own steps, exported as graphs, with no weights loaded."""

import argparse
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm import utils
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import KVCache, make_prompt_cache

from ..ledger import LINE_HASHES, Answer, Workload, own_memory
from .tracer import Recorder

DEFAULT_STEP = inspect.signature(generate_step).parameters["prefill_step_size"].default
# The tokens by which a cache grows at a time.
GROWTH = KVCache().step
# A prompt of no more whole steps than this is traced in full.
FEW_STEPS = 4


def caches_in(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from caches_in(item)
    elif hasattr(value, "make_mask") or hasattr(value, "is_trimmable"):
        yield value
        yield from caches_in(list(vars(value).values()))


def replace_arrays(cache: Any, change: Callable[[mx.array], mx.array]) -> None:
    def changed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(changed, value))
        return change(value) if isinstance(value, mx.array) else value

    for layer in caches_in(cache):
        vars(layer).update({name: changed(value) for name, value in vars(layer).items()})


def arrays_of(cache: Any) -> list[mx.array]:
    arrays: list[mx.array] = []

    def note(array: mx.array) -> mx.array:
        arrays.append(array)
        return array

    replace_arrays(cache, note)
    return arrays


def purposes_of(cache: Any) -> list[str]:
    """One for each of its arrays. A cache of caches has none of its own."""
    layers = (layer for layer in caches_in(cache) if not hasattr(layer, "caches"))
    return [
        "kv_cache" if hasattr(layer, "update_and_fetch") else "recurrent_state"
        for layer in layers
        for _ in arrays_of(layer)
    ]


def blank(array: mx.array) -> mx.array:
    return mx.zeros(array.shape, array.dtype)


class DryRuns:
    def __init__(
        self,
        recorder: Recorder,
        model: Any,
        args: argparse.Namespace,
        remarks: Callable[[], list[str]],
    ) -> None:
        self.recorder, self.model, self.args, self.remarks = recorder, model, args, remarks
        self.weights = dict(tree_flatten(model.parameters()))
        self.parameters = utils.get_total_parameters(model)
        self.runtime_bytes = own_memory()
        recorder.follow_modules(model)

    def trace(self, workload: Workload) -> Answer:
        step, run = self.args.step or DEFAULT_STEP, Run(self)
        whole_steps, rest = divmod(workload.tokens - 1, step)
        if whole_steps > FEW_STEPS:
            run.feed(step)
            run.feed(step)
            whole_steps -= 2 + run.pass_over(step, whole_steps - 3)
        for size in [step] * whole_steps + [rest] * (rest > 0):
            run.feed(size)
        run.feed(1, needs_logits=True)
        if workload.generate > 1:
            # A long reply ends with a full cache, so that the last step is one that makes it grow.
            between = workload.generate - 2
            run.pass_over(min(between, GROWTH), -(-between // GROWTH))
            run.feed(1, needs_logits=True)
        device = "Metal" if self.recorder.on_metal else "CPU"
        facts = {
            "engine": {"name": "mlx-lm", "version": mlx_lm.__version__, "device": device},
            "weights_bytes": sum(weight.nbytes for weight in self.weights.values()),
            "largest_buffer_bytes": max(weight.nbytes for weight in self.weights.values()),
            "parameters": self.parameters,
            "line_hashes": LINE_HASHES,
            "remarks": self.remarks(),
            "vocabulary": run.vocabulary,
            "runtime_bytes": self.runtime_bytes,
        }
        return {"facts": facts, "steps": run.steps}


class Run:
    """One prompt, step by step."""

    def __init__(self, runs: DryRuns) -> None:
        self.runs, self.cache, self.vocabulary = runs, make_prompt_cache(runs.model), 0
        self.steps: list[dict[str, object]] = []
        # What the last step gave each layer's cache, and whether it changed any other's shapes.
        self.updates: list[tuple[Any, list[mx.array]]] = []
        self.has_changed_a_state = False

    def feed(self, tokens: int, needs_logits: bool = False) -> None:
        model, weights = self.runs.model, self.runs.weights
        cached, states = [blank(array) for array in arrays_of(self.cache)], self.state_shapes()

        def step(ids: mx.array, *arrays: mx.array) -> list[mx.array]:
            traced = iter(arrays)
            replace_arrays(self.cache, lambda _: next(traced))
            model.update(tree_unflatten([(name, next(traced)) for name in weights]))
            logits = model(ids, cache=self.cache)
            self.vocabulary = logits.shape[-1]
            return arrays_of(self.cache) + [logits] * (
                needs_logits or self.runs.args.logits == "all"
            )

        self.updates.clear()
        layers = [layer for layer in caches_in(self.cache) if hasattr(layer, "update_and_fetch")]
        for layer in layers:
            layer.update_and_fetch = self.noting(layer)
        graph = self.runs.recorder.graph(
            step, [mx.zeros((1, tokens), mx.int32), *cached, *weights.values()]
        )
        for layer in layers:
            del layer.update_and_fetch
        replace_arrays(self.cache, blank)
        self.has_changed_a_state = bool(cached) and self.state_shapes() != states
        purposes = purposes_of(self.cache)
        self.steps.append(
            graph._asdict()
            | {
                "cached": graph.inputs[1 : 1 + len(cached)],
                "kept": list(zip(graph.outputs, purposes, strict=False)),
                "results": graph.outputs[len(purposes) :],
            }
        )

    def noting(self, layer: Any) -> Callable[..., Any]:
        def noted(*arrays: mx.array) -> Any:
            self.updates.append((layer, list(arrays)))
            return type(layer).update_and_fetch(layer, *arrays)

        return noted

    def state_shapes(self) -> list[Any]:
        arrays = zip(arrays_of(self.cache), purposes_of(self.cache), strict=True)
        return [array.shape for array, purpose in arrays if purpose != "kv_cache"]

    def pass_over(self, tokens: int, times: int) -> int:
        """Gives the cache alone what `times` steps of `tokens` would, if that is all that they
        change. Returns how many it passed over."""
        if self.has_changed_a_state:
            return 0
        for _ in range(times):
            for layer, arrays in self.updates:
                layer.update_and_fetch(
                    *(mx.zeros((*it.shape[:-2], tokens, it.shape[-1]), it.dtype) for it in arrays)
                )
            replace_arrays(self.cache, blank)
        return times
