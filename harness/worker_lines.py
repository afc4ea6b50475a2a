"""The JSON lines that ssd-bench reads, for an adapter of your own."""

from ssd_bench.protocol import Feed, Markers, Phases, emit, parser, process_memory, run_sample

__all__ = ["Feed", "Markers", "Phases", "emit", "parser", "process_memory", "run_sample"]
