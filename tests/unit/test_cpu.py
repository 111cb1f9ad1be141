"""Only the parts of an XSAVE area that its header names hold registers."""

import numpy as np
import pytest

from tracer.target import cpu

COMPACTED = 1 << 63
# A byte within each part, by the sizes in the kernel's asm/fpu/types.h: x87, SSE, AVX, MPX and AVX-512.
WITH_AVX512 = {0: 32, 1: 160, 2: 576, 5: 832, 6: 896, 7: 1408}
WITH_MPX_TOO = {0: 32, 1: 408, 2: 824, 3: 832, 4: 896, 5: 960, 6: 1528, 7: 2552}


def area_of(places, in_use, form):
    area = np.zeros(336, np.uint64)
    area[[at // 8 for at in places.values()]] = [1000 + part for part in places]
    area[64:66] = in_use, form
    return area


def parts_in(words):
    return {word - 1000 for word in words.tolist() if 1000 <= word < 1008}


@pytest.mark.parametrize("places", [WITH_AVX512, WITH_MPX_TOO])
def test_a_compacted_area_gives_just_the_parts_in_use(monkeypatch, places):
    monkeypatch.setattr(cpu, "cpu_flags", lambda: {"xsave"})
    form = COMPACTED | sum(1 << part for part in places)
    for in_use in range(256):
        expected = {part for part in places if in_use >> part & 1}
        assert parts_in(cpu.saved_vectors(area_of(places, in_use, form))) == expected


def test_a_part_whose_place_is_unknown_is_kept(monkeypatch):
    monkeypatch.setattr(cpu, "cpu_flags", lambda: {"xsave"})
    assert parts_in(cpu.saved_vectors(area_of(WITH_AVX512, 1 << 7, 0))) == {5, 6, 7}


def test_without_xsave_there_is_no_header_to_go_by(monkeypatch):
    monkeypatch.setattr(cpu, "cpu_flags", lambda: {"fxsr"})
    assert parts_in(cpu.saved_vectors(area_of(WITH_AVX512, 0, 0))) == {0, 1}
