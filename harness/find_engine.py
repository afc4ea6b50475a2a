"""Exits 1 unless the given modules can be imported. Says where the last is, and its limits."""

import importlib.metadata
import importlib.util
import json
import sys


def metal_limits() -> dict[str, object] | None:
    import mlx.core as mx

    if not mx.metal.is_available():
        return None
    device = mx.device_info() if hasattr(mx, "device_info") else mx.metal.device_info()
    return {
        "name": "mlx-lm",
        "version": importlib.metadata.version("mlx-lm"),
        "device": "Metal",
        "working_set_bytes": device["max_recommended_working_set_size"],
        "max_buffer_bytes": device["max_buffer_length"],
    }


specs = [importlib.util.find_spec(name) for name in sys.argv[1:]]
if not all(specs) or specs[-1] is None:
    sys.exit(1)
engine = metal_limits() if "mlx" in sys.argv else None
folder = next(iter(specs[-1].submodule_search_locations or []))
print(json.dumps({"name": specs[-1].name, "folder": folder, "engine": engine}))
