"""Shared by the tests and the benchmarks: real processes, simulated logs, traffic and faults."""
