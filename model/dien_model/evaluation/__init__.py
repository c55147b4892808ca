"""Evaluation sets, metrics and their confidence intervals."""
