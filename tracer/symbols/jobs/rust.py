"""Demangles Rust, in both its schemes."""

from __future__ import annotations

import rust_demangler  # type: ignore[import-untyped]

from tracer.symbols.suffixes import split_suffix

_LONGEST = 4096  # a short symbol can expand to megabytes, and nobody reads that far


def answer(name: str) -> str | None:
    try:
        readable: str = rust_demangler.demangle(name)
        return split_suffix(readable)[0].replace("{closure:#", "{closure#")[:_LONGEST]
    except Exception:  # it raises many kinds on names that it does not understand
        return None
