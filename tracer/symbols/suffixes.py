"""What compilers and linkers append to a function's name. It changes from build to build."""

from __future__ import annotations

import re

_PIECE = r"\.(?:cold|isra|part|constprop|lto_priv|llvm|localalias|__uniq|\d+)"
_SUFFIX = re.compile(
    rf"""(?:
        {_PIECE}                # a clone or a part of the function, in a symbol: f.constprop.0
        | [ ]\[clone[ ][^]]*\]  # the same, demangled
        | ::h[0-9a-f]{{16}}     # Rust's hash
    )*(?:@.*)?$                 # a symbol's version: f@@LIB_2
    """,
    re.VERBOSE,
)
_ABI_TAG = re.compile(r"\[abi:\w+\]")


def split_suffix(name: str) -> tuple[str, str]:
    """Of a symbol or a demangled name. A name is never all suffix."""
    match = _SUFFIX.search(name, 1)
    return (name[: match.start()], match[0]) if match else (name, "")


def without_marks(function: str) -> str:
    """A demangled name as the source has it, without its suffix or tags such as `[abi:cxx11]`."""
    return _ABI_TAG.sub("", split_suffix(function)[0])
