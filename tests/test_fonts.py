import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from muda_tf.figures import fonts
from muda_tf.figures.canvas import (
    create_figure,
    get_literal_text_style,
    render_figure,
    shorten_name,
)

# A Tangut character, which almost no machine has a font for.
RARE_CHARACTER = "\U00017000"


@pytest.fixture
def system_fonts(monkeypatch):
    """Only Matplotlib's own fonts, and the files that the test adds to this list."""
    installed, manager = [], font_manager.fontManager
    bundled = [font for font in manager.ttflist if "mpl-data" in font.fname]
    monkeypatch.setattr(manager, "ttflist", bundled)
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: installed)
    monkeypatch.setattr(fonts, "_families", ["DejaVu Sans"])
    caches = (fonts.can_draw, fonts._list_installed_families, fonts._warn_once)
    for cache in caches:
        cache.cache_clear()
    yield installed
    for cache in caches:
        cache.cache_clear()


def save_square_font(path):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for point in [(0, 1000), (1000, 1000), (1000, 0)]:
        pen.lineTo(point)
    pen.closePath()
    font = FontBuilder(1000)
    font.setupGlyphOrder([".notdef", "square"])
    font.setupCharacterMap({ord(RARE_CHARACTER): "square"})
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    font.setupHorizontalMetrics({".notdef": (1000, 0), "square": (1000, 0)})
    font.setupHorizontalHeader(ascent=1000, descent=0)
    font.setupNameTable({"familyName": "Squares", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)


@pytest.mark.filterwarnings("error")
def test_figure_uses_any_installed_font_that_has_the_character(system_fonts, tmp_path):
    save_square_font(path := str(tmp_path / "squares.ttf"))
    system_fonts.append(path)
    figure = create_figure(1, 1)
    figure.text(0.2, 0.2, shorten_name(RARE_CHARACTER), fontsize=36, **get_literal_text_style())
    dark_fraction = (np.asarray(render_figure(figure)) < 128).mean()
    assert dark_fraction == pytest.approx(
        0.25, abs=0.02
    )  # 36 points are half of the figure's side.


def test_shorten_name_escapes_characters_without_a_font(system_fonts, caplog):
    assert shorten_name("猫 é\n") == "\\u732b é\\n" and shorten_name("狗") == "\\u72d7"
    assert caplog.text.count("No installed font") == 1
