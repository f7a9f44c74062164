"""Measuring: the take-turns loop, the machine, what gets timed, and a model's quality."""
