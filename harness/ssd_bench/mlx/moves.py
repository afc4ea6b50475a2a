"""The caches of the requests in flight, and the moves between them that a batch generator makes."""

from typing import Any

import mlx.core as mx

from .caches import arrays_of, blank, counters_of, replace_arrays


class Batch:
    """One cache for each layer, with which the model is called."""

    def __init__(self, layers: list[Any], rows: int = 1, position: int = 0) -> None:
        self.layers, self.rows = layers, rows
        # The tokens that its longest row has been given.
        self.position = position

    @staticmethod
    def merged(singles: list["Batch"]) -> "Batch":
        by_layer = zip(*(it.layers for it in singles), strict=True)
        layers = [layers[0].merge(list(layers)) for layers in by_layer]
        return Batch(layers, len(singles), max(it.position for it in singles))

    def blank(self) -> "Batch":
        """Forgets how its arrays were made."""
        replace_arrays(self.layers, blank)
        mx.eval(counters_of(self.layers))
        return self

    def extract(self, row: int) -> "Batch":
        return Batch([layer.extract(row) for layer in self.layers], 1, self.position)


class Caches:
    def __init__(self, layers: list[Any]) -> None:
        self.prompting = Batch(layers)
        self.decoding = Batch([], rows=0)
        # Those of single requests that wait for a place in a batch.
        self.queued: list[Batch] = []
        # Those that a server has taken out of a batch, to reuse them.
        self.saved: list[Batch] = []

    def all(self) -> list[Any]:
        return [it.layers for it in (self.prompting, self.decoding, *self.queued, *self.saved)]

    def arrays(self) -> list[Any]:
        return arrays_of(self.all())

    def take_from_the_queue(self, rows: int) -> None:
        self.prompting, self.queued = Batch.merged(self.queued[:rows]), self.queued[rows:]

    def save_the_prompt(self) -> None:
        # A prompt of one token has not been fed yet.
        if self.prompting.rows and self.prompting.position:
            self.saved.append(self.prompting.extract(0))

    def finish_one(self) -> None:
        self.decoding.rows -= 1
        self.saved.append(self.decoding.extract(self.decoding.rows))
        for layer in self.decoding.layers:
            layer.filter(list(range(self.decoding.rows)))

    def leave_the_prompt_batch(self) -> None:
        for layer in self.prompting.layers:
            layer.filter(list(range(self.prompting.rows)))

    def join_those_decoding(self) -> None:
        joining, self.prompting = self.prompting, Batch([], rows=0)
        if not self.decoding.rows:
            self.decoding = joining
            return
        for layer, later in zip(self.decoding.layers, joining.layers, strict=True):
            layer.extend(later)
        self.decoding.rows += joining.rows
        self.decoding.position = max(self.decoding.position, joining.position)
