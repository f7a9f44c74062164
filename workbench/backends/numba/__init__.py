"""The CPU backend. Importing a kernel module chooses the instruction set, and compiles it the first time."""
