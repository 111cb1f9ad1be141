"""Repeated scans name the one owner that grows."""

import os

import pytest

from tests.generated_programs import generate
from tests.scanning import scans
from tests.support import PROGRAMS
from tracer.analysis.scans import Scans

pytestmark = pytest.mark.usefixtures("root")

GENERATED_PROGRAMS = int(os.environ.get("LEAKTOP_GENERATED_PROGRAMS", 1))
STEPS, SECONDS_A_STEP = 10, 4

# Programs whose sizes happen to coincide, each with the structure whose growth shows it.
COINCIDENCES = {
    "an object has the size and the links of its ring's nodes": (12, ["structure_0"]),
    "strings keep the links of a queue's former nodes": (34, ["structure_3"]),
    "a tree is too rare among its size for its links to be learnt": (42, ["structure_3"]),
}
CASES = {f"seed {seed}": (seed, None) for seed in range(GENERATED_PROGRAMS)} | COINCIDENCES


@pytest.mark.parametrize(("seed", "chosen"), CASES.values(), ids=CASES)
def test_the_structure_that_grows_is_named_and_no_other(build, start, tmp_path, seed, chosen):
    text, names = generate(seed)
    (source := tmp_path / "generated.cpp").write_text(text)
    program = build(source, f"-I{PROGRAMS}", "-O1")
    for name in chosen or names:
        child, history = start(program, name), Scans()
        for step, result in enumerate(scans(child.pid, STEPS)):
            assert result.lost == ()
            heap = history.add(result.as_heap(SECONDS_A_STEP * step))
            child.ask("more")
        growing = [owner.path for owner in heap.owners if owner.verdict == "growing"]
        assert len(growing) == 1 and name in growing[0], heap.owners
        child.end()
