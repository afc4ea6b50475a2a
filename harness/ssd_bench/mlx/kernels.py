"""Which attention Metal computes in one kernel, without holding its scores.

The rules are read from MLX's `scaled_dot_product_attention.cpp`. Only those of 0.32.0 and earlier
are held against measured peaks. Heads of 512, which an M5 fuses in some cases, count as unfused.
"""

import re
from collections.abc import Callable
from typing import NamedTuple


class Attention(NamedTuple):
    # The sizes of a query's head and of a value's.
    heads: tuple[int, int]
    queries: int
    keys: int
    queries_to_a_key: int
    # With no array for a mask.
    is_causal: bool
    is_f32: bool
    # The chip's: 4 for any M4.
    generation: int


class Rule(NamedTuple):
    since: tuple[int, ...]
    heads: list[int | tuple[int, int]]
    holds: Callable[[Attention], bool]


def is_prefill(it: Attention) -> bool:
    return it.queries > 8


def is_decoding(it: Attention) -> bool:
    return it.queries <= 8 and it.queries * it.queries_to_a_key <= 32


def is_long_on_an_m5(it: Attention) -> bool:
    return it.generation >= 5 and it.is_causal and it.queries >= 1024 and not it.is_f32


def is_long_first_step(it: Attention) -> bool:
    return it.is_causal and it.queries == it.keys >= 2048 and not it.is_f32


RULES = [
    Rule((0,), [64, 80, 128], is_prefill),
    Rule((0,), [64, 96, 128, 256], is_decoding),
    Rule((0, 32, 1), [96], is_prefill),
    Rule((0, 32, 1), [(192, 128)], is_decoding),
    Rule((0, 32, 2), [72], is_prefill),
    Rule((0, 32, 2), [256], is_long_on_an_m5),
    Rule((0, 32, 3), [(96, 64)], is_prefill),
    Rule((0, 32, 3), [256], is_long_first_step),
]


def is_fused(attention: Attention, mlx_version: str) -> bool:
    version = tuple(map(int, re.findall(r"\d+", mlx_version)[:3]))
    query, value = attention.heads
    heads = query if query == value else attention.heads
    return any(version >= it.since and heads in it.heads and it.holds(attention) for it in RULES)
