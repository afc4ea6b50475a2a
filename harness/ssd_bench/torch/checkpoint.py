"""Presents a checkpoint in a form that old and new releases of transformers both load."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from .. import formats

# Older releases know only these names, and newer ones still take them.
LAYER_NAMES = {"linear_attention": "mamba", "full_attention": "attention"}
LAYER_LISTS = ("layers_block_type", "mtp_layers_block_type", "layer_types")
RENAMED_FAMILIES = ("nemotron_h", "granitemoehybrid")
STACKED = {"switch_mlp.fc1": "up_proj", "switch_mlp.fc2": "down_proj"}


def prepare(model: Path, out: Path, weights: bool = True) -> Path:
    """Links `model` into `out`. One that mlx-lm quantized, like `demo`, is expanded to f32."""
    config = formats.read_config(model)
    for key in LAYER_LISTS:
        if config.get(key) and config.get("model_type") in RENAMED_FAMILIES:
            config[key] = [LAYER_NAMES.get(name, name) for name in config[key]]
    if quantization := config.pop("quantization", None):
        if config["model_type"] != "nemotron_h" or quantization.get("mode", "affine") != "affine":
            raise SystemExit("transformers does not load MLX's quantization: use the bf16 release")
        config.pop("quantization_config", None)
        if weights:
            save_file(expanded(model, quantization), out / "model.safetensors", {"format": "pt"})
    else:
        for path in model.iterdir():
            if path.name != "config.json":
                (out / path.name).symlink_to(path.resolve())
    (out / "config.json").write_text(json.dumps(config))
    return out


def dequantized(stored: dict[str, torch.Tensor], module: str, bits: int) -> torch.Tensor:
    packed = stored[f"{module}.weight"].view(torch.uint8)
    stream = (packed[..., None] >> torch.arange(8, dtype=torch.uint8) & 1).flatten(-2)
    codes = stream.unflatten(-1, (-1, bits)).float() @ 2.0 ** torch.arange(bits)
    scales, biases = (
        stored[f"{module}.{part}"].float()[..., None] for part in ("scales", "biases")
    )
    return (codes.unflatten(-1, (scales.shape[-2], -1)) * scales + biases).flatten(-2)


def expanded(model: Path, quantization: dict[str, Any]) -> dict[str, torch.Tensor]:
    shards = (load_file(path) for path in model.glob("*.safetensors"))
    stored = {name: tensor for shard in shards for name, tensor in shard.items()}
    tensors = {}
    for name, tensor in stored.items():
        module, _, part = name.rpartition(".")
        if part in ("scales", "biases"):
            continue
        if f"{module}.scales" in stored:
            tensor = dequantized(stored, module, quantization.get(module, quantization)["bits"])
        mixer, _, rest = module.partition(".mixer.")
        if rest in STACKED:
            for expert, matrix in enumerate(tensor):
                tensors[f"{mixer}.mixer.experts.{expert}.{STACKED[rest]}.weight"] = matrix.clone()
        elif name.endswith("conv1d.weight"):
            tensors[name] = tensor.transpose(1, 2).contiguous()
        else:
            tensors[name] = tensor
    return tensors
