#!/usr/bin/env python3
"""Writes docs/conformance.md: what `verify` finds in each engine, with the cause of each failure.

    scripts/conformance.py target/release/ssd-bench

Run it on Linux, with a Python that has mlx-lm and transformers, and with llama.cpp and `cc` on the
PATH. It patches a copy of each engine for the causes below, and writes nothing unless every failure
has a cause and the patched copy passes. It prints the time that each suite took.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

PAGE = Path(__file__).parents[1] / "docs/conformance.md"
KINDS = ("whole", "in steps", "from a saved cache", "in a batch")
MAMBAS = ("nemotron_h", "mamba2", "granitemoehybrid", "falcon_h1", "bamba")
GROUPED_NORM = (
    "mx.fast.rms_norm(mx.unflatten(hidden_states, -1, (self.groups, -1)), None, {eps})"
    ".flatten(-2) * self.weight"
)
# It replaces the function in llama.cpp's library.
L2_NORM = """
#include "ggml.h"
#include <math.h>
struct ggml_tensor *ggml_l2_norm(struct ggml_context *context, struct ggml_tensor *a, float eps) {
    return ggml_scale(context, ggml_rms_norm(context, a, eps / a->ne[0]), 1 / sqrtf(a->ne[0]));
}
"""


class Cause(NamedTuple):
    arm: str
    mistake: str
    families: tuple[str, ...]
    text: str
    # For the file of each family: regular expressions, and what replaces them.
    edits: tuple[tuple[str, str], ...] = ()


CAUSES = [
    Cause(
        "mlx-lm",
        "ignored-padding",
        ("nemotron_h",),
        "`nemotron_h.py` does not hand `cache.lengths` to `ssm_update`",
        ((r"(time_step_limit,\n +mask,)", r"\1 cache.lengths if cache else None,"),),
    ),
    Cause(
        "mlx-lm",
        "whole-norm",
        ("mamba2", "granitemoehybrid", "falcon_h1"),
        "the gated norm runs over all channels. That matters only with several groups",
        (
            (r"( +)(self.out_proj = )", r"\1self.norm.groups = self.n_groups\n\1\2"),
            (
                r"mx.fast.rms_norm\(\s*hidden_states, self.weight, (self.\w+)\s*\)",
                GROUPED_NORM.format(eps=r"\1"),
            ),
        ),
    ),
    Cause(
        "mlx-lm",
        "no-limits",
        ("falcon_h1",),
        "`falcon_h1.py` does not read `time_step_limit`. That matters only where a config sets one",
        (
            (r'(self.time_step_limit = )\(0.0, float\("inf"\)\)', r"\1args.time_step_limit"),
            (r"(    vocab_size: int.*\n)", r'\1    time_step_limit: tuple = (0.0, float("inf"))\n'),
        ),
    ),
    Cause(
        "transformers",
        "no-limits-in-decoding",
        MAMBAS,
        "`mamba2_selective_state_update` does not clamp dt. That matters only with a limit",
        (
            (
                r"dt, (A, B, C, D), z=None, dt_bias=dt_bias, dt_softplus=True",
                r"F.softplus(dt + dt_bias).clamp(*module.time_step_limit), \1",
            ),
        ),
    ),
    Cause(
        "llama.cpp",
        "no-epsilon",
        ("qwen3_5", "qwen3_5_moe", "qwen3_next"),
        "`ggml_l2_norm` takes its epsilon as a floor. That matters only for tiny q and k",
    ),
]


def verify(binary: str, arm: str, variables: dict[str, str]) -> tuple[dict[str, Any], float]:
    """The arm's section, and the seconds that it took."""
    words = [binary, "verify", "--json", "--python", sys.executable, "--arms", arm]
    started = time.perf_counter()
    done = subprocess.run(words, env=os.environ | variables, stdout=subprocess.PIPE, check=False)
    return json.loads(done.stdout)["sections"][0], time.perf_counter() - started


