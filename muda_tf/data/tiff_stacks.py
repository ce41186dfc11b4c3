"""Report multi-page TIFF files, of which only the first page is decoded."""

import logging
from collections.abc import Iterable

from muda_tf.data.batches import map_files
from muda_tf.data.decoding import find_header

_log = logging.getLogger(__name__)


def has_tiff_suffix(path: str) -> bool:
    return path.lower().endswith((".tif", ".tiff"))


def warn_of_tiff_stacks(paths: Iterable[str]) -> None:
    """Log one warning with the number of stacks among `paths`, if there are any."""
    tiff_paths = list(dict.fromkeys(filter(has_tiff_suffix, paths)))
    headers = zip(tiff_paths, map_files(find_header, tiff_paths), strict=True)
    if stacks := [path for path, header in headers if header and header.is_stack]:
        _log.warning(
            "Reading only the first page of %d multi-page TIFF files, such as %s. To use the "
            "other pages, save each as a file.",
            len(stacks),
            stacks[0],
        )
