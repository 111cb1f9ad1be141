"""Where the gate's set and its filter put a block."""

import subprocess

import pytest

from tests.support import PROGRAMS, ROOT, require_tool


@pytest.fixture
def place(tmp_path):
    require_tool("gcc")
    program = tmp_path / "places"  # not kept, as the gate's headers change
    flags = ["-O2", "-Wall", "-Werror", "-Wno-unused-function", "-Inative/gate", "-Ibpf"]
    subprocess.run(["gcc", *flags, PROGRAMS / "address_places.c", "-o", program], cwd=ROOT, check=True)

    def outcomes(blocks, strides):
        lines = subprocess.check_output([program, str(blocks), *map(str, strides)], text=True).splitlines()
        return dict(zip(strides, (tuple(map(int, line.split())) for line in lines)))

    return outcomes


def test_evenly_spaced_blocks_are_told_apart_and_crowd_no_lines(place):
    chunks = [8, *range(16, 4097, 16)]
    powers = [(1 << shift) + extra for shift in range(11, 28) for extra in (0, 16, 4096)]
    blocks = 1 << 17  # from so many on, samples are thinned
    outcomes = place(blocks, chunks + powers)
    assert len(outcomes) > 100
    for stride, (dropped, confused, _) in outcomes.items():
        assert dropped < 0.005 * blocks and not confused, stride


def test_a_megabyte_of_heap_needs_five_kilobytes_of_the_filter(place):
    assert place(1 << 14, [64])[64][2] * 64 < 5000
