"""The CPU backend. Making the first engine chooses the instruction set, and compiles it once for the machine."""
