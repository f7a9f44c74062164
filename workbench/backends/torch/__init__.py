"""The GPU backend. The same code runs on the CPU, which is how it is tested without a GPU."""

from workbench.errors import require

require("torch", "The torch backend")
