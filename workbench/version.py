"""The release number, which packaging and results files both read."""

__version__ = "0.2.0"
