"""Demangles C++ with the host's libstdc++, as gdb and valgrind spell it, and Rust in both its schemes."""

from __future__ import annotations

import ctypes
import re

import rust_demangler  # type: ignore[import-untyped]

_LONGEST = 4096
_RUST_LEGACY = re.compile(r"_ZN.*17h[0-9a-f]{16}E")
_RUST_HASH = re.compile(r"::h[0-9a-f]{16}$")

_cxa_demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
_cxa_demangle.restype = ctypes.c_void_p
_free = ctypes.CDLL(None).free
_free.argtypes = [ctypes.c_void_p]


def _cpp(name: str) -> str | None:
    text = _cxa_demangle(name.encode(), None, None, None)
    if not text:
        return None
    readable = ctypes.string_at(text).decode("utf-8", "backslashreplace")
    _free(text)
    return readable


def _rust(name: str) -> str | None:
    try:
        return _RUST_HASH.sub("", rust_demangler.demangle(name)).replace("{closure:#", "{closure#")
    except Exception:  # it raises many kinds on names that it does not understand
        return None


def answer(name: str) -> str | None:
    readable = _rust(name) if name.startswith("_R") or _RUST_LEGACY.fullmatch(name) else _cpp(name)
    return readable[:_LONGEST] if readable else None
