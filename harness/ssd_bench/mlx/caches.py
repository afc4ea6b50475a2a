"""The arrays inside mlx-lm's caches, of whatever class."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import mlx.core as mx

NOT_QUANTIZED = "`kv_bits` does nothing to a cache that is shorter than `kv_start`, or has no keys"


def caches_in(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from caches_in(item)
    elif hasattr(value, "make_mask") or hasattr(value, "is_trimmable"):
        yield value
        yield from caches_in(list(vars(value).values()))


def holds_keys(layer: Any) -> bool:
    return hasattr(layer, "update_and_fetch")


def changed(value: Any, change: Callable[[mx.array], mx.array]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(changed(item, change) for item in value)
    return change(value) if isinstance(value, mx.array) and value.ndim > 1 else value


def replace_arrays(cache: Any, change: Callable[[mx.array], mx.array]) -> None:
    """A batch's lengths and paddings are left as they are, since its code reads their values."""
    for layer in caches_in(cache):
        vars(layer).update({name: changed(value, change) for name, value in vars(layer).items()})


def arrays_of(cache: Any) -> list[mx.array]:
    arrays: list[mx.array] = []

    def note(array: mx.array) -> mx.array:
        arrays.append(array)
        return array

    replace_arrays(cache, note)
    return arrays


def counters_of(cache: Any) -> list[mx.array]:
    """A batch's lengths and paddings."""
    values = (value for layer in caches_in(cache) for value in vars(layer).values())
    return [it for it in values if isinstance(it, mx.array) and it.ndim <= 1]


def purposes_of(cache: Any) -> list[str]:
    """One for each of its arrays. A cache of caches has none of its own."""
    layers = (layer for layer in caches_in(cache) if not hasattr(layer, "caches"))
    return [
        "kv_cache" if holds_keys(layer) else "recurrent_state"
        for layer in layers
        for _ in arrays_of(layer)
    ]


def blank(array: mx.array) -> mx.array:
    return mx.zeros(array.shape, array.dtype)


def signature(value: Any) -> Hashable:
    """Equal for two caches on which a step builds the same graph."""
    if isinstance(value, mx.array):
        return value.shape, str(value.dtype)
    if isinstance(value, list | tuple):
        return tuple(map(signature, value))
    if hasattr(value, "__dict__"):
        return type(value).__name__, signature(list(vars(value).values()))
    return repr(value)
