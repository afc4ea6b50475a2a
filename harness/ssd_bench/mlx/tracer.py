"""Lists the operations of a lazy MLX computation, each with the line that asked for it."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from ..ledger import Place, caller, dtype_name, site
from . import kernels

MLX_FOLDER = os.path.dirname(mx.__file__)
OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
OTHER_SPECIALS = "neg invert abs lt le gt ge eq ne getitem setitem".split()
SPECIALS = [f"{side}{name}" for name in OPERATORS for side in ("", "r", "i")] + OTHER_SPECIALS
NOT_OPERATIONS = ("eval", "async_eval", "compile", "export_function")
# Of a loop over tokens, this many are traced. The others add only their outputs.
TRACED_TOKENS = 20
same_array = mx.array.astype


class Maker(NamedTuple):
    name: str
    layer: int | None
    site: str
    purpose: str
    # The call of a compiled function that it is part of, or 0.
    compiled_call: int
    # The kernel that it stands in for.
    kernel: str | None


class Graph(NamedTuple):
    """As `src/predict/exported.rs` reads it. Arrays and makers are known by their indices."""

    arrays: list[tuple[tuple[int, ...], str, int]]
    makers: list[dict[str, object]]
    operations: list[tuple[str, list[int], list[int], int, int | None]]
    inputs: list[int]
    outputs: list[int]


class Recorder:
    """It must be made before anything imports `mlx.nn`, which compiles functions as it loads."""

    def __init__(self, on_metal: bool) -> None:
        self.on_metal = on_metal
        self.made: list[tuple[mx.array, Maker]] | None = None
        self.places: dict[int, Place] = {}
        self.place = Place()
        self.compiled_calls = self.compiled_call = 0
        self.kernel: str | None = None
        methods = [name for name in vars(mx.array) if not name.startswith("_")]
        owners = [(mx, dir(mx)), (mx.fast, dir(mx.fast))]
        for owner, names in [*owners, (mx.array, methods + [f"__{it}__" for it in SPECIALS])]:
            for name in names:
                function: Any = getattr(owner, name, None)
                is_native = type(function).__name__ in ("nb_func", "nb_method")
                if is_native and name not in NOT_OPERATIONS:
                    setattr(owner, name, self.noting(function))
        mx.compile = self.compile

    def noting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            # An assignment to a slice returns nothing, and changes its array.
            changed = args[:1] if result is None else result
            for array in changed if isinstance(changed, list | tuple) else [changed]:
                if isinstance(array, mx.array) and self.made is not None:
                    self.made.append((same_array(array, array.dtype), self.maker()))
            return result

        return functools.wraps(function)(noted)

    def maker(self) -> Maker:
        frame = caller(MLX_FOLDER)
        file = frame.f_code.co_filename
        purpose = "kv_cache" if file.endswith("cache.py") else "activations"
        return Maker(
            *self.place, site(file, frame.f_lineno), purpose, self.compiled_call, self.kernel
        )

    def compile(self, function: Callable[..., Any], *_: Any, **__: Any) -> Callable[..., Any]:
        def compiled(*args: Any, **kwargs: Any) -> Any:
            outer = self.compiled_call
            self.compiled_calls += 1
            self.compiled_call = outer or self.compiled_calls
            try:
                return function(*args, **kwargs)
            finally:
                self.compiled_call = outer

        return compiled

    def follow_modules(self, model: Any) -> None:
        modules = model.named_modules()
        self.places = {id(it): Place.of(path or type(it).__name__) for path, it in modules}
        for kind in {type(module) for _, module in modules if callable(module)}:
            kind.__call__ = self.entering(kind.__call__)

    def entering(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def entered(module: Any, *args: Any, **kwargs: Any) -> Any:
            outer, self.place = self.place, self.places.get(id(module), self.place)
            try:
                return call(module, *args, **kwargs)
            finally:
                self.place = outer

        return entered

    def stand_in(self, kernel: str, shape: Any, dtype: mx.Dtype, inputs: list[Any]) -> mx.array:
        """An array that needs `inputs`, for a kernel that this host lacks or cannot export."""
        blank = mx.broadcast_to(mx.array(0, dtype), shape)
        self.kernel = kernel
        [result] = mx.depends([blank], [it for it in inputs if isinstance(it, mx.array)])
        self.kernel = None
        return result

    def stand_in_for_kernels(self, mlx_version: str, chip_generation: int) -> None:
        """It must come after `mlx_lm` is imported, and before any of its models is."""

        def like_its_input(kernel: str) -> Callable[..., mx.array]:
            return lambda x, *rest, **_: self.stand_in(kernel, x.shape, x.dtype, [x, *rest])

        def dequantize(*args: Any, **options: Any) -> mx.array:
            result = unpack(*args, **options)
            # The export has no name for a step of the formats with floating-point codes.
            if self.on_metal or options.get("mode", "affine") != "affine":
                return self.stand_in(
                    "Custom", result.shape, result.dtype, [*args, *options.values()]
                )
            return result

        unpack, mx.dequantize = inspect.unwrap(mx.dequantize), dequantize
        mx.contiguous = like_its_input("Contiguous")
        mx.metal.is_available = lambda: self.on_metal
        mx.default_device = lambda: mx.gpu if self.on_metal else mx.cpu
        if not self.on_metal:
            mx.set_default_device(mx.cpu)
            self.shorten_loop_over_tokens()
            return
        for name in ("rms_norm", "layer_norm", "rope"):
            setattr(mx.fast, name, like_its_input("Rowwise"))
        unfused = mx.fast.scaled_dot_product_attention

        def attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
            asked = kernels.Attention(
                heads=(q.shape[3], v.shape[3]),
                queries=q.shape[2],
                keys=k.shape[2],
                queries_to_a_key=q.shape[1] // k.shape[1],
                is_causal=isinstance(options.get("mask"), str),
                is_f32=q.dtype == mx.float32,
                generation=chip_generation,
            )
            if not kernels.is_fused(asked, mlx_version):
                return unfused(q, k, v, **options)
            shape = (*q.shape[:3], v.shape[3])
            return self.stand_in("Attention", shape, q.dtype, [q, k, v, *options.values()])

        def run_kernel(inputs: Any, output_shapes: Any, output_dtypes: Any, **_: Any) -> Any:
            outputs: list[mx.array] = []
            for shape, dtype in zip(output_shapes, output_dtypes, strict=True):
                outputs.append(self.stand_in("Custom", shape, dtype, outputs[-1:] or inputs))
            return outputs

        mx.fast.scaled_dot_product_attention = attention
        mx.fast.metal_kernel = lambda *_, **__: run_kernel

    def shorten_loop_over_tokens(self) -> None:
        """On a CPU, mlx-lm runs the gated delta rule one token at a time."""
        from mlx_lm.models import gated_delta

        loop = gated_delta.gated_delta_ops

        def shortened(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, mask: Any) -> Any:
            if q.shape[1] <= TRACED_TOKENS:
                return loop(q, k, v, g, beta, state, mask)
            q, k = (mx.repeat(it, v.shape[2] // it.shape[2], -2) for it in (q, k))
            last_of_mask = None if mask is None else mask[:, -TRACED_TOKENS:]
            y, state = loop(
                *(it[:, -TRACED_TOKENS:] for it in (q, k, v, g, beta)), state, last_of_mask
            )
            earlier = self.stand_in("Custom", v[:, TRACED_TOKENS:].shape, y.dtype, [q, k, v])
            return mx.concatenate([earlier, y], axis=1), state

        gated_delta.gated_delta_ops = shortened

    def graph(self, function: Callable[..., list[mx.array]], inputs: list[mx.array]) -> Graph:
        graph, numbers = Graph([], [], [], [], []), dict[str, int]()
        made: list[tuple[mx.array, Maker]] = []
        entries: list[dict[str, Any]] = []

        def with_every_array(*tracers: mx.array) -> list[mx.array]:
            # An export names only its outputs, so each array that has a maker is made one.
            self.made = made
            try:
                return function(*tracers) + [array for array, _ in made]
            finally:
                self.made = None

        def numbered(arrays: list[Any]) -> list[int]:
            for name, shape, dtype in arrays:
                if name not in numbers:
                    numbers[name] = len(numbers)
                    graph.arrays.append((shape, dtype_name(dtype), dtype.size))
            return [numbers[array[0]] for array in arrays]

        mx.export_function(entries.append, with_every_array, *inputs)
        for entry in entries:
            if entry["type"] in ("inputs", "outputs"):
                getattr(graph, entry["type"]).extend(numbered(entry[entry["type"]]))
        own = len(graph.outputs) - len(made)
        # A function that has nothing to do returns its input, so the first maker is the true one.
        makers = {
            array: it[1]
            for array, it in zip(graph.outputs[: own - 1 : -1], made[::-1], strict=True)
        }
        del graph.outputs[own:]
        indices: dict[Maker, int] = {}
        for entry in (it for it in entries if it["type"] == "primitive"):
            name, taken, given = (
                entry["name"],
                numbered(entry["inputs"]),
                numbered(entry["outputs"]),
            )
            maker = makers.get(given[0])
            if name == "Depends" and maker and maker.kernel:
                name, taken = maker.kernel, taken[1:]
            axes = entry["arguments"][0] if name == "Transpose" else []
            if name in ("Sort", "ArgSort", "Partition", "ArgPartition"):
                axes = entry["arguments"][-1:]
            index = indices.setdefault(maker, len(indices)) if maker else None
            graph.operations.extend((name, axes, taken, output, index) for output in given)
        graph.makers.extend(maker._asdict() for maker in indices)
        return graph
