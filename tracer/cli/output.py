"""Delivers a rendered result, to standard output or to the file of -o."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from tracer.files import writing
from tracer.files.clashes import File, real_name, refuse_clashes
from tracer.files.places import CannotWrite
from tracer.files.signature import JOURNAL_SUFFIX

# The shell may have pointed it at one of the command's files.
_STANDARD_OUTPUT = {"standard output": "/proc/self/fd/1"}


def _is_standard_output(path: Path | None) -> bool:
    return path is None or str(path) == "-"


def _with_the_log(outputs: Mapping[str, File]) -> dict[str, File]:
    return {**outputs, "--log-file": click.get_current_context().meta.get("log_file")}


def check_output(path: Path | None, inputs: Iterable[File], force: bool = False) -> None:
    """Refuse at the start what `deliver` must not or could not do."""
    if path is None or _is_standard_output(path):
        refuse_clashes(_STANDARD_OUTPUT, inputs)
    else:
        refuse_clashes(_with_the_log({"-o": path}), inputs)
        writing.check(path, force)


def check_recording(
    path: Path | None, format_name: str, inputs: Iterable[File], others: Mapping[str, File] = {}
) -> None:
    """The same for a command that prints its result, and whose -o is a recording. `others` is by option."""
    from tracer.views.formats import is_named_like

    if path and is_named_like(format_name, path.name):
        raise click.UsageError(
            f"-o writes a recording, not {format_name}. The {format_name} goes to standard output: use "
            f"`> {path}` for that, and a name such as {path.name.partition('.')[0]}.leaktop for -o."
        )
    outputs = {
        "-o": path,
        "the journal of -o": path and f"{real_name(path)}{JOURNAL_SUFFIX}",
        **others,
    }
    inputs = list(inputs)
    refuse_clashes(outputs | _STANDARD_OUTPUT, inputs)
    refuse_clashes(_with_the_log(outputs), inputs)  # The log may share standard output.


@contextlib.contextmanager
def _writing_to_standard_output() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly
    except OSError as error:
        remedy = "Send it to a place that has room."
        raise CannotWrite(f"cannot write the output: {error.strerror}", remedy) from None


def deliver(content: bytes, path: Path | None = None, public: bool = False, force: bool = False) -> None:
    if path and not _is_standard_output(path):
        writing.write(path, content, public, force)
        return
    with _writing_to_standard_output():
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()


def print_json(content: dict[str, Any]) -> None:
    from tracer.views.document import render_json

    deliver(render_json(content).encode())


def print_text(text: str) -> None:
    deliver(f"{text}\n".encode(sys.stdout.encoding, "backslashreplace"))


def discard_unwritable_output() -> None:
    """Python would try again as it exits, and then put a status of its own in the place of ours."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
