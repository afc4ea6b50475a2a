"""The order of the steps in which mlx-lm answers one request, a batch, or a server's clients."""

import copy
import inspect

from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import can_trim_prompt_cache

from ..ledger import Answer, Workload
from .caches import arrays_of
from .dry import DryRuns, Run
from .moves import Batch

PREFILLED_TOGETHER = inspect.signature(BatchGenerator).parameters["prefill_batch_size"].default
# A step of this many tokens holds more than one of a single token, unless that grows the cache.
LONG_STEP = 256


def trace(runs: DryRuns, workload: Workload) -> Answer:
    """A `generate` of 0 asks for the prefill alone."""
    run = Run(runs)
    if workload.cached:
        run.remember(workload.cached)
    if runs.args.server:
        return runs.answer(run, as_a_server(run, workload))
    (in_a_batch if workload.concurrency > 1 else alone)(run, workload)
    return runs.answer(run, {})


def alone(run: Run, workload: Workload) -> None:
    run.prefill(workload.tokens - 1)
    # mlx-lm computes one token ahead of the one that it returns.
    steps = workload.generate + bool(workload.generate)
    if min(workload.tokens, run.step) < LONG_STEP or run.args.kv_bits or not run.steps:
        run.feed(1, needs_logits=True)
        steps = workload.generate
    run.decode(steps)


def join(run: Run) -> None:
    """The requests that have been prefilled get their first token, and join those that decode."""
    run.stage = "prompting"
    run.move("leave_the_prompt_batch")
    run.feed(1, needs_logits=True)
    run.move("join_those_decoding")


def prefill_from_the_queue(run: Run, rows: int, tokens: int) -> None:
    run.move("take_from_the_queue", rows)
    run.stage = "prompting"
    run.prefill(tokens - 1)


def in_a_batch(run: Run, workload: Workload) -> None:
    """At each turn of `BatchGenerator`, the earlier groups decode one token, and the next group
    prefills one step."""
    history, run.caches.prompting = run.caches.prompting, Batch([], rows=0)
    run.caches.queued = [copy.deepcopy(history) for _ in range(workload.concurrency)]
    turns, decoded = -(-(workload.tokens - 1) // run.step), 0
    for first in range(0, workload.concurrency, PREFILLED_TOGETHER):
        if first:
            run.decode_together(turns)
        prefill_from_the_queue(run, PREFILLED_TOGETHER, workload.tokens)
        if first and turns:
            run.decode_together(1)
        decoded += turns + 1 if first else 0
        join(run)
    run.decode_together(max(workload.generate - decoded, 1))


def as_a_server(run: Run, workload: Workload) -> dict[str, object]:
    """`mlx_lm.server`, with one prompt at a time. A request arrives while all the others are at the
    ends of their replies. It joins them, and then one leaves. Returns facts for the trace."""
    clients, whole = workload.concurrency, Run(run.runs)
    whole.remember(workload.cached + workload.tokens + workload.generate)
    if not all(hasattr(layer, "merge") for layer in whole.batch.layers):
        raise SystemExit("mlx-lm cannot batch this model's cache: drop --concurrency")
    history, run.caches.prompting = run.caches.prompting, Batch([], rows=0)
    run.caches.queued = [history]
    if clients > 1:
        run.caches.decoding = Batch.merged([whole.batch] * (clients - 1)).blank()
    prefill_from_the_queue(run, 1, workload.tokens)
    if workload.generate:
        run.move("save_the_prompt")
        join(run)
        run.decode_together(workload.generate)
        if clients > 1:
            run.move("finish_one")
            run.decode_together(1)

    # A cache that cannot be trimmed is reused only from a prompt's end, which takes an entry too.
    entries = clients * (1 if can_trim_prompt_cache(whole.batch.layers) else 2)
    kept = entries if run.args.server == "keep" else 0
    # An entry is a lazy slice, which pins its whole batch until its conversation goes on. As
    # clients pause one after another, they pin batches of 1, 2, 3 ... rows, of which two are in the
    # trace. So is the arriving request's own entry. Conversations that never go on can each pin a
    # full batch.
    usual = kept - 1 + (clients - 1) * (clients - 2) // 2 if kept else 0
    most = max(kept * clients, usual + 1 + bool(kept))
    one = sum(array.nbytes for array in arrays_of(whole.batch.layers))
    run.kept_bytes = usual * one
    return {"kept_caches": kept, "margin_bytes": (most - usual) * one}
