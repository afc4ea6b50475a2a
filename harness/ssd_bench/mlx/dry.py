"""Dry runs of mlx-lm: its own steps, exported as graphs, with no weights loaded."""

import argparse
import copy
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten, tree_map
from mlx_lm import utils
from mlx_lm.generate import BatchGenerator, generate_step, maybe_quantize_kv_cache
from mlx_lm.models.cache import KVCache, make_prompt_cache

from ..ledger import LINE_HASHES, Answer, Workload, own_memory
from .caches import (
    NOT_QUANTIZED,
    arrays_of,
    blank,
    caches_in,
    holds_keys,
    purposes_of,
    replace_arrays,
    signature,
)
from .tracer import Recorder

DEFAULTS = {name: it.default for name, it in inspect.signature(generate_step).parameters.items()}
PREFILLED_TOGETHER = inspect.signature(BatchGenerator).parameters["prefill_batch_size"].default
# The tokens by which a cache grows at a time.
GROWTH = KVCache().step
# A step of this many tokens holds more than one of a single token, unless that grows the cache.
LONG_STEP = 256


class Caches:
    """Those of all requests in flight, and the moves between them that a batch generator makes."""

    def __init__(self, active: list[Any]) -> None:
        # The one that the model is called with.
        self.active = active
        self.decoding: list[Any] = []
        self.queued: list[list[Any]] = []
        self.rows = 1

    def all(self) -> list[Any]:
        return [self.active, self.decoding, self.queued]

    def take_from_the_queue(self) -> None:
        taken, self.queued = self.queued[:PREFILLED_TOGETHER], self.queued[PREFILLED_TOGETHER:]
        self.decoding, self.rows = self.active, len(taken)
        self.active = [layers[0].merge(list(layers)) for layers in zip(*taken, strict=True)]

    def leave_the_prompt_batch(self) -> None:
        for layer in self.active:
            layer.filter(list(range(self.rows)))

    def join_those_decoding(self) -> None:
        for layer, later in zip(self.decoding, self.active, strict=True):
            layer.extend(later)
        self.active, self.decoding = self.decoding, []
        self.rows = arrays_of(self.active)[0].shape[0]


class Step(NamedTuple):
    # Of its graph, among all that have been sent.
    number: int
    leaves: Caches
    # What it gave the cache of each layer that holds keys, by that layer's place.
    updates: list[tuple[int, list[mx.array]]]


class DryRuns:
    def __init__(
        self,
        recorder: Recorder,
        model: Any,
        args: argparse.Namespace,
        facts: dict[str, object],
        remarks: Callable[[], list[str]],
    ) -> None:
        self.recorder, self.model, self.args, self.facts = recorder, model, args, facts
        self.remarks = remarks
        self.tree_of_weights = model.parameters()
        self.weights = dict(tree_flatten(self.tree_of_weights))
        self.parameters = utils.get_total_parameters(model)
        self.runtime_bytes = own_memory()
        self.vocabulary = 0
        # Workloads of other lengths share most of their steps.
        self.known_steps: dict[Hashable, Step] = {}
        self.unsent_graphs: list[dict[str, object]] = []
        recorder.follow_modules(model)

    def trace(self, workload: Workload) -> Answer:
        run = Run(self)
        run.answer(workload)
        is_idle = self.args.kv_bits and not any(hasattr(it, "bits") for it in run.caches.active)
        device = "Metal" if self.recorder.on_metal else "CPU"
        facts = self.facts | {
            "remarks": self.remarks() + [NOT_QUANTIZED] * bool(is_idle),
            "engine": {"name": "mlx-lm", "version": mlx_lm.__version__, "device": device},
            "weights_bytes": sum(weight.nbytes for weight in self.weights.values()),
            "largest_buffer_bytes": max(weight.nbytes for weight in self.weights.values()),
            "parameters": self.parameters,
            "line_hashes": LINE_HASHES,
            "vocabulary": self.vocabulary,
            "runtime_bytes": self.runtime_bytes,
        }
        graphs, self.unsent_graphs = self.unsent_graphs, []
        return {"facts": facts, "graphs": graphs, "steps": run.steps}


