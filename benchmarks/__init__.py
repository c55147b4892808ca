"""Run each from the repository root, as `python -m benchmarks.NAME`. docs/benchmarks.md has the results."""
