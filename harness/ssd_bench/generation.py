"""Answering the requests of `verify`, one line for each."""

import functools
import heapq
import json
import math
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .ledger import send, to_the_driver

RANKED_TOKENS = 512
# For each token of a reply, its id and the log-probabilities of the whole vocabulary.
Reply = list[tuple[int, list[float]]]


@dataclass
class Request:
    """`src/engines/generation.rs` describes the fields."""

    prompts: list[list[int]]
    replies: list[int]
    step: int | None
    saved: int


def ranked(token: int, values: list[float]) -> dict[str, object]:
    ids = heapq.nlargest(RANKED_TOKENS, range(len(values)), key=values.__getitem__)
    pairs = [(it, values[it] if math.isfinite(values[it]) else None) for it in ids]
    return {"token": token, "log_probabilities": pairs}


def is_a_refusal(error: BaseException) -> bool:
    """An engine refuses with a `raise` of its own."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    return (last.line or "").startswith(("raise ", "assert "))


def serve(load: Callable[[Path], Any], answer: Callable[[Any, Request], list[Reply]]) -> None:
    to_the_driver()
    sys.stdin.readline()
    send({})
    loaded = functools.lru_cache(maxsize=1)(load)
    for line in sys.stdin:
        (folder, request), model = json.loads(line), None
        try:
            model = loaded(Path(folder))
            replies = answer(model, Request(**request))
            send({"replies": [[ranked(*step) for step in reply] for reply in replies]})
        except (Exception, SystemExit) as error:  # noqa: BLE001 (a model may raise anything)
            cause = next(iter(str(error).strip().splitlines()), "")
            kind = "refusal" if model is None or is_a_refusal(error) else "error"
            send({kind: f"{type(error).__name__}: {cause}".removeprefix("SystemExit: ")})
