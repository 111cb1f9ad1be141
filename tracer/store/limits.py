"""How large a recording that is read may be. Recordings are mailed, so one may be made to exhaust its reader.

Each limit is at least five times what the writer makes of a run with 100,000 stacks, the most that it meets.
"""

from __future__ import annotations

import zlib

MOST_FILE_BYTES = 1_000_000_000
MOST_ROWS = {"samples": 5_000, "scans": 1_000}
MOST_ROWS_OF_OTHER_TABLES = 5_000_000
MOST_TEXT_BYTES = 32_000_000  # of one value, such as a sample's summary
MOST_FRAMES_OF_A_STACK = 10_000
MOST_SCAN_BYTES = 200_000_000  # unpacked
MOST_ROWS_OF_ALL_SCANS = 10_000_000  # owners and losses
MOST_HISTORY_VALUES = 300_000_000  # samples times sites


class TooLarge(Exception):
    """Its message says what is."""


def require(count: int, most: int, what: str) -> None:
    if count > most:
        raise TooLarge(f"it has more than {most:,} {what}")


def inflate(packed: bytes, most_bytes: int, what: str) -> bytes:
    """Stops at the limit, however far the stream would go on."""
    stream = zlib.decompressobj()
    data = stream.decompress(packed, most_bytes + 1)
    require(len(data), most_bytes, f"bytes in {what}")
    if not stream.eof:
        raise ValueError(f"{what} is cut short")
    return data
