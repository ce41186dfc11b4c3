"""Find installed fonts for the characters in users' names."""

import contextlib
import functools
import logging

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

_log = logging.getLogger(__name__)

_families = ["DejaVu Sans"]


def get_families() -> list[str]:
    """Return the font families that cover every character that `can_draw` has accepted."""
    return list(_families)


@functools.cache
def can_draw(character: str) -> bool:
    """Return whether an installed font has `character`, and add that font to the families."""
    if not character.isprintable():
        return False
    if any(_has_glyph(family, character) for family in _families):
        return True
    family = next(
        (name for name in _list_installed_families() if _has_glyph(name, character)), None
    )
    if family:
        _families.append(family)
    else:
        _warn_once()
    return family is not None


@functools.cache
def _list_installed_families() -> list[str]:
    """Return sans-serif families first, to match the default."""
    manager = font_manager.fontManager
    # Matplotlib's list on disk misses the fonts that were installed after its first use.
    for path in set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}:
        with contextlib.suppress(OSError, RuntimeError):
            manager.addfont(path)
    # Last Resort has a placeholder glyph for every character.
    names = [name for name in manager.get_font_names() if "LastResort" not in name.replace(" ", "")]
    return sorted(names, key=lambda name: ("Sans" not in name, name))


def _has_glyph(family: str, character: str) -> bool:
    faces = [face for face in font_manager.fontManager.ttflist if face.name == family]
    regular = min(faces, key=lambda face: (face.style != "normal", face.weight != 400))
    try:
        return FT2Font(regular.fname).get_char_index(ord(character)) > 0
    except OSError, RuntimeError:
        return False


@functools.cache
def _warn_once() -> None:
    _log.warning(
        "No installed font has some characters of the class names, so the figures show escape "
        "sequences. Install one that does, such as Noto Sans CJK, and run `muda report`."
    )
