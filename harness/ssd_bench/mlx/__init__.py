"""The `mlx-lm` arm."""
