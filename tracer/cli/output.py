"""Delivers a rendered result, to standard output or to the file of -o."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path

from tracer.files import writing
from tracer.files.clashes import File, refuse_clashes, with_standard_output
from tracer.files.places import CannotWrite


def _is_standard_output(path: Path | None) -> bool:
    return path is None or str(path) == "-"


def check_output(path: Path | None, inputs: Iterable[File], force: bool = False) -> None:
    """Refuse at the start what `deliver` must not or could not do."""
    if path is None or _is_standard_output(path):
        refuse_clashes(with_standard_output({}), inputs)
    else:
        refuse_clashes({"-o": path}, inputs)
        writing.check(path, force)


def deliver(content: bytes, path: Path | None = None, public: bool = False, force: bool = False) -> None:
    if path and not _is_standard_output(path):
        writing.write(path, content, public, force)
        return
    try:
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise  # click ends quietly
    except OSError as error:
        remedy = "Send it to a place that has room."
        raise CannotWrite(f"cannot write the output: {error.strerror}", remedy) from None


def print_text(text: str) -> None:
    deliver(f"{text}\n".encode(sys.stdout.encoding, "backslashreplace"))
