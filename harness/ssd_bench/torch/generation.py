"""The entry point of transformers: `generate`, in steps, from a copied cache or left-padded."""

import copy
import inspect
from typing import Any

import torch
import transformers

from ..generation import Reply, Request


def generate(
    model: Any, prompts: list[list[int]], tokens: int, step: int | None, **cache: Any
) -> Any:
    longest = max(map(len, prompts))

    def padded(rows: list[list[int]]) -> torch.Tensor:
        return torch.tensor([[0] * (longest - len(it)) + it for it in rows], device=model.device)

    # The checkpoint's own settings could sample, penalize or stop early.
    model.generation_config = transformers.GenerationConfig()
    return model.generate(
        padded(prompts),
        attention_mask=padded([[1] * len(it) for it in prompts]),
        max_new_tokens=tokens,
        do_sample=False,
        pad_token_id=0,
        prefill_chunk_size=step,
        output_logits=True,
        return_dict_in_generate=True,
        **cache,
    )


def answer(model: Any, request: Request, step: int | None) -> list[Reply]:
    prompts, tokens, cache = request.prompts, request.replies[0], {}
    if request.saved:
        if len(prompts) > 1:
            raise SystemExit(
                "that needs padding in the middle, which transformers does not support"
            )
        start = prompts[0][: request.saved]
        held = generate(model, [start], 1, step).past_key_values
        accepted = inspect.signature(model.forward).parameters
        name = "cache_params" if "cache_params" in accepted else "past_key_values"
        cache = {name: copy.deepcopy(held)}
        # The original goes on, which must not disturb the copy.
        generate(model, [start + start], 1, None, **{name: held})
    output = generate(model, prompts, tokens, None if cache else request.step or step, **cache)
    values = torch.stack(output.logits, 1).float().log_softmax(-1).tolist()
    ids = output.sequences[:, -tokens:].tolist()
    return [list(zip(*row, strict=True)) for row in zip(ids, values, strict=True)]
