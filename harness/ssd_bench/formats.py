"""What a config says of its checkpoint, whichever engine loads it."""

import fnmatch
import json
import re
from pathlib import Path
from typing import Any

Config = dict[str, Any]
CONTEXT_KEYS = ["max_position_embeddings", "n_positions"]
# Each quantizer has its own name for the layers that it leaves alone.
IGNORE_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")


def read_config(folder: Path, name: str = "config.json") -> Config:
    return json.loads((folder / name).read_text(encoding="utf-8-sig"))


def levels(config: Config) -> list[Config]:
    return [config, config.get("text_config") or {}]


def setting(config: Config, keys: list[str]) -> Any:
    """As it is stated, or else the family's default, which only transformers knows."""
    stated = (it[key] for it in levels(config)[::-1] for key in keys if it.get(key) is not None)
    if (value := next(stated, None)) is not None:
        return value
    from transformers import CONFIG_MAPPING

    if config.get("model_type") not in CONFIG_MAPPING:
        return None
    defaults = CONFIG_MAPPING[config["model_type"]]().get_text_config()
    return next((getattr(defaults, key) for key in keys if hasattr(defaults, key)), None)


def quantization_of(folder: Path) -> Config:
    """The settings of a quantizer other than mlx-lm, or none."""
    stated = [it.get("quantization_config") for it in levels(read_config(folder))]
    if not any(stated) and (folder / "hf_quant_config.json").exists():
        modelopt = read_config(folder, "hf_quant_config.json")
        return {"quant_method": "modelopt"} | modelopt.get("quantization", modelopt)
    return next(filter(None, stated), {})


def is_quantized(path: str, quantization: Config) -> bool:
    """Whether that quantizer would have packed the linear layer at `path`."""
    ignored = [pattern for key in IGNORE_KEYS for pattern in quantization.get(key) or []]
    if "ignore" not in quantization and not quantization.get("lm_head"):
        ignored.append("lm_head")

    def matches(pattern: str) -> bool:
        # Libraries nest a text model under different prefixes.
        own = re.sub(r"^((model|language_model)\.)+", "", pattern)
        if pattern.startswith("re:"):
            return bool(re.search(pattern[3:], path))
        return fnmatch.fnmatch(f".{path}.", f"*.{own}.*")

    return not any(map(matches, ignored))
