"""Models that stay loaded between the races of a playground."""

import functools

from workbench.files import Stamp
from workbench.model.model import Model
from workbench.sources.loader import load, stamp


@functools.lru_cache(maxsize=3)
def _load(source: str, weight_type: str | None, _stamp: Stamp) -> Model:
    return load(source, weight_type)


def load_once(source: str, weight_type: str | None) -> Model:
    """It is loaded again only if its file has changed."""
    return _load(source, weight_type, stamp(source))
