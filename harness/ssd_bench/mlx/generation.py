"""The entry points of mlx-lm: `generate_step`, its saved caches and `BatchGenerator`."""

import tempfile
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.cache import load_prompt_cache, make_prompt_cache, save_prompt_cache

from ..generation import Reply, Request


def restored_cache(model: Any, ids: list[int], options: dict[str, int]) -> Any:
    cache = make_prompt_cache(model)
    list(generate_step(mx.array(ids), model, max_tokens=0, prompt_cache=cache, **options))
    with tempfile.TemporaryDirectory() as folder:
        save_prompt_cache(f"{folder}/cache.safetensors", cache)
        cache = load_prompt_cache(f"{folder}/cache.safetensors")
        mx.eval([layer.state for layer in cache])
    return cache


def answer(model: Any, request: Request, step: int | None) -> list[Reply]:
    options = {"prefill_step_size": size} if (size := request.step or step) else {}
    saved, prompts = request.saved, [it[request.saved :] for it in request.prompts]
    caches = [restored_cache(model, it[:saved], options) for it in request.prompts if saved]
    if len(prompts) == 1:
        options |= {"max_tokens": request.replies[0]}
        cache = caches[0] if saved else None
        steps = generate_step(mx.array(prompts[0]), model, prompt_cache=cache, **options)
        return [[(int(token), values.tolist()) for token, values in steps]]

    generator = BatchGenerator(model, **options)
    replies: dict[int, Reply] = {
        uid: [] for uid in generator.insert(prompts, request.replies, caches=caches or None)
    }
    while responses := generator.next_generated():
        for response in responses:
            replies[response.uid].append((int(response.token), response.logprobs.tolist()))
    generator.close()
    return list(replies.values())
