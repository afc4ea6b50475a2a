"""One prefill through llama.cpp's llama-bench, which draws its own random tokens."""

import argparse
import json
import os
import shutil
import subprocess
import sys

import worker_lines


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--model", required=True, help="a GGUF file")
    flags.add_argument("--tokens", required=True)
    args = flags.parse_args()
    if not shutil.which("llama-bench"):
        raise SystemExit("llama-bench is not on the PATH: build llama.cpp with -DGGML_NATIVE=ON")

    # `-lm none` reads the weights into the process, as the built-in arms do.
    command = ["llama-bench", "-m", args.model, "-p", args.tokens, "-t", str(os.cpu_count())]
    command += ["-n", "0", "-r", "1", "-lm", "none", "--no-warmup", "--progress", "-o", "json"]
    phases, pipe = worker_lines.Phases(), subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as bench:
        for line in bench.stderr or ():
            sys.stderr.write(line)
            if "prompt run 1/1" in line:
                phases.end("load", children=[bench.pid])
        output = bench.stdout.read() if bench.stdout else ""
    if bench.returncode:
        raise SystemExit(f"llama-bench exited with status {bench.returncode}")

    (run,) = json.loads(output)
    worker_lines.emit("marker", text=f"llama-bench prefilled {run['n_prompt']} tokens")
    device = f"{run['backends']}, {run['n_threads']} threads"
    worker_lines.emit(
        "result",
        tokens=run["n_prompt"],
        prefill_seconds=run["avg_ns"] / 1e9,
        weights_bytes=run["model_size"],
        engine={"name": "llama.cpp", "version": run["build_commit"], "device": device},
    )


if __name__ == "__main__":
    main()
