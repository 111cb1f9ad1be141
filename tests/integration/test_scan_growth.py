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


@pytest.mark.parametrize("seed", range(GENERATED_PROGRAMS))
def test_the_structure_that_grows_is_named_and_no_other(build, start, tmp_path, seed):
    text, names = generate(seed)
    (source := tmp_path / "generated.cpp").write_text(text)
    program = build(source, f"-I{PROGRAMS}", "-O1")
    for name in names:
        child, history = start(program, name), Scans()
        for step, result in enumerate(scans(child.pid, STEPS)):
            assert result.lost == ()
            heap = history.add(result.as_heap(SECONDS_A_STEP * step))
            child.ask("more")
        growing = [owner.path for owner in heap.owners if owner.verdict == "growing"]
        assert len(growing) == 1 and name in growing[0], heap.owners
        child.end()
