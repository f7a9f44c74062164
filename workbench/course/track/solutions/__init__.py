"""The reference for each stage: the checkers' oracle, and the stand-in for any part that a reader has not written.

The notebooks' folded solutions are this code without its annotations, and a test keeps the two the same.
"""