class Run:
    """One workload. Steps that cannot be its peak are passed over: only their cache is kept."""

    def __init__(self, runs: DryRuns) -> None:
        self.runs, self.args = runs, runs.args
        self.caches = Caches(make_prompt_cache(runs.model))
        self.steps: list[int] = []
        # The tokens that the active cache has been given.
        self.position = 0
        # What is done to the caches as part of the next step.
        self.moves: list[Callable[[Caches], None]] = []
        self.updates: list[tuple[int, list[mx.array]]] = []
        self.has_changed_a_state = False
        self.step = self.args.step or DEFAULTS["prefill_step_size"]
        start = self.args.kv_start
        self.kv_start = DEFAULTS["quantized_kv_start"] if start is None else start

    def answer(self, workload: Workload) -> None:
        self.prefill(workload.cached)
        # That was an earlier turn's work.
        self.steps.clear()
        if workload.concurrency > 1:
            self.prefill_in_batches(workload)
            return self.decode(workload.generate - 1)
        self.prefill(workload.tokens - 1)
        if min(workload.tokens, self.step) >= LONG_STEP and not self.args.kv_bits:
            return self.decode(workload.generate)
        self.feed(1, needs_logits=True)
        return self.decode(workload.generate - 1)

    def prefill_in_batches(self, workload: Workload) -> None:
        history, self.caches.active = self.caches.active, []
        self.caches.queued = [copy.deepcopy(history) for _ in range(workload.concurrency)]
        while self.caches.queued:
            self.position = workload.cached
            self.moves.append(Caches.take_from_the_queue)
            self.prefill(workload.tokens - 1)
            self.moves.append(Caches.leave_the_prompt_batch)
            self.feed(1, needs_logits=True)
            if self.caches.decoding:
                self.moves.append(Caches.join_those_decoding)
                self.feed(1, needs_logits=True)

    def prefill(self, tokens: int) -> None:
        whole_steps, rest = divmod(tokens, self.step)
        # One of these makes the cache grow, which copies it.
        last = range(whole_steps - max(GROWTH // self.step, 1), whole_steps)
        self.advance(self.step, whole_steps, {0, 1, *last}, needs_logits=False)
        if rest:
            self.feed(rest)

    def room(self, most: int) -> int:
        """The tokens that the cache takes before it grows, up to `most`."""
        keys = arrays_of(list(filter(holds_keys, caches_in(self.caches.active))))
        rooms = (it.shape[-2] - self.position for it in keys)
        return min([most, *(room for room in rooms if room >= 0)])

    def decode(self, tokens: int) -> None:
        """A cache is copied whenever it grows, so the last step at which it does is traced."""
        room = self.room(tokens)
        last_growth = room + (tokens - 1 - room) // GROWTH * GROWTH
        traced = {last_growth} if room < tokens else set()
        # A quantized cache grows at other steps than the one that it was made from.
        self.advance(1, tokens, traced | ({tokens - 1} if self.args.kv_bits else set()), True)

    def advance(self, size: int, steps: int, traced: set[int], needs_logits: bool) -> None:
        """Of `steps` of `size` tokens, traces those in `traced`, and the one that quantizes the
        cache. It ends with the last of them."""
        if self.args.kv_bits:
            traced = traced | {(self.kv_start - self.position - 1) // size}
        done = 0
        for index in sorted(it for it in traced if 0 <= it < steps):
            while self.has_changed_a_state and done < index:
                self.feed(size, needs_logits)
                done += 1
            self.pass_over(size, index - done)
            self.feed(size, needs_logits)
            done = index + 1

    def pass_over(self, size: int, steps: int) -> None:
        """The cache is filled before it grows, as it is by single tokens. The last two steps are
        given one by one, so that a sliding window lets go of the rest."""
        layers, most = list(caches_in(self.caches.active)), size * max(steps - 2, 0)
        filling = self.room(most) if size == 1 else 0
        for tokens in filter(None, [filling, most - filling] + [size] * min(steps, 2)):
            for place, arrays in self.updates:
                layers[place].update_and_fetch(
                    *(mx.zeros((*it.shape[:-2], tokens, it.shape[-1]), it.dtype) for it in arrays)
                )
        replace_arrays(layers, blank)
        self.position += size * steps

    def feed(self, tokens: int, needs_logits: bool = False) -> None:
        key = (signature(self.caches), tuple(self.moves), tokens, needs_logits)
        known, states = self.runs.known_steps, self.state_shapes()
        if key not in known:
            known[key] = self.export(tokens, needs_logits or self.args.logits == "all")
        number, leaves, self.updates = known[key]
        self.steps.append(number)
        self.caches, self.position = copy.deepcopy(leaves), self.position + tokens
        self.has_changed_a_state = bool(states) and not self.moves and self.state_shapes() != states
        self.moves.clear()

    def state_shapes(self) -> list[Any]:
        arrays = zip(arrays_of(self.caches.active), purposes_of(self.caches.active), strict=True)
        return [array.shape for array, purpose in arrays if purpose != "kv_cache"]

    def export(self, tokens: int, needs_logits: bool) -> Step:
        model, weights, caches = self.runs.model, self.runs.weights, self.caches
        cached, found_as = list(map(blank, arrays_of(caches.all()))), purposes_of(caches.all())
        updates: list[tuple[int, list[mx.array]]] = []

        def noting(place: int, layer: Any) -> Callable[..., Any]:
            def noted(*arrays: mx.array) -> Any:
                updates.append((place, list(map(blank, arrays))))
                return type(layer).update_and_fetch(layer, *arrays)

            return noted

        def step(ids: mx.array, *arrays: mx.array) -> list[mx.array]:
            traced = iter(arrays)
            replace_arrays(caches.all(), lambda _: next(traced))
            model.update(tree_map(lambda _: next(traced), self.runs.tree_of_weights))
            for move in self.moves:
                move(caches)
            layers = [it for it in enumerate(caches_in(caches.active)) if holds_keys(it[1])]
            for place, layer in layers:
                layer.update_and_fetch = noting(place, layer)
            logits = model(mx.broadcast_to(ids, (caches.rows, tokens)), cache=caches.active)
            for _, layer in layers:
                del layer.update_and_fetch
            maybe_quantize_kv_cache(
                caches.active, self.kv_start, DEFAULTS["kv_group_size"], self.args.kv_bits
            )
            self.runs.vocabulary = logits.shape[-1]
            return arrays_of(caches.all()) + [logits] * needs_logits

        graph = self.runs.recorder.graph(
            step, [mx.zeros((1, tokens), mx.int32), *cached, *weights.values()]
        )
        replace_arrays(caches.all(), blank)
        left_as = purposes_of(caches.all())
        ends = {
            "cached": list(zip(graph.inputs[1:], found_as, strict=False)),
            "kept": list(zip(graph.outputs, left_as, strict=False)),
            "results": graph.outputs[len(left_as) :],
        }
        self.runs.unsent_graphs.append(graph._asdict() | ends)
        return Step(len(self.runs.known_steps), caches, updates)
