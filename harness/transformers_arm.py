"""Starts the `transformers` arm."""

from ssd_bench.torch import arm

arm.main()
