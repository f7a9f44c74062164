"""Charts of results and pictures of ideas, in one style."""
