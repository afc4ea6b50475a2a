"""The `transformers` arm as a command."""

from ssd_bench.torch import arm

arm.main()
