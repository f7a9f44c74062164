"""The track on which a reader builds an engine: what is given, the solutions, the checkers, and `mine`."""