def patched(arm: str, folder: Path) -> dict[str, str]:
    """The variables under which the arm runs a patched copy of its engine."""
    if arm == "llama.cpp":
        prefix = Path(shutil.which("llama-server") or "").resolve().parents[1]
        flags = ["-shared", "-fPIC", f"-I{prefix}/include", "-o", f"{folder}/norm.so", "-lm"]
        subprocess.run(["cc", "-xc", "-", *flags], input=L2_NORM, text=True, check=True)
        return {"LD_PRELOAD": f"{folder}/norm.so"}
    package = arm.replace("-", "_")
    spec = importlib.util.find_spec(package)
    if not spec or not spec.origin:
        raise SystemExit(f"this Python lacks {arm}")
    shutil.copytree(Path(spec.origin).parent, folder / package)
    for cause in (it for it in CAUSES if it.arm == arm):
        for family in cause.families:
            name = f"{family}.py" if arm == "mlx-lm" else f"{family}/modeling_{family}.py"
            path = folder / package / "models" / name
            for pattern, replacement in cause.edits:
                text, count = re.subn(pattern, replacement, path.read_text(), count=1)
                if not count:
                    raise SystemExit(
                        f"{name} of {arm} has changed: update the patch for {cause.mistake}"
                    )
                path.write_text(text)
    return {"PYTHONPATH": str(folder)}


def cell(checks: list[dict[str, Any]]) -> str:
    mistakes = sorted({f"`{it['diagnosis']}`" for it in checks if it["result"] == "wrong"})
    ran = any(it["result"] == "right" for it in checks)
    return f"**wrong**: {', '.join(mistakes)}" if mistakes else "right" if ran else "cannot run"


def section(binary: str, arm: str) -> list[str]:
    found, seconds = verify(binary, arm, {})
    checks, causes = found["checks"], [it for it in CAUSES if it.arm == arm]
    failures = {(it["family"], it["diagnosis"]) for it in checks if it["result"] == "wrong"}
    if failures != {(family, it.mistake) for it in causes for family in it.families}:
        raise SystemExit(f"the failures of {arm} are not those that have a cause: {failures}")
    with tempfile.TemporaryDirectory() as folder:
        mended = verify(binary, arm, patched(arm, Path(folder)))[0]["checks"]
    if [it["result"] for it in mended] != [it["result"].replace("wrong", "right") for it in checks]:
        raise SystemExit(f"the patched {arm} does not pass, so a cause is not confirmed")

    lines = [f"## {found['title'].partition(' through')[0]}", ""]
    lines += [f"| family | {' | '.join(KINDS)} |", "|---" * (1 + len(KINDS)) + "|"]
    for family in dict.fromkeys(it["family"] for it in checks):
        own = [
            [it for it in checks if (it["family"], it["kind"]) == (family, kind)] for kind in KINDS
        ]
        lines.append(f"| `{family}` | {' | '.join(map(cell, own))} |")
    lines += ["", *(f"- `{it.mistake}`: {it.text}." for it in causes)]
    refusals = dict.fromkeys(it["reason"] for it in checks if it["result"] == "cannot_run")
    lines += [f"- Some cases cannot run: {it.rstrip('.')}." for it in refusals]
    print(f"{arm}: {len(checks)} checks in {seconds:.0f} s")
    return [*lines, ""]


def main() -> None:
    if len(sys.argv) != 2 or not all(map(shutil.which, ("llama-server", "cc"))):
        raise SystemExit(__doc__)
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    lines = [
        "# What `verify` finds in three engines",
        "",
        (
            "`scripts/conformance.py` writes this page from "
            "[`verify --arms`](correctness.md#a-whole-engine), on tiny models of synthetic weights "
            f"in f32. It ran on {os.cpu_count()} cores of an {processor and processor[1]}, so no "
            "Metal or CUDA kernel was checked. Each cause was confirmed: with a patch for it, a "
            "copy of the engine passes."
        ),
        "",
    ]
    for arm in ("mlx-lm", "transformers", "llama.cpp"):
        lines += section(sys.argv[1], arm)
    PAGE.write_text("\n".join(lines))


if __name__ == "__main__":
    main()
