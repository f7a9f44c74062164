"""Serving on several processes or machines, and running a function in a group of processes."""
