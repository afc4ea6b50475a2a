"""A model from its config alone."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_map_with_path
from mlx_lm import utils

STATED_DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}


def build(folder: Path, bits: int | None, dtype: mx.Dtype | None) -> Any:
    """As `mlx_lm.convert` would store it. Its weights are lazy, and are never evaluated."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    if "model_file" in config:
        raise SystemExit("a model with code of its own is traced only from its whole checkpoint")
    model_class, arguments_class = utils._get_classes(config)
    model = model_class(arguments_class.from_dict(config))
    text = config.get("text_config", {})
    stated = [it.get(key) for it in (config, text) for key in ("dtype", "torch_dtype")]
    is_quantized = bits or "quantization" in config or "quantization_config" in config
    unstated = mx.bfloat16 if is_quantized else mx.float32
    stored = next((STATED_DTYPES[it] for it in stated if it in STATED_DTYPES), unstated)
    is_cast = getattr(model, "cast_predicate", lambda _: True)

    def cast(path: str, weight: mx.array) -> mx.array:
        is_float = mx.issubdtype(weight.dtype, mx.floating)
        return weight.astype(stored) if is_float and is_cast(path) else weight

    model.update(tree_map_with_path(cast, model.parameters()))
    if dtype:
        model.set_dtype(dtype)
    quantize(model, config, bits, (folder / "hf_quant_config.json").exists())
    model.eval()
    return model


def quantize(model: Any, config: dict[str, Any], bits: int | None, is_modelopt: bool) -> None:
    own = config.get("quantization")
    method = (config.get("quantization_config") or {}).get("quant_method")
    if bits:
        utils.quantize_model(model, {}, None, bits)
    elif own:

        def settings(path: str, module: Any) -> Any:
            fits = hasattr(module, "to_quantized") and module.weight.shape[-1] % group == 0
            return own.get(path, fits)

        group = own["group_size"]
        nn.quantize(
            model, group, own["bits"], mode=own.get("mode", "affine"), class_predicate=settings
        )
    elif method == "mxfp4":
        # The experts are stored in it, and the rest is not.
        nn.quantize(
            model,
            32,
            4,
            mode="mxfp4",
            class_predicate=lambda _, it: "SwitchLinear" in type(it).__name__,
        )
    elif is_modelopt or method not in (None, "fp8"):
        # mlx-lm expands fp8 as it loads.
        raise SystemExit(f"its weights are quantized ({method or 'modelopt'}): add --bits")
