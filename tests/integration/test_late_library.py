"""A library that leaks as soon as it is loaded."""

import pytest

from tests.support import Tracer


@pytest.fixture
def run_plugin(root, build, children):
    def run(engine):
        plugin = build("brief_plugin.c", "-shared", "-fPIC", "-DPLUGIN")
        command = build("brief_plugin.c", "-Wl,--no-as-needed,-ldl"), plugin
        children.append(tracer := Tracer("run", "--format", "json", "--engine", engine, "--", *command))
        return tracer.result()

    return run


def test_the_gate_says_that_it_came_too_late(run_plugin):
    assert any("libbrief_plugin.so" in spot for spot in run_plugin("gate")["blind_spots"])


def test_its_frame_is_named_though_no_look_had_found_it_yet(run_plugin):
    sites = [site for site in run_plugin("uprobe")["sites"] if site["live_bytes"] % 500 == 0]
    assert (
        sum(site["live_blocks"] for site in sites if site["frames"][0]["function"] == "site_plugin") == 1000
    )
