"""Results: the file format, data frames, statistics, and the comparison of runs."""
