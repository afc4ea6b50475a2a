"""A model with lazy weights, which are never evaluated, made by mlx-lm's own loader."""

import dataclasses
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm import utils

from .. import formats

STATED_DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}
# Parts of a checkpoint that mlx-lm drops, and so need match no module.
UNUSED_PARTS = re.compile("vis(ion|ual)|audio|projector|mtp|lm_head")


def without_sanitize(config: dict[str, Any]) -> tuple[Any, Any]:
    model_class, arguments_class = utils._get_classes(config)

    def make(arguments: Any) -> Any:
        model = model_class(arguments)
        vars(model)["sanitize"] = lambda weights: weights
        return model

    return make, arguments_class


def build(folder: Path, bits: int | None, group_size: int | None, dtype: mx.Dtype | None) -> Any:
    """From a config alone, as the checkpoint that it describes would be loaded."""
    stated = formats.read_config(folder)
    if "model_file" in stated:
        raise SystemExit("a model with code of its own is traced only from its whole checkpoint")
    with tempfile.TemporaryDirectory() as name:
        Path(name, "config.json").write_text(json.dumps(stated))
        for path in folder.glob("hf_quant_config.json"):
            shutil.copy(path, name)
        unquantized = {"quantization": None, "quantization_config": None} if bits else {}
        # The layers that the config names are quantized below, once they have their type.
        with mock.patch.object(nn, "quantize"):
            model, config = utils.load_model(
                Path(name),
                lazy=True,
                strict=False,
                model_config=unquantized,
                get_model_classes=without_sanitize,
            )
    foreign = {} if bits or stated.get("quantization") else formats.quantization_of(folder)
    if foreign and not config.get("quantization") and foreign.get("quant_method") != "fp8":
        raise SystemExit(f"mlx-lm does not load {foreign.get('quant_method')}: add --bits")
    cast(model, stated, foreign, is_quantized=bool(bits or foreign or config.get("quantization")))
    if dtype:
        model.set_dtype(dtype)
    if bits:
        utils.quantize_model(model, {}, group_size, bits)
    elif config.get("quantization"):
        quantize(model, config["quantization"], foreign)
    del vars(model)["sanitize"]
    if hasattr(model, "sanitize"):
        # It drops what the checkpoint would not hold, such as a tied head.
        weights = tree_flatten(model.parameters())
        is_tied = any("lm_head." in name for name, _ in weights) and formats.setting(
            stated, ["tie_word_embeddings"]
        )
        model.sanitize({name: it for name, it in weights if not (is_tied and "lm_head." in name)})
    return model.eval()


def cast(model: Any, config: dict[str, Any], foreign: dict[str, Any], is_quantized: bool) -> None:
    stated = [it.get(key) for it in formats.levels(config) for key in ("dtype", "torch_dtype")]
    unstated = mx.bfloat16 if is_quantized else mx.float32
    stored = next((STATED_DTYPES[it] for it in stated if it in STATED_DTYPES), unstated)
    if foreign.get("quant_method") in ("awq", "gptq"):
        # The loader gives every weight the type of their scales.
        stored = mx.float16
    is_cast = getattr(model, "cast_predicate", lambda _: True)

    def as_stored(path: str, weight: mx.array) -> mx.array:
        is_float = mx.issubdtype(weight.dtype, mx.floating)
        return weight.astype(stored) if is_float and is_cast(path) else weight

    model.update(tree_map_with_path(as_stored, model.parameters()))


def quantize(model: Any, settings: dict[str, Any], foreign: dict[str, Any]) -> None:
    """`settings` are the loader's. A checkpoint shows which layers they apply to by its scales,
    and a config only by the rules of its format."""
    paths = dict(model.named_modules())
    overrides = (
        path for path, it in settings.items() if isinstance(it, dict | bool) and "." in path
    )
    if unmatched := [it for it in overrides if it not in paths and not UNUSED_PARTS.search(it)]:
        raise SystemExit(
            f"its `quantization` names {len(unmatched)} layers that mlx-lm does not have, such as "
            f"{unmatched[0]}: give the checkpoint's folder or hub id, or correct the names"
        )
    for group in foreign.get("config_groups", {}).values():
        stated = group.get("weights") or {}
        if settings.get("mode") == "affine" and stated.get("group_size"):
            settings = settings | {"group_size": stated["group_size"], "bits": stated["num_bits"]}

    def choice(path: str, module: Any) -> Any:
        if path in settings:
            return settings[path]
        if not hasattr(module, "to_quantized") or module.weight.shape[-1] % settings["group_size"]:
            return False
        if foreign.get("quant_method") == "mxfp4":
            return "SwitchLinear" in type(module).__name__
        stored_as = path.replace("switch_mlp", "experts.0")
        return not foreign or (
            not isinstance(module, nn.Embedding) and formats.is_quantized(stored_as, foreign)
        )

    mode = settings.get("mode", "affine")
    nn.quantize(model, settings["group_size"], settings["bits"], mode=mode, class_predicate=choice)


def refuse_ignored_settings(model: Any, config: dict[str, Any]) -> None:
    arguments = (it for module in model.modules() for it in vars(module).values())
    is_read = any(
        dataclasses.is_dataclass(it) and hasattr(it, "per_layer_config") for it in arguments
    )
    if any(it.get("per_layer_config") for it in formats.levels(config)) and not is_read:
        raise SystemExit(
            "this mlx-lm ignores the config's `per_layer_config`, so it cannot load the model: "
            "use a conversion for mlx-lm"
        )


def describe(model: Any) -> str:
    """The formats of its matrices, the commonest first."""
    sizes: dict[str, int] = {}
    for module in model.modules():
        if isinstance(weight := module.get("weight"), mx.array) and weight.ndim > 1:
            name = str(weight.dtype).rpartition(".")[2]
            if hasattr(module, "bits"):
                mode = getattr(module, "mode", "affine")
                name = f"{module.bits}-bit {mode} in groups of {module.group_size}"
            sizes[name] = sizes.get(name, 0) + weight.nbytes
    return ", and ".join(sorted(sizes, key=lambda name: -sizes[name]))
