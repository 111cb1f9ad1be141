"""Fetches a debug file with elfutils' client, which keeps it in the cache that gdb also uses."""

from __future__ import annotations

import ctypes
import errno
import os
from ctypes import POINTER, byref, c_char_p, c_int, c_void_p
from typing import Any

from tracer.symbols.jobs.cache import private_cache

_FIND = ("debuginfod_find_debuginfo", c_int, c_void_p, c_char_p, c_int, POINTER(c_char_p))
_begin: Any
_find: Any

try:
    # The host's client comes first: it knows where this distribution keeps its TLS certificates.
    _host = ctypes.CDLL("libdebuginfod.so.1")
    _begin = ctypes.CFUNCTYPE(c_void_p)(("debuginfod_begin", _host))
    _find = ctypes.CFUNCTYPE(*_FIND[1:])((_FIND[0], _host))
except OSError:
    from tracer.symbols.jobs.elfutils import function

    _begin, _find = function("debuginfod_begin", c_void_p), function(*_FIND)


def answer(build_id: str) -> tuple[str | None, int]:
    """The file's path, or an errno."""
    if not (cache := private_cache()):
        return None, errno.EACCES
    os.environ["DEBUGINFOD_CACHE_PATH"] = str(cache)
    path = c_char_p()
    status = _find(_begin(), build_id.encode(), 0, byref(path))
    return (os.fsdecode(path.value), 0) if status >= 0 and path.value else (None, -status)
