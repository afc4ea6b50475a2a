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
from mlx_lm.generate import generate_step, maybe_quantize_kv_cache
from mlx_lm.models.cache import KVCache, make_prompt_cache

from ..ledger import LINE_HASHES, Answer, own_memory
from .caches import (
    NOT_QUANTIZED,
    arrays_of,
    blank,
    caches_in,
    counters_of,
    holds_keys,
    purposes_of,
    replace_arrays,
    signature,
)
from .moves import Batch, Caches
from .tracer import Recorder

DEFAULTS = {name: it.default for name, it in inspect.signature(generate_step).parameters.items()}
# The tokens by which a cache grows at a time.
GROWTH = KVCache().step


class Step(NamedTuple):
    # Of its graph, among all that have been sent.
    number: int
    leaves: Caches
    # What it gave the cache of each layer that holds keys, by that layer's place.
    updates: list[tuple[int, list[mx.array]]]
    unfused_steps: set[int]


# The name of a method of `Caches`, and its arguments.
Move = tuple[str, tuple[int, ...]]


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

    def answer(self, run: "Run", more_facts: dict[str, object]) -> Answer:
        is_idle = self.args.kv_bits and not any(hasattr(it, "bits") for it in run.batch.layers)
        device = "Metal" if self.recorder.on_metal else "CPU"
        facts = (
            self.facts
            | more_facts
            | {
                "unfused_steps": sorted(run.unfused_steps),
                "remarks": self.remarks() + [NOT_QUANTIZED] * bool(is_idle),
                "engine": {"name": "mlx-lm", "version": mlx_lm.__version__, "device": device},
                "weights_bytes": sum(weight.nbytes for weight in self.weights.values()),
                "largest_buffer_bytes": max(weight.nbytes for weight in self.weights.values()),
                "parameters": self.parameters,
                "line_hashes": LINE_HASHES,
                "vocabulary": self.vocabulary,
                "runtime_bytes": self.runtime_bytes,
            }
        )
        graphs, self.unsent_graphs = self.unsent_graphs, []
        return {"facts": facts, "graphs": graphs, "steps": run.steps, "kept_bytes": run.kept_bytes}


