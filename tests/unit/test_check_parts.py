"""The books that a check keeps, and its line between the system and the code under test."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracer.engine.recording.callers import Location, RawStack
from tracer.engine.tap.ledger import Entries, Ledger
from tracer.engine.tap.spans import Spans
from tracer.model import Frame
from tracer.session.check.system import System

REPORTS = st.lists(st.tuples(st.integers(1, 6), st.booleans()), max_size=12)  # address, and whether allocated


def add(ledger, truth, reports, serials):
    rows = [(address, next(serials) if is_allocated else 0) for address, is_allocated in reports]
    truth.update(rows)
    addresses, numbers = np.array(rows, np.uint64).reshape(-1, 2).T
    ledger.add(Entries(addresses, numbers, numbers, numbers, np.zeros(len(rows))))


@given(st.lists(st.tuples(REPORTS, st.sampled_from(["", "read", "fork"]))))
def test_ledgers_agree_with_dictionaries_through_forks(steps):
    books, serials = [(Ledger(), {})], iter(range(1, 10**6))
    for index, (reports, then) in enumerate(steps):
        ledger, truth = books[index % len(books)]
        add(ledger, truth, reports, serials)
        if then == "read":
            ledger.blocks()
        elif then == "fork":
            books.append((Ledger(ledger), dict(truth)))
    for ledger, truth in books:
        blocks = ledger.blocks()
        assert list(zip(blocks.address, blocks.serial)) == sorted(item for item in truth.items() if item[1])


@given(st.lists(st.one_of(st.integers(1, 40), st.none())))
def test_spans_never_overlap_and_all_come_back(requests):
    spans, taken = Spans(100), {}
    for count in requests:
        if count is None and taken:
            del taken[first := min(taken)]
            spans.give_back(first)
        elif count and (first := spans.take(count)) is not None:
            assert all(first + count <= other or other + size <= first for other, size in taken.items())
            assert first + count <= 100
            taken[first] = count
    for first in taken:
        spans.give_back(first)
    assert spans.take(100) == 0


LIBC, PYTHON = "/usr/lib64/libc.so.6", "/opt/conda/bin/python3.11"
LIBRARY = "/opt/conda/lib/python3.11"


@pytest.mark.parametrize(
    ("paths", "is_the_systems"),
    [
        ([LIBC, "/usr/bin/sort"], True),
        (["/jail/usr/bin/sort"], True),
        ([LIBC, "/home/me/build/test"], False),
        (["/usr/local/bin/tool"], False),
        (["/usr/src/app/test"], False),
        ([PYTHON, "/home/me/test.py"], True),
        (
            [
                "/opt/conda/lib/libreadline.so.8",
                f"{LIBRARY}/lib-dynload/readline.cpython-311.so",
                "/home/me/test.py",
            ],
            True,
        ),
        ([f"{LIBRARY}/site-packages/mine.so", PYTHON], False),
        (["/opt/conda/lib/mine.cpython-311.so", PYTHON], False),
        (["/usr/lib/python3/dist-packages/htcondor.so", "/home/me/test.py"], False),
        (["/usr/lib/python3/dist-packages/apt_pkg.so", "/usr/lib/python3/dist-packages/apt.py"], True),
        (["/usr/lib64/libffi.so.8", "/home/me/test.py"], False),
    ],
)
def test_what_is_the_systems(paths, is_the_systems):
    def frame(path):
        if path.endswith(".py"):
            return Frame("f", None, None, path, 1, "python")
        return Location(SimpleNamespace(path=path), 0)

    system = System("/jail", None, [SimpleNamespace(path=PYTHON)])
    assert system.has(RawStack("heap", "malloc", tuple(map(frame, paths)), True)) == is_the_systems
