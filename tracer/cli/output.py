"""Delivers a rendered result, to standard output or to the file of -o."""

from __future__ import annotations

import sys
from pathlib import Path

from tracer.errors import LeaktopError


def deliver(content: bytes, path: Path | None = None) -> None:
    try:
        if path is None or str(path) == "-":
            sys.stdout.buffer.write(content)
            sys.stdout.buffer.flush()
        elif path.is_file() and _starts_like_a_recording(path):
            raise LeaktopError(f"{path} is a recording, and -o would destroy it", "Choose another name.")
        else:
            path.write_bytes(content)
    except BrokenPipeError:
        raise  # click ends quietly
    except OSError as error:
        remedy = "Choose a place that you may write to and that has room."
        raise LeaktopError(f"cannot write {path or 'the output'}: {error.strerror}", remedy) from None


def print_text(text: str) -> None:
    deliver(f"{text}\n".encode(sys.stdout.encoding, "backslashreplace"))


def _starts_like_a_recording(path: Path) -> bool:
    from tracer.store.schema import HEADER_BYTES, is_recording

    with path.open("rb") as file:
        return is_recording(file.read(HEADER_BYTES))
