"""Finds what the build compiled from bpf/ and native/."""

from __future__ import annotations

from pathlib import Path

from tracer.errors import LeaktopError


def built(name: str) -> Path:
    path = Path(__file__).parent / "_built" / name
    if not path.exists():
        raise LeaktopError(
            f"This copy of leaktop lacks its compiled part {name}.",
            "Install it with pip; in a checkout, run scripts/setup.",
        )
    return path
