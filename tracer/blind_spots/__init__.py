"""The catalogue of what a run can fail to see.

Each module of this package lists the causes of one area. Code that meets one calls the entry with the
details, which gives the `BlindSpot` that snapshots carry: `tracing.BLOCK_TABLE_FULL(count=12)`.
docs/results.md lists every code for users.
"""

from __future__ import annotations

from typing import NamedTuple


class BlindSpot(NamedTuple):
    """One thing that a run could not see or had to drop. Its text may quote the target: escape it."""

    code: str | None  # None in recordings of format 1, which have only the sentence
    sentence: str
    remedy: str = ""
    could_hide_leak: bool = False

    @property
    def text(self) -> str:
        return f"{self.sentence} {self.remedy}".strip()

    def in_process(self, pid: int) -> BlindSpot:
        return self._replace(sentence=f"Process {pid}: {self.sentence}")


class Cause(NamedTuple):
    """An entry of the catalogue. Scripts match on `code`, so it never changes once released.

    `sentence` and `remedy` are templates for `str.format`.

    `could_hide_leak` makes --fail-on-leak fail. Set it where there is evidence that a leak could go on
    without any finding. Leave it off where a leak would still be found, if with rougher figures or fewer
    names, and for whatever an ordinary run of a healthy program meets.
    """

    code: str
    sentence: str
    remedy: str
    could_hide_leak: bool = False

    def __call__(self, **details: object) -> BlindSpot:
        sentence, remedy = (text.format(**details).strip() for text in (self.sentence, self.remedy))
        return BlindSpot(self.code, sentence, remedy, self.could_hide_leak)
