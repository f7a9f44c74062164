"""The release number, which packaging and results files both read."""

__version__ = "0.1.0"
