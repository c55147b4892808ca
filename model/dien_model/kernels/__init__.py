"""Fused twins of the network: all of DIEN for a CPU, and the recurrence for CUDA. Each is tested against `network`."""
