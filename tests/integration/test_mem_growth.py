"""Where a traced target's growth went."""

import re

import pytest
from pytest import approx

from tests.support import LEAKTOP, require_tool
from tests.terminal import Terminal


@pytest.fixture
def shapes(root, build, start):
    return start(build("mem_shapes.c"))


def parts_of(document):
    growth = document["growth"]
    parts = {part["name"]: part["bytes"] for part in growth["rest"]} | {"sites": growth["explained_bytes"]}
    assert sum(parts.values()) == growth["resident_bytes"]
    return parts


def test_the_sites_explain_what_they_allocated(shapes, attach):
    tracer = attach(shapes.pid, "--engine", "uprobe")
    shapes.ask("blocks 10000")
    document = tracer.finish()
    assert parts_of(document)["sites"] == approx(10_000_000, rel=0.02)
    assert document["growth"]["resident_bytes"] == approx(10_000_000, rel=0.1)
    assert document["growth"]["advice"] is None


@pytest.mark.parametrize(
    ("requests", "part"),
    [
        (["touch 10000"], "other anonymous memory"),
        (["blocks 10000", "free"], "malloc's heap beyond the sites"),
    ],
)
def test_growth_at_no_site_is_placed_and_advised_on(shapes, attach, requests, part):
    shapes.ask("reserve 100000")
    tracer = attach(shapes.pid, "--no-scan", "--budget", 100)  # one heavy sample would blur the parts
    for request in requests:
        shapes.ask(request)
    document = tracer.finish()
    parts = parts_of(document)
    assert parts[part] == approx(10_200_000, rel=0.05) and parts["sites"] < 200_000
    assert parts["leaktop's gate"] > 0
    assert f"`leaktop mem {shapes.pid}`" in document["growth"]["advice"]


def test_advice_does_not_ask_what_a_scan_has_answered(shapes, attach):
    tracer = attach(shapes.pid, "--scan")
    shapes.ask("blocks 10000")
    shapes.ask("free")
    assert f"`leaktop trim {shapes.pid}`" in tracer.finish()["growth"]["advice"]


def test_python_objects_that_pile_up_are_said_to_be_in_its_arenas(lab, start, tmp_path):
    require_tool("tmux")
    lab.start()
    script = start(lab.scripts / "bindings_leak.py", "locate", "--seconds", 600, "--rate", 300, ready=False)
    pid = re.fullmatch(r"pid=(\d+)", script.line())[1]
    script.line()
    terminal = Terminal(tmp_path)
    try:
        terminal.run(*LEAKTOP, pid, "--no-scan")
        screen = " ".join(terminal.wait_for("is in Python's object arenas").split())
        assert f"`leaktop scan {pid}`" in screen
        terminal.press("q")
        terminal.wait_for("\nready:")
        summary = " ".join(terminal.screen("-S", "-200").split())
        assert "is in Python's object arenas" in summary
    finally:
        terminal.close()
