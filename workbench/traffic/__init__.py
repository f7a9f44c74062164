"""Requests to serve: workloads, public traces, the load driver, and the search for the highest rate."""
