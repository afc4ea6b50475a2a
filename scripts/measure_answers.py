#!/usr/bin/env python3
"""The time and memory that `estimate`, `fit` and `verify --scan` take, and `llama-fit-params`.

    scripts/measure_answers.py target/release/ssd-bench [A_LARGE.gguf]

Run it with a Python that has mlx-lm, transformers and gguf, and with llama.cpp on the PATH. Without
a GGUF it writes a hollow one of Llama 3.3 70B's shape. Each command runs as an arm of a sweep, so
its memory is that of its whole process tree.
"""

import json
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
HYBRID = "--model qwen3.5-27b --tokens 128k"
ON_A_MAC = f"{HYBRID} --bits 4 --machine m4-pro-48gb"
DENSE = "--model {gguf} --tokens 32k --machine m4-max-64gb"
QUESTIONS = {
    "`estimate`, mlx-lm": f"estimate {ON_A_MAC} --arms mlx-lm,mlx-lm:step=512,mlx-lm:step=256",
    "`fit`, mlx-lm": f"fit {ON_A_MAC}",
    "`estimate`, transformers": f"estimate {HYBRID} --arms transformers",
    "`estimate`, llama.cpp": f"estimate {DENSE}",
    "`fit`, llama.cpp": f"fit {DENSE}",
}


def cost(binary: str, words: list[str], cache: str) -> str:
    """The median of three runs. `cache` is the folder for their dry runs."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["sh", "-c", 'exec "$@" > /dev/null', "sh", *words]
        arm = f"name = 'a'\ncommand = {json.dumps(command)}\nenv.XDG_CACHE_HOME = '{cache}'"
        Path(folder, "plan.toml").write_text(f"tokens = [1]\n[[arm]]\n{arm}")
        sweep = [binary, "sweep", "plan.toml", "--out", "out"]
        subprocess.run(sweep, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        lines = Path(folder, "out/samples.jsonl").read_text().splitlines()
    runs = [json.loads(line)["run"] for line in lines]
    seconds = statistics.median(run["wall_seconds"] for run in runs)
    peak = statistics.median(run["peak_bytes"] for run in runs)
    return f"{seconds:.2f} s, {peak / 2**20:,.0f} MiB"


def main() -> None:
    if len(sys.argv) < 2 or sys.platform != "linux" or not shutil.which("llama-fit-params"):
        raise SystemExit(f"On Linux: {__doc__}")
    binary = str(Path(sys.argv[1]).resolve())
    with tempfile.TemporaryDirectory() as folder:
        gguf = str(Path((sys.argv[2:] or [f"{folder}/70b.gguf"])[0]).resolve())
        if not sys.argv[2:]:
            shape = REPOSITORY / "assets/presets/llama-3.3-70b.json"
            writer = [sys.executable, str(REPOSITORY / "harness/synth_gguf.py")]
            subprocess.run([*writer, str(shape), gguf, "--hollow"], check=True)
        for name, line in QUESTIONS.items():
            words = [binary, *shlex.split(line.format(gguf=shlex.quote(gguf)))]
            words += ["--python", sys.executable]
            # Each repetition has a cache of its own, which is empty the first time.
            with tempfile.TemporaryDirectory() as caches:
                first = cost(binary, words, f"{caches}/{{rep}}")
                again = cost(binary, words, f"{caches}/{{rep}}")
            print(f"| {name} | {first} | {again} |")
        # A program that only copies the expected results leaves our own share of the time.
        subprocess.run([binary, "verify", "--export", f"{folder}/suite"], check=True)
        for scan in ("ssd", "gated-delta", "kda"):
            copy = f'cp {shlex.quote(folder)}/suite/{scan}/expected/* "$1"'
            words = [binary, "verify", "--scan", scan, "--", "sh", "-c", copy]
            words += ["{{cases}}", "{{results}}"]
            print(f"| `verify --scan {scan}` | {cost(binary, words, folder)} | |")
        peer = ["llama-fit-params", "-m", gguf, "-c", "32768", "--fit-print", "on"]
        print(f"| `llama-fit-params` | {cost(binary, peer, folder)} | |")


if __name__ == "__main__":
    main()
