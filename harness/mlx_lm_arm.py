"""Starts the `mlx-lm` arm."""

from ssd_bench.mlx import arm

arm.main()
