"""What ssd-bench runs inside Python: its arms, and the tracers that say what an engine does."""
