"""Exits 1 unless the given modules can be imported. Prints the limits of their device."""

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


if not all(map(importlib.util.find_spec, sys.argv[1:])):
    sys.exit(1)
print(json.dumps(metal_limits() if "mlx" in sys.argv else None))
