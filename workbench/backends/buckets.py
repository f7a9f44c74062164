"""The sizes that a step is padded to, so that one recording serves many steps."""

from workbench.errors import whole_number


def bucket(size: int, smallest: int = 1) -> int:
    """The next power of two. A graph has fixed shapes, so every size in a bucket is padded to its top."""
    size = whole_number("The size", size, 0)
    return max(smallest, 1 << (size - 1).bit_length()) if size else 0
