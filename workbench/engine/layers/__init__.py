"""The kinds of layer beside Llama's, which is in `engine/forward.py`. Each is written in the same operations."""
