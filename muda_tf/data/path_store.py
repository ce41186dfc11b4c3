"""A list of paths on disk, so that its length does not affect memory use."""

import sqlite3
import weakref
from collections.abc import Iterator


class PathStore:
    """The part of `list[str]` that a directory scan needs, in a temporary SQLite database."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # Deleted on close, and paged to disk when large.
        self._database.execute("CREATE TABLE paths (path BLOB)")
        self._order, self._path_count = "rowid", 0
        weakref.finalize(self, self._database.close)

    def __len__(self) -> int:
        return self._path_count

    def __iter__(self) -> Iterator[str]:
        for (path,) in self._database.execute(f"SELECT path FROM paths ORDER BY {self._order}"):
            yield path.decode(errors="surrogatepass")

    def append(self, path: str) -> None:
        # UTF-8 preserves the order of code points, including the surrogates of undecodable names.
        self._database.execute(
            "INSERT INTO paths VALUES (?)", [path.encode(errors="surrogatepass")]
        )
        self._path_count += 1

    def sort(self) -> None:
        self._order = "path"
