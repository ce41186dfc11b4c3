"""Results cached on disk between runs, keyed by the content of their inputs."""

import contextlib
import logging
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from muda_tf.storage.files import get_cache_directory

_log = logging.getLogger(__name__)
_TABLE = "CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB, checksum INTEGER)"


class Cache:
    """A named table of bytes. Losing it costs only time, so its errors never stop a job.

    SQLite makes each write atomic and lets several runs share the file.
    """

    def __init__(self, name: str, directory: Path | None = None) -> None:
        self.path = (directory or get_cache_directory()) / f"{name}.sqlite"
        self._is_usable = True

    def find(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        """Return the entries that exist and match their checksums."""
        requested = set(keys)

        def select_entries(database: sqlite3.Connection) -> dict[bytes, bytes]:
            query = "SELECT key, CAST(value AS BLOB), checksum FROM entries WHERE key = ?"
            rows = (row for key in requested for row in database.execute(query, [key]))
            return {key: value for key, value, crc in rows if crc == zlib.crc32(value or b"")}

        return (
            (self._run_transaction(select_entries) or {})
            if requested and self.path.exists()
            else {}
        )

    def store(self, entries: Mapping[bytes, bytes]) -> None:
        rows = [(key, value, zlib.crc32(value)) for key, value in entries.items()]
        statement = "INSERT OR REPLACE INTO entries VALUES (?, ?, ?)"
        if rows:
            self._run_transaction(lambda database: database.executemany(statement, rows))

    def _run_transaction[Result](
        self, action: Callable[[sqlite3.Connection], Result]
    ) -> Result | None:
        if not self._is_usable:
            return None
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with contextlib.closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                database.execute("PRAGMA synchronous = OFF")  # Checksums catch a torn write.
                database.execute(_TABLE)
                return action(database)
        except (sqlite3.OperationalError, OSError) as error:
            _log.warning("Continuing without the cache %s: %s.", self.path, error)
            self._is_usable = False
        except sqlite3.DatabaseError:
            _log.warning("The cache %s was corrupt, and will be rebuilt.", self.path)
            self.path.unlink(missing_ok=True)
        return None