class Run:
    """One workload. Steps that cannot be its peak are passed over: only their cache is kept."""

    def __init__(self, runs: DryRuns) -> None:
        self.runs, self.args = runs, runs.args
        self.caches = Caches(make_prompt_cache(runs.model))
        self.steps: list[int] = []
        # The attribute of `caches` that the model is called with.
        self.stage = "prompting"
        # What is done to the caches as part of the next step.
        self.moves: list[Move] = []
        self.updates: list[tuple[int, list[mx.array]]] = []
        self.has_changed_a_state = self.is_history = False
        self.unfused_steps: set[int] = set()
        # What a server holds beside the caches that its steps touch.
        self.kept_bytes = 0
        self.step = self.args.step or DEFAULTS["prefill_step_size"]
        start = self.args.kv_start
        self.kv_start = DEFAULTS["quantized_kv_start"] if start is None else start

    @property
    def batch(self) -> Batch:
        return getattr(self.caches, self.stage)

    def move(self, name: str, *arguments: int) -> None:
        self.moves.append((name, arguments))

    def remember(self, tokens: int) -> None:
        """Fills the cache as earlier work did, which is no part of the trace."""
        self.is_history, steps = True, len(self.steps)
        # A turn ends with a single token, after which a sliding window is trimmed.
        self.prefill(tokens - 1)
        self.advance(1, 1, set(), needs_logits=True)
        self.is_history = False
        del self.steps[steps:]

    def decode_together(self, tokens: int) -> None:
        self.stage = "decoding"
        if self.moves and tokens:
            self.feed(1, needs_logits=True)
            tokens -= 1
        self.decode(tokens, ends_whole=True)

    def prefill(self, tokens: int) -> None:
        whole_steps, rest = divmod(tokens, self.step)
        # One of these makes the cache grow, which copies it.
        last = range(whole_steps - max(GROWTH // self.step, 1), whole_steps)
        self.advance(self.step, whole_steps, {0, 1, *last}, needs_logits=False)
        self.advance(rest, int(rest > 0), {0}, needs_logits=False)

    def room(self, most: int) -> int:
        """The tokens that the cache takes before it grows, up to `most`."""
        keys = arrays_of(list(filter(holds_keys, caches_in(self.batch.layers))))
        rooms = (it.shape[-2] - self.batch.position for it in keys)
        return min([most, *(room for room in rooms if room >= 0)])

    def decode(self, tokens: int, ends_whole: bool = False) -> None:
        """A cache is copied whenever it grows, so the last step at which it does is traced."""
        if not tokens:
            return
        room, end = self.room(tokens), self.batch.position + tokens
        last_growth = room + (tokens - 1 - room) // GROWTH * GROWTH
        traced = {last_growth} if room < tokens else set()
        # A quantized cache grows at other steps than the one that it was made from.
        self.advance(1, tokens, traced | ({tokens - 1} if self.args.kv_bits else set()), True)
        if ends_whole:
            self.pass_over(1, end - self.batch.position)

    def advance(self, size: int, steps: int, traced: set[int], needs_logits: bool) -> None:
        """Of `steps` of `size` tokens, traces those in `traced`, and the ones that quantize the
        cache. Unless they are history, it ends with the last of them."""
        if not steps:
            return
        if self.is_history:
            # The first steps show what the model gives its cache.
            traced = set(range(2 - len(self.steps)))
        if self.args.kv_bits:
            quantizing = (self.kv_start - self.batch.position - 1) // size
            traced = traced | {quantizing, quantizing + needs_logits}
        done = 0
        for index in sorted(it for it in traced if 0 <= it < steps):
            while self.has_changed_a_state and done < index:
                self.feed(size, needs_logits)
                done += 1
            self.pass_over(size, index - done)
            self.feed(size, needs_logits)
            done = index + 1
        while self.is_history and self.has_changed_a_state and done < steps:
            self.feed(size, needs_logits)
            done += 1
        if self.is_history:
            self.pass_over(size, steps - done)

    def pass_over(self, size: int, steps: int) -> None:
        """The cache is filled before it grows, as it is by single tokens. The last two steps are
        given one by one, so that a sliding window lets go of the rest."""
        if not steps:
            return
        layers, most = list(caches_in(self.batch.layers)), size * max(steps - 2, 0)
        filling, rows = self.room(most) if size == 1 else 0, self.batch.rows
        for tokens in filter(None, [filling, most - filling] + [size] * min(steps, 2)):
            for place, arrays in self.updates:
                shapes = (
                    ((rows, *it.shape[1:-2], tokens, it.shape[-1]), it.dtype) for it in arrays
                )
                layers[place].update_and_fetch(*(mx.zeros(*it) for it in shapes))
        replace_arrays(layers, blank)
        mx.eval(counters_of(layers))
        self.batch.position += size * steps

    def feed(self, tokens: int, needs_logits: bool = False) -> None:
        key = (signature(self.caches), tuple(self.moves), self.stage, tokens, needs_logits)
        known, states = self.runs.known_steps, self.state_shapes()
        if key not in known:
            known[key] = self.export(tokens, needs_logits)
        number, leaves, self.updates, unfused_steps = known[key]
        self.unfused_steps |= set() if self.is_history else unfused_steps
        self.steps.append(number)
        self.caches = copy.deepcopy(leaves)
        self.has_changed_a_state = bool(states) and not self.moves and self.state_shapes() != states
        self.moves.clear()

    def state_shapes(self) -> list[Any]:
        arrays = zip(arrays_of(self.batch.layers), purposes_of(self.batch.layers), strict=True)
        return [array.shape for array, purpose in arrays if purpose != "kv_cache"]

    def call_the_model(self, ids: mx.array, needs_logits: bool) -> None:
        """With what mlx-lm's generators evaluate after each call."""
        layers = self.batch.layers
        logits = self.runs.model(mx.broadcast_to(ids, (self.batch.rows, ids.size)), cache=layers)
        self.runs.vocabulary = logits.shape[-1]
        self.batch.position += ids.size
        if self.args.logits == "all":
            mx.eval(logits, [layer.state for layer in layers])
        logits = logits[:, -1, :] if needs_logits else None
        for layer in filter(holds_keys, caches_in(layers)):
            del layer.update_and_fetch
        maybe_quantize_kv_cache(layers, self.kv_start, DEFAULTS["kv_group_size"], self.args.kv_bits)
        if logits is None:
            mx.eval([layer.state for layer in layers])
        else:
            logits = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
            mx.eval(mx.argmax(logits, axis=-1), logits)

    def export(self, tokens: int, needs_logits: bool) -> Step:
        runs, caches = self.runs, self.caches
        cached, found_as = list(map(blank, caches.arrays())), purposes_of(caches.all())
        updates: list[tuple[int, list[mx.array]]] = []

        def noting(place: int, layer: Any) -> Callable[..., Any]:
            def noted(*arrays: mx.array) -> Any:
                updates.append((place, list(map(blank, arrays))))
                return type(layer).update_and_fetch(layer, *arrays)

            return noted

        def step(ids: mx.array, *arrays: mx.array) -> list[mx.array]:
            traced = iter(arrays)
            # A new object for each, by which the recorder sees when Python lets go of it.
            replace_arrays(caches.all(), lambda it: next(traced).astype(it.dtype))
            runs.model.update(tree_map(lambda _: next(traced), runs.tree_of_weights))
            for name, arguments in self.moves:
                getattr(caches, name)(*arguments)
            for place, layer in enumerate(caches_in(self.batch.layers)):
                if holds_keys(layer):
                    layer.update_and_fetch = noting(place, layer)
            self.call_the_model(ids, needs_logits)
            return caches.arrays()

        ids = mx.zeros((1, tokens), mx.int32)
        graph = runs.recorder.graph(step, [ids, *cached, *runs.weights.values()])
        replace_arrays(caches.all(), blank)
        mx.eval(counters_of(caches.all()))
        ends = {
            "cached": list(zip(graph.inputs[1:], found_as, strict=False)),
            "kept": list(zip(graph.outputs, purposes_of(caches.all()), strict=True)),
        }
        runs.unsent_graphs.append(graph._asdict() | ends)
        return Step(len(runs.known_steps), caches, updates, runs.recorder.unfused_steps)
