"""`workbench bench`, the peers that it races, and the check of a GPU."""
