"""Fetches a debug file with elfutils' client, which keeps it in the cache that gdb also uses."""

from __future__ import annotations

import ctypes
import errno
import os
from ctypes import byref, c_char_p, c_void_p

from tracer.symbols.jobs.cache import private_cache

try:
    # The host's client comes first: it knows where this distribution keeps its TLS certificates.
    _client = ctypes.CDLL("libdebuginfod.so.1")
except OSError:
    from tracer.symbols.jobs.elfutils import library as _client


def answer(build_id: str) -> tuple[str | None, int]:
    """The file's path, or an errno."""
    if not hasattr(_client, "debuginfod_begin"):  # the rpm and the deb carry none
        return None, errno.ELIBACC
    if not (cache := private_cache()):
        return None, errno.EACCES
    os.environ["DEBUGINFOD_CACHE_PATH"] = str(cache)
    _client.debuginfod_begin.restype = c_void_p
    connection, path = c_void_p(_client.debuginfod_begin()), c_char_p()
    status = _client.debuginfod_find_debuginfo(connection, build_id.encode(), 0, byref(path))
    return (os.fsdecode(path.value), 0) if status >= 0 and path.value else (None, -status)
