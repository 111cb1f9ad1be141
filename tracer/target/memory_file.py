"""Files that live in memory alone, and are charged to whoever fills them."""

from __future__ import annotations

import ctypes
import os
from typing import BinaryIO

_MFD_CLOEXEC = 1


def memory_file(name: str) -> BinaryIO:
    # Pythons that were built against an old glibc, as conda's are, lack os.memfd_create.
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "r+b")
