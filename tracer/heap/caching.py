"""Remembers what has been worked out from a module's file, since each scan of a run asks again."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

from tracer.target.elf import Elf

_Answer = TypeVar("_Answer")


def per_file(function: Callable[[Elf], _Answer]) -> Callable[[Elf], _Answer]:
    """Unlike `functools.cache`, it does not keep the file open."""
    answers: weakref.WeakKeyDictionary[Elf, _Answer] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def remembering(elf: Elf) -> _Answer:
        if elf not in answers:
            answers[elf] = function(elf)
        return answers[elf]

    return remembering
