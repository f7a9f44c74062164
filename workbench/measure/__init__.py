"""Timing, interleaved comparisons, cost estimates and results files."""
