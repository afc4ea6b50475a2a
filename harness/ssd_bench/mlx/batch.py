"""Concurrent requests, through the generator that mlx-lm's server uses."""

import copy
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchGenerator

from .caches import arrays_of, replace_arrays

# No request ends before the sample does.
ENDLESS = 2**30


class Batch:
    def __init__(self, model: Any, requests: int, options: dict[str, Any]) -> None:
        self.requests = requests
        self.generator = BatchGenerator(
            model, max_tokens=ENDLESS, completion_batch_size=requests, **options
        )
        # Those of the first request, for each of its tokens that has not been asked for.
        self.logits: list[mx.array] = []
        self.histories: list[Any] | None = None
        self.has_started = False

    def hold(self, cache: Any) -> None:
        """Gives each request a cache of its own, with what `cache` holds."""
        self.histories = [cache] + [copy.deepcopy(cache) for _ in range(self.requests - 1)]
        replace_arrays(self.histories[1:], lambda array: array * 1)
        mx.eval(arrays_of(self.histories))

    def keep_logits(self, _tokens: mx.array, logits: mx.array) -> mx.array:
        self.logits.append(logits)
        return logits

    def feed(self, ids: list[int]) -> mx.array:
        """The first call prefills every request with `ids`. Each later one decodes greedily."""
        waiting = set()
        if not self.has_started:
            processors = [[self.keep_logits]] + [[] for _ in range(self.requests - 1)]
            prompts = [list(ids) for _ in range(self.requests)]
            waiting = set(
                self.generator.insert(prompts, caches=self.histories, logits_processors=processors)
            )
            self.histories, self.has_started = None, True
        while waiting or not self.logits:
            prefilled, _ = self.generator.next()
            waiting -= {response.uid for response in prefilled if response.end_of_prompt}
        mx.synchronize(self.generator.stream)
        return self.logits.pop(0)[0]
