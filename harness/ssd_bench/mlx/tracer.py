"""Lists the operations of a lazy MLX computation, each with the line that asked for it."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from ..ledger import Place, caller, dtype_name, site

MLX_FOLDER = os.path.dirname(mx.__file__)
OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
OTHER_SPECIALS = "neg invert abs lt le gt ge eq ne getitem setitem".split()
SPECIALS = [f"{side}{name}" for name in OPERATORS for side in ("", "r", "i")] + OTHER_SPECIALS
NOT_OPERATIONS = ("eval", "async_eval", "compile", "export_function")
# The arguments of a primitive on which its memory depends.
ARGUMENTS: dict[str, Callable[[list[Any]], list[int]]] = {
    "Transpose": lambda state: state[0],
    "Slice": lambda state: [abs(step) for step in state[2]],
    "QuantizedMatmul": lambda state: [state[0], int(state[-1])],
    **dict.fromkeys(["Sort", "ArgSort", "Partition", "ArgPartition"], lambda state: state[-1:]),
}
same_array = mx.array.astype


class CompiledCall(NamedTuple):
    number: int
    is_shapeless: bool


class Maker(NamedTuple):
    name: str
    layer: int | None
    site: str
    purpose: str
    compiled_call: CompiledCall | None
    # The name and arguments of the kernel that it stands in for.
    kernel: tuple[str, tuple[int, ...]] | None


class Graph(NamedTuple):
    """As `src/trace/mlx/exported.rs` reads it. Arrays and makers are known by their indices."""

    arrays: list[tuple[tuple[int, ...], str, int]]
    makers: list[dict[str, object]]
    operations: list[tuple[str, list[int], list[int], list[int], int | None]]
    evaluations: list[dict[str, list[int]]]
    inputs: list[int]
    outputs: list[int]


class Recording:
    """What Python has done during one export. Arrays are known by their places in `arrays`."""

    def __init__(self) -> None:
        self.arrays: list[tuple[mx.array, Maker | None]] = []
        # By the `id` of each Python object, which an assignment gives a new array.
        self.objects: dict[int, tuple[weakref.ref[mx.array], int]] = {}
        self.evaluations: list[dict[str, list[int]]] = []

    def add(self, array: mx.array, maker: Maker | None) -> int:
        self.objects[id(array)] = (weakref.ref(array), len(self.arrays))
        self.arrays.append((same_array(array, array.dtype), maker))
        return len(self.arrays) - 1

    def evaluate(self, trees: object) -> None:
        outputs = [self.add(it, None) for _, it in tree_flatten(trees) if isinstance(it, mx.array)]
        self.objects = {key: it for key, it in self.objects.items() if it[0]() is not None}
        held = [place for _, place in self.objects.values()]
        self.evaluations.append({"outputs": outputs, "held": held})


class Recorder:
    """It must be made before anything imports `mlx.nn`, which compiles functions as it loads."""

    def __init__(self, on_metal: bool) -> None:
        self.on_metal = on_metal
        self.recording: Recording | None = None
        self.places: dict[int, Place] = {}
        self.place = Place()
        # Of the last graph: the longest steps that would have missed one of its fused kernels.
        self.unfused_steps: set[int] = set()
        self.compiled_calls = 0
        self.compiled_call: CompiledCall | None = None
        self.kernel: tuple[str, tuple[int, ...]] | None = None
        methods = [name for name in vars(mx.array) if not name.startswith("_")]
        owners = [(mx, dir(mx)), (mx.fast, dir(mx.fast))]
        for owner, names in [*owners, (mx.array, methods + [f"__{it}__" for it in SPECIALS])]:
            for name in names:
                function: Any = getattr(owner, name, None)
                is_native = type(function).__name__ in ("nb_func", "nb_method")
                if is_native and name not in NOT_OPERATIONS:
                    setattr(owner, name, self.noting(function))
        mx.compile = self.compile
        self.really_evaluate = mx.eval
        mx.eval = mx.async_eval = self.evaluate

    def evaluate(self, *trees: object) -> None:
        """Inside a step, an evaluation is only noted, for the replay to make."""
        if self.recording:
            self.recording.evaluate(trees)
        else:
            self.really_evaluate(*trees)

    def noting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            # An assignment to a slice returns nothing, and changes its array.
            changed = args[:1] if result is None else result
            for array in changed if isinstance(changed, list | tuple) else [changed]:
                if isinstance(array, mx.array) and self.recording:
                    self.recording.add(array, self.maker())
            return result

        return functools.wraps(function)(noted)

    def maker(self) -> Maker:
        frame = caller(MLX_FOLDER)
        file = frame.f_code.co_filename
        purpose = "kv_cache" if file.endswith("cache.py") else "activations"
        return Maker(
            *self.place, site(file, frame.f_lineno), purpose, self.compiled_call, self.kernel
        )

    def compile(self, function: Callable[..., Any], *_: Any, **options: Any) -> Callable[..., Any]:
        is_shapeless = options.get("shapeless", False)

        def compiled(*args: Any, **kwargs: Any) -> Any:
            outer = self.compiled_call
            self.compiled_calls += 1
            self.compiled_call = outer or CompiledCall(self.compiled_calls, is_shapeless)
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

    def stand_in(
        self, kernel: str, like: mx.array, inputs: list[Any], arguments: tuple[int, ...] = ()
    ) -> mx.array:
        return self.stand_ins(kernel, [(like.shape, like.dtype)], inputs, arguments)[0]

    def stand_ins(
        self, kernel: str, outputs: list[Any], inputs: list[Any], arguments: tuple[int, ...] = ()
    ) -> list[mx.array]:
        """Siblings, of the shapes and types in `outputs`, that a `kernel` makes from `inputs`."""
        blanks = [mx.broadcast_to(mx.array(0, dtype), shape) for shape, dtype in outputs]
        self.kernel = (kernel, arguments)
        results = mx.depends(blanks, [it for it in inputs if isinstance(it, mx.array)])
        self.kernel = None
        return results

    def graph(self, function: Callable[..., list[mx.array]], inputs: list[mx.array]) -> Graph:
        graph, numbers, recording = Graph([], [], [], [], [], []), dict[str, int](), Recording()
        entries: list[dict[str, Any]] = []
        self.unfused_steps = set()

        def with_every_array(*tracers: mx.array) -> list[mx.array]:
            # An export names only its outputs, so each array that was noted is made one.
            self.recording = recording
            try:
                return function(*tracers) + [array for array, _ in recording.arrays]
            finally:
                self.recording = None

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
        own = len(graph.outputs) - len(recording.arrays)
        noted = graph.outputs[own:]
        del graph.outputs[own:]
        for evaluation in recording.evaluations:
            places = evaluation.items()
            graph.evaluations.append({key: [noted[it] for it in each] for key, each in places})
        # A function that has nothing to do returns its input, so the first maker is the true one.
        pairs = zip(noted[::-1], recording.arrays[::-1], strict=True)
        makers = {array: maker for array, (_, maker) in pairs if maker}
        indices: dict[Maker, int] = {}
        for entry in (it for it in entries if it["type"] == "primitive"):
            name, taken = entry["name"], numbered(entry["inputs"])
            given = numbered(entry["outputs"])
            arguments = ARGUMENTS[name](entry["arguments"]) if name in ARGUMENTS else []
            maker = makers.get(given[0])
            if name == "Depends" and maker and maker.kernel:
                name, arguments, taken = maker.kernel[0], [*maker.kernel[1]], taken[len(given) :]
            index = indices.setdefault(maker, len(indices)) if maker else None
            graph.operations.append((name, arguments, taken, given, index))
        graph.makers.extend(maker._asdict() for maker in indices)
        return graph
