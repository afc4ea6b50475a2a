"""Stand-ins for the kernels that this host lacks, or that MLX cannot export."""

import functools
import inspect
import re
from typing import Any, NamedTuple

import mlx.core as mx

from .. import ledger
from .tracer import Recorder

# Of a loop over tokens, this many are traced. The others add only their outputs.
TRACED_TOKENS = 20


class Attention(NamedTuple):
    """As in `src/trace/mlx/attention.rs`, which has the table of fused kernels."""

    head_sizes: tuple[int, int]
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    mask: str
    is_f32: bool


@functools.cache
def fusion(attention: Attention, mlx_version: str) -> Any:
    """Whether it is fused, and the longest shorter step that is not."""
    version = [*map(int, re.findall(r"\d+", mlx_version)), 0, 0][:3]
    return ledger.ask({"is_fused": [attention._asdict(), version]})


def install(recorder: Recorder, mlx_version: str) -> None:
    """It must come after `mlx_lm` is imported, and before any of its models is."""
    on_metal, unpack = recorder.on_metal, inspect.unwrap(mx.dequantize)

    def dequantize(*args: Any, **options: Any) -> mx.array:
        result = unpack(*args, **options)
        # The export has no name for a step of the formats with floating-point codes.
        if on_metal or options.get("mode", "affine") != "affine":
            return recorder.stand_in("Custom", result, [*args, *options.values()])
        return result

    mx.dequantize = dequantize
    mx.contiguous = lambda x, *_, **__: recorder.stand_in("Contiguous", x, [x])
    mx.metal.is_available = lambda: on_metal
    mx.default_device = lambda: mx.gpu if on_metal else mx.cpu
    if on_metal:
        install_for_metal(recorder, mlx_version)
    else:
        mx.set_default_device(mx.cpu)
        shorten_loop_over_tokens(recorder)


def install_for_metal(recorder: Recorder, mlx_version: str) -> None:
    unfused = mx.fast.scaled_dot_product_attention

    def norm(*args: Any, **options: Any) -> mx.array:
        arrays = [it for it in (*args, *options.values()) if isinstance(it, mx.array)]
        dtype = functools.reduce(mx.result_type, [it.dtype for it in arrays])
        arrays = [it if it.dtype == dtype else it.astype(dtype) for it in arrays]
        return recorder.stand_in("Norm", arrays[0], arrays)

    def rope(x: mx.array, dims: int, **options: Any) -> mx.array:
        return recorder.stand_in("Rope", x, [x, *options.values()], (dims,))

    def attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
        mask = options.get("mask")
        kind = "array" if isinstance(mask, mx.array) else mask or "none"
        batch, heads, queries, width = q.shape
        sizes = (batch, heads, k.shape[1], queries, k.shape[2])
        asked = Attention((width, v.shape[3]), *sizes, kind, q.dtype == mx.float32)
        is_fused, longest_unfused = fusion(asked, mlx_version)
        recorder.unfused_steps |= {longest_unfused} - {None}
        if not is_fused:
            return unfused(q, k, v, **options)
        output = ((batch, heads, queries, v.shape[3]), q.dtype)
        return recorder.stand_ins("Attention", [output], [q, k, v, *options.values()])[0]

    def run_kernel(inputs: Any, output_shapes: Any, output_dtypes: Any, **_: Any) -> Any:
        outputs = list(zip(output_shapes, output_dtypes, strict=True))
        return recorder.stand_ins("Custom", outputs, inputs)

    mx.fast.rms_norm = mx.fast.layer_norm = norm
    mx.fast.rope = rope
    mx.fast.scaled_dot_product_attention = attention
    mx.fast.metal_kernel = lambda *_, **__: run_kernel


def shorten_loop_over_tokens(recorder: Recorder) -> None:
    """On a CPU, mlx-lm runs the gated delta rule one token at a time."""
    from mlx_lm.models import gated_delta

    loop = gated_delta.gated_delta_ops

    def shortened(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, mask: Any) -> Any:
        if q.shape[1] <= TRACED_TOKENS:
            return loop(q, k, v, g, beta, state, mask)
        q, k = (mx.repeat(it, v.shape[2] // it.shape[2], -2) for it in (q, k))
        last_of_mask = None if mask is None else mask[:, -TRACED_TOKENS:]
        y, state = loop(*(it[:, -TRACED_TOKENS:] for it in (q, k, v, g, beta)), state, last_of_mask)
        earlier = recorder.stand_ins("Kernel", [(v[:, TRACED_TOKENS:].shape, y.dtype)], [q, k, v])
        return mx.concatenate([*earlier, y], axis=1), state

    gated_delta.gated_delta_ops = shortened
