"""The caches of the requests in flight, and the moves between them that a batch generator makes."""

from typing import Any

from .caches import arrays_of


class Batch:
    """One cache for each layer, with which the model is called."""

    def __init__(self, layers: list[Any], rows: int = 1, position: int = 0) -> None:
        self.layers, self.rows = layers, rows
        # The tokens that its longest row has been given.
        self.position = position


class Caches:
    def __init__(self, layers: list[Any]) -> None:
        self.prompting = Batch(layers)
        self.decoding = Batch([], rows=0)
        # Those of single requests that wait for a place in a batch.
        self.queued: list[Batch] = []

    def all(self) -> list[Any]:
        return [it.layers for it in (self.prompting, self.decoding, *self.queued)]

    def arrays(self) -> list[Any]:
        return arrays_of(self.all())

    def take_from_the_queue(self, rows: int) -> None:
        taken, self.queued = self.queued[:rows], self.queued[rows:]
        by_layer = zip(*(it.layers for it in taken), strict=True)
        layers = [layers[0].merge(list(layers)) for layers in by_layer]
        self.prompting = Batch(layers, len(taken), max(it.position for it in taken))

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
