"""Traces a user's own PyTorch program for `ssd-bench explain`, which puts this on its PYTHONPATH.

Tracing starts when the program imports torch, so that variables which it sets first still count.
"""

import atexit
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

HERE = os.path.dirname(__file__)
HARNESS = os.path.dirname(HERE)


def trace_until_exit(torch: ModuleType, folder: Path) -> None:
    sys.path.insert(0, HARNESS)
    from ssd_bench.ledger import own_memory
    from ssd_bench.torch.tracer import Tracer

    sys.path.remove(HARNESS)
    runtime_bytes = own_memory()
    # The first traced operation imports much of torch, which is no part of the program.
    with Tracer() as first:
        torch.zeros(1)
    first.remove_hooks()
    tracer = Tracer()
    tracer.__enter__()

    def write() -> None:
        device = " and ".join(sorted(tracer.devices)).upper()
        answer = tracer.ledger.answer(
            engine={"name": "torch", "version": torch.__version__, "device": device},
            weights_bytes=sum(tracer.weights.values()),
            runtime_bytes=runtime_bytes,
        )
        (folder / f"{os.getpid()}.json").write_text(json.dumps(answer))

    atexit.register(write)


class TorchFinder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch" or self not in sys.meta_path:
            return None
        place = sys.meta_path.index(self)
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        # A library may look for torch before anything imports it.
        sys.meta_path.insert(place, self)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_trace(module: ModuleType) -> None:
            execute(module)
            trace_until_exit(module, Path(os.environ["SSD_BENCH_TRACES"]))

        vars(spec.loader)["exec_module"] = execute_and_trace
        return spec


if HERE in sys.path:
    sys.path.remove(HERE)
if "SSD_BENCH_TRACES" in os.environ:
    sys.meta_path.insert(0, TorchFinder())
