"""Studies that need code of their own, and benchmarks. Run them from the repository root with `python -m`."""
