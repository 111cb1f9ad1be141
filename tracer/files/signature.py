"""How a recording is told from other files, by its first bytes."""

from __future__ import annotations

SQLITE_MAGIC = b"SQLite format 3\0"
HEADER_BYTES = 100
APPLICATION_ID = int.from_bytes(b"LKTP", "big")
_APPLICATION_ID_FIELD = slice(68, 72)  # of SQLite's header
JOURNAL_SUFFIX = "-journal"  # SQLite keeps a file of that name beside it, to undo a commit that is cut short.


def is_recording(header: bytes) -> bool:
    return header.startswith(SQLITE_MAGIC) and (
        int.from_bytes(header[_APPLICATION_ID_FIELD], "big") == APPLICATION_ID
    )
