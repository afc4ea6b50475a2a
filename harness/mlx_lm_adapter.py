"""The `mlx-lm` arm as a command. It feeds the whole prompt at once, and `--step` is its scan's."""

import sys

from ssd_bench.mlx import arm

WHOLE = str(2**24)
flags = [it.replace("--step", "--chunk", 1) if it.startswith("--step") else it for it in sys.argv]
arm.main(["--step", WHOLE, "--chunk", WHOLE, *flags[1:]])
