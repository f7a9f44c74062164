"""Text in other scripts on a chart."""

import pytest
from matplotlib import font_manager
from matplotlib.figure import Figure

from workbench.lab import charts
from workbench.lab.drawing import fonts, style
from workbench.results.format import Measurement

pytestmark = pytest.mark.filterwarnings("error")  # matplotlib warns of each character that it draws as a box
# DejaVu Sans lacks this letter, and the STIX fonts, which also come with matplotlib, have it.
LETTER = "\N{MATHEMATICAL BOLD FRAKTUR CAPITAL A}"


def test_a_character_comes_from_another_font_in_our_charts_and_in_a_readers(capsys):
    ours = charts.bars([Measurement(arm=LETTER, metric=LETTER, unit="ms", samples=[1])], LETTER)
    readers = Figure()
    readers.subplots().bar([LETTER], [1])  # its only such text is a tick label, which has no text until it is drawn
    for figure in (readers, ours):
        assert style.render(figure) and style.render(figure, "svg")
    assert capsys.readouterr() == ("", "")


def test_a_font_that_was_installed_after_matplotlib_made_its_list_is_found(monkeypatch, capsys):
    listed = font_manager.fontManager.ttflist
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [font.fname for font in listed if "STIX" in font.name])
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [font for font in listed if font.name == "DejaVu Sans"])
    monkeypatch.setattr(fonts, "_installed_fonts", fonts._installed_fonts.__wrapped__)
    monkeypatch.setattr(fonts, "_families_for", fonts._families_for.__wrapped__)
    assert style.render(style.canvas(LETTER)[0]) and capsys.readouterr() == ("", "")


def test_a_character_that_no_font_has_is_named_once(monkeypatch, capsys):
    monkeypatch.setattr(fonts, "_installed_fonts", dict)
    for _ in range(2):
        style.render(style.canvas("ᬅ")[0])
    assert capsys.readouterr().err.count("No font on this machine has ᬅ") == 1


def test_a_wide_character_takes_two_columns():
    assert fonts.wrapped("注意の重み abc", 6).splitlines() == ["注意の", "重み", "abc"]
