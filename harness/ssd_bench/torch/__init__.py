"""The `transformers` arm, and the tracer of any PyTorch program."""
