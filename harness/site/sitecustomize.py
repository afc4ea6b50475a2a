"""What ssd-bench does inside a user's own Python program, on whose PYTHONPATH it puts this.

It has an arm that is a revision import that revision's code. For `explain` it traces PyTorch, from
when the program imports it, so that variables which the program sets first still count.
"""

import atexit
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

HERE = os.path.dirname(__file__)
HARNESS = os.path.dirname(HERE)


def trace_until_exit(torch: ModuleType, folder: str) -> None:
    import json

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
        with open(f"{folder}/{os.getpid()}.json", "w") as file:
            json.dump(answer, file)

    atexit.register(write)


class TorchFinder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch" or self not in sys.meta_path:
            return None
        import importlib.util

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
            trace_until_exit(module, os.environ["SSD_BENCH_TRACES"])

        vars(spec.loader)["exec_module"] = execute_and_trace
        return spec


class RevisionFinder:
    """Python looks beside the script or in the current folder first, and an editable install points
    at the working tree. This takes such a module from the same place in the checkout instead."""

    def __init__(self, working_tree: str, checkout: str) -> None:
        self.working_tree, self.checkout = os.path.realpath(working_tree), checkout

    def find_spec(self, name: str, path: object = None, *_: object) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if path is None else []
        found = next(filter(None, (finder.find_spec(name, None) for finder in later)), None)
        places = [*(found.submodule_search_locations or [found.origin or ""])] if found else []
        if not places or not os.path.isabs(places[0]):
            return found
        folder = os.path.dirname(os.path.realpath(places[0]))
        if not (folder + os.sep).startswith(self.working_tree + os.sep):
            return found
        twin = os.path.normpath(self.checkout + folder.removeprefix(self.working_tree))
        # The plan's own script keeps its own helpers, unless the plan asks for the checkout's.
        script = os.path.realpath(sys.argv[0]) if os.path.isfile(sys.argv[0]) else ""
        is_a_helper = os.path.dirname(script) == folder
        if is_a_helper and twin not in map(os.path.normpath, sys.path):
            return found
        return PathFinder.find_spec(name, [twin]) or found


def run_the_one_that_this_hides() -> None:
    hidden = PathFinder.find_spec(__name__)
    if hidden and hidden.loader:
        hidden.loader.exec_module(ModuleType(__name__))


if HERE in sys.path:
    sys.path.remove(HERE)
    run_the_one_that_this_hides()
if "SSD_BENCH_CHECKOUT" in os.environ:
    folders = os.environ["SSD_BENCH_WORKING_TREE"], os.environ["SSD_BENCH_CHECKOUT"]
    sys.meta_path.insert(0, RevisionFinder(*folders))
if "SSD_BENCH_TRACES" in os.environ:
    sys.meta_path.insert(0, TorchFinder())
