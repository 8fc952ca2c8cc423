"""Measurements. From the tests folder, run one as `python -m benchmarks.NAME`."""
