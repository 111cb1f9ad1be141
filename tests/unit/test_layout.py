"""tracer/engine/layout.py says what bpf/shared.h says."""

import subprocess

import numpy as np

from tests.support import ROOT, require_tool
from tracer.engine import layout
from tracer.target.maps import GATE_BYTES
from tracer.unwind.rows import ROW


def _claims():
    names = {**vars(layout), "ROW": ROW, "GATE_BYTES": GATE_BYTES}
    for name, value in names.items():
        if isinstance(value, np.dtype):
            struct = f"struct {name.lower()}"
            yield f"sizeof({struct}) == {value.itemsize}"
            for field, (dtype, offset) in value.fields.items():
                yield f"__builtin_offsetof({struct}, {field}) == {offset}"
                yield f"sizeof((({struct} *)0)->{field}) == {dtype.itemsize}"
        elif isinstance(value, int) and not name.startswith("_"):
            yield f"{name} == {value}"
    for number, shape in enumerate(layout.SHAPES):
        yield f"SHAPE_{shape.upper()} == {number}"
    for number, effect in enumerate(layout.EFFECTS):
        yield f"EFFECT_{effect} == {number}"


def test_python_mirrors_the_header():
    require_tool("gcc")
    claims = list(_claims())
    assert len(claims) > 100
    source = '#include "shared.h"\n' + "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    command = ["gcc", "-fsyntax-only", "-I", ROOT / "bpf", "-x", "c", "-"]
    compiled = subprocess.run(command, input=source, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
