"""Refuses, before any work is done, a command whose files would destroy each other."""

from __future__ import annotations

import os
import stat
from collections.abc import Hashable, Iterable, Mapping
from typing import Union

from tracer.files.places import CannotWrite

File = Union[str, os.PathLike[str], None]


def refuse_clashes(outputs: Mapping[str, File], inputs: Iterable[File] = ()) -> None:
    """`outputs` is by the option that names each. Files are compared by what they are, not by spelling."""
    read = {_identity(path): path for path in inputs if path}
    written: dict[Hashable, str] = {}
    for option, path in outputs.items():
        if not path or not (identity := _identity(path)):
            continue
        if identity in read:
            raise CannotWrite(
                f"{option} would write over {read[identity]}, which this command reads",
                "Choose another name.",
            )
        if identity in written:
            raise CannotWrite(
                f"{written[identity]} and {option} would both write {path}", "Give each a file of its own."
            )
        written[identity] = option


def real_name(path: str | os.PathLike[str]) -> str:
    try:
        return os.path.realpath(path)
    except OSError:  # The working directory has been deleted.
        return os.fspath(path)


def _identity(path: str | os.PathLike[str]) -> Hashable:
    """None for a device or a pipe, which any number of writers can share."""
    try:
        status = os.stat(path)
    except OSError:  # It does not exist yet. If it cannot, whoever opens it has the better message.
        return real_name(path)
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
