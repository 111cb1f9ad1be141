"""Demangles Rust, in both its schemes."""

from __future__ import annotations

import re

import rust_demangler  # type: ignore[import-untyped]

_LONGEST = 4096
_HASH = re.compile(r"::h[0-9a-f]{16}$")


def answer(name: str) -> str | None:
    try:
        return _HASH.sub("", rust_demangler.demangle(name)).replace("{closure:#", "{closure#")[:_LONGEST]
    except Exception:  # it raises many kinds on names that it does not understand
        return None
