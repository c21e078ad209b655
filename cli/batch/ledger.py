"""Which lines a batch has, and which are done. It is in a temporary file, so memory is bounded."""

import sqlite3


class Ledger:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE TABLE names (custom_id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID;"
            "CREATE TABLE lines (id TEXT PRIMARY KEY, done INTEGER DEFAULT 0) WITHOUT ROWID;"
        )

    def first_line_with(self, custom_id: str, line: int) -> int:
        """`line` has this `custom_id`."""
        if self._db.execute(
            "INSERT OR IGNORE INTO names VALUES (?, ?)", (custom_id, line)
        ).rowcount:
            return line
        found = self._db.execute("SELECT line FROM names WHERE custom_id = ?", [custom_id])
        return int(found.fetchone()[0])

    def add(self, line_id: str) -> None:
        self._db.execute("INSERT OR IGNORE INTO lines (id) VALUES (?)", [line_id])

    def finish(self, line_id: str) -> None:
        self._db.execute("UPDATE lines SET done = 1 WHERE id = ?", [line_id])

    def is_done(self, line_id: str) -> bool | None:
        """None if the batch has no such line."""
        row = self._db.execute("SELECT done FROM lines WHERE id = ?", [line_id]).fetchone()
        return bool(row[0]) if row else None

    def close(self) -> None:
        self._db.close()
