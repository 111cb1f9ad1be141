"""The catalogue of blind spots, which scripts and the manual rely on."""

import importlib
import pkgutil
import re

from tests.support import ROOT
from tracer import blind_spots

AREAS = [
    importlib.import_module(f"tracer.blind_spots.{entry.name}")
    for entry in pkgutil.iter_modules(blind_spots.__path__)
]
CAUSES = [
    (name, value)
    for area in AREAS
    for name, value in vars(area).items()
    if isinstance(value, blind_spots.Cause)
]


def test_every_cause_has_a_code_of_its_own_and_a_remedy():
    codes = [cause.code for _, cause in CAUSES]
    assert len(set(codes)) == len(codes) > 0
    assert [code for code in codes if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", code)] == []
    assert [cause.code for _, cause in CAUSES if not cause.remedy] == []


def test_every_cause_is_used():
    source = "".join(path.read_text() for path in (ROOT / "tracer").rglob("*.py"))
    used = set(re.findall(r"\b[A-Z][A-Z0-9_]+\b(?! = )", source))
    assert {name for name, _ in CAUSES} - used == set()


def test_the_manual_lists_every_code_and_whether_it_could_hide_a_leak():
    *_, grave, mild = (ROOT / "docs" / "results.md").read_text().split("\n\n")
    listed = [(code, hides) for hides, text in (("yes", grave), ("", mild)) for code in text.split("`")[1::2]]
    wanted = {(cause.code, "yes" * cause.could_hide_leak) for _, cause in CAUSES}
    assert set(listed) == wanted, "run scripts/list-blind-spots"
