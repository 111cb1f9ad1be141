"""Says in one sentence what a verdict rests on."""

from __future__ import annotations

from tracer.model import Evidence
from tracer.text import format_bytes, format_duration

_SUBJECTS = {"trace": "Its recorded total", "scans": "From scan to scan it", "kernel": "The kernel's count"}
_PARTS = {"trace": "Its leading stack", "scans": "From scan to scan its leading kind of block"}
_BEYOND_DOUBT = 1e-6  # smaller chances say more about the model than about the target


def sentence(evidence: Evidence, descriptors: bool = False, is_of_a_part: bool = False) -> str:
    """A finding with several parts has the evidence of the leading one."""
    subject = (_PARTS if is_of_a_part else _SUBJECTS)[evidence.witness]
    size = abs(evidence.gain)
    amount = f"{size:,.0f} descriptors" if descriptors else format_bytes(size)
    change = "did not change" if size < 1 else f"{'rose' if evidence.gain > 0 else 'fell'} by {amount}"
    words = f"{subject} {change} in {format_duration(evidence.seconds)}"
    if evidence.rises or evidence.falls:
        words += f", with {_counted(evidence.rises, 'rise')} and {_counted(evidence.falls, 'fall')}"
    if evidence.chance < _BEYOND_DOUBT:
        return f"{words}; chance would do that less than once in a million runs."
    if evidence.chance <= 1 / 2:
        return f"{words}; chance would do that at most once in {1 / evidence.chance:,.0f} runs."
    return f"{words}."


def _counted(count: int, noun: str) -> str:
    return f"{f'{count:,}' if count else 'no'} {noun}{'s' if count > 1 else ''}"
