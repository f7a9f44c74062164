"""The operations that the forward pass is written in, and their implementations."""
