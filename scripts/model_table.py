#!/usr/bin/env python3
"""Writes the table in docs/models.md: the longest prompt that `fit` finds for each model and Mac.

It runs the binary that SSD_BENCH names, or else the `ssd-bench` on the PATH.
"""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs/models.md"
BINARY = os.environ.get("SSD_BENCH", "ssd-bench")
MACS = ["M4 16GB", "M4 Pro 24GB", "M4 32GB", "M4 Pro 48GB", "M4 Max 128GB"]
MODELS = [
    "llama-3.2-3b",
    "qwen3-4b-2507",
    "llama-3.1-8b",
    "qwen3-14b",
    "gpt-oss-20b",
    "mistral-small-3.2-24b",
    "gemma-4-26b-a4b",
    "gemma-3-27b",
    "qwen3.5-27b",
    "qwen3-30b-a3b",
    "glm-4.7-flash",
    "nemotron-3-nano-30b-a3b",
    "qwen3.5-35b-a3b",
    "llama-3.3-70b",
    "qwen3-next-80b-a3b",
]


def fit(model: str, mac: str) -> dict[str, Any]:
    words = [BINARY, "fit", "--json", "--model", model, "--machine", mac]
    words += ["--bits", "4", "--generate", "1k"]
    done = subprocess.run(words, stdout=subprocess.PIPE, check=False)
    # It exits 1 where nothing fits.
    if done.returncode > 1:
        done.check_returncode()
    return json.loads(done.stdout)


def cell(answer: dict[str, Any]) -> str:
    best = answer["choices"][0]
    if not (best["fits"] and best["lossless"]):
        return "no"
    tokens, step = best["tokens"], best["arm"].partition("step=")[2]
    return (f"{tokens // 1024}k" if tokens >= 1024 else str(tokens)) + f" ({step})" * bool(step)


def main() -> None:
    # One model's Macs take turns, so that they share its dry runs.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        answers = list(pool.map(lambda model: [fit(model, mac) for mac in MACS], MODELS))
    rows = [["model", *MACS], ["---", *["--:"] * len(MACS)]]
    rows += [[f"`{model}`", *map(cell, row)] for model, row in zip(MODELS, answers, strict=True)]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    method = answers[0][0]["methods"][0]
    versions = re.findall(r"^mlx-lm [\d.]+|MLX [\d.]+(?= on )", method)
    tool = subprocess.check_output([BINARY, "--version"], text=True).strip()
    heading = "## The longest prompt"
    text = f"{heading}\n\nPredicted by {tool}, for {' and '.join(versions)}.\n\n{table}\n"
    PAGE.write_text(PAGE.read_text().partition(heading)[0] + text)


if __name__ == "__main__":
    main()
