"""The lessons' plumbing: parameters and results, charts, live controls and exercise checks."""
