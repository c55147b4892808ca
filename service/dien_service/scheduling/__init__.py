"""Admission control, batching and timeouts."""
