"""What a scan of the heap cannot see."""

from collections.abc import Iterable

from tracer.blind_spots import BlindSpot, Cause

HEAP_NOT_CHECKED = Cause(
    "heap-not-checked",
    "{sentence}",
    "",
    could_hide_leak=True,
)
HEAP_PARTLY_CHECKED = Cause(
    "heap-partly-checked",
    "{sentence}",
    "",
)


def from_sentences(sentences: Iterable[str], checked: bool) -> tuple[BlindSpot, ...]:
    cause = HEAP_PARTLY_CHECKED if checked else HEAP_NOT_CHECKED
    return tuple(cause(sentence=sentence) for sentence in sentences)
