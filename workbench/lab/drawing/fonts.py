"""Draw text in any script for which the machine has a font. matplotlib's own font has no Japanese, for example."""

import contextlib
import functools
import textwrap
import unicodedata
import warnings
from collections.abc import Iterator
from typing import Any

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from workbench.files import announce

_reported: set[str] = set()  # the characters that no font has, once the reader has been told


def wrapped(text: str, width: int, **options: Any) -> str:
    """`textwrap.fill`, where a Chinese, Japanese or Korean character counts as two columns."""
    padded = "".join(char + "\0" * (unicodedata.east_asian_width(char) in "WF") for char in text)
    return textwrap.fill(padded, width, **options).replace("\0", "")


def _missing_from(font_file: str, characters: set[str]) -> set[str]:
    font = font_manager.get_font(font_file)
    return {character for character in characters if not font.get_char_index(ord(character))}


@functools.cache
def _installed_fonts() -> dict[str, str]:
    """A file for each family, with plain sans-serif families first."""
    manager = font_manager.fontManager
    # matplotlib lists the fonts at its first import only, and keeps that list on disk.
    for file in sorted(set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}):
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # such as a font of bitmaps
            manager.addfont(file)
    fonts = [font for font in manager.ttflist if not font.name.startswith("Last Resort")]  # that one draws the boxes
    files: dict[str, str] = {}
    for font in sorted(fonts, key=lambda font: ("Sans" not in font.name, "Mono" in font.name, font.weight != 400)):
        files.setdefault(font.name, font.fname)
    return files


@functools.lru_cache(maxsize=64)
def _families_for(characters: frozenset[str]) -> tuple[list[str], set[str]]:
    """Font families that have these characters between them, and the characters that none has."""
    families = []
    missing = set(characters)
    for family, file in _installed_fonts().items():
        with contextlib.suppress(OSError, RuntimeError):  # it was uninstalled after matplotlib listed it
            if missing and (left := _missing_from(file, missing)) != missing:
                families.append(family)
                missing = left
    return families, missing


@contextlib.contextmanager
def fallback_fonts(figure: Figure) -> Iterator[None]:
    """Give the figure's texts the fonts that they need, for a block that draws it."""
    for axes in figure.axes:  # tick labels get their text only when they are asked for
        axes.get_xticklabels()
        axes.get_yticklabels()
    texts: list[Text] = figure.findobj(Text)
    needed: set[str] = set()
    for text in texts:
        if not text.get_text().isascii():
            characters = set(filter(str.isprintable, text.get_text()))
            needed |= _missing_from(font_manager.findfont(text.get_fontproperties()), characters)
    families, missing = _families_for(frozenset(needed)) if needed else ([], set())
    for text in texts if families else []:
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *families])))
    if new := missing - _reported:
        _reported.update(new)
        announce(
            f"warning: No font on this machine has {''.join(sorted(new)[:20])}, so charts show boxes there. "
            "Install one that does, such as Noto Sans for that script, and restart Python."
        )
    with warnings.catch_warnings():
        if missing:  # matplotlib would say it again for each character
            warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does not support")
        yield
