import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import PATIENCE, ROOT, Child, Tracer, compile_program, require

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"a skip fails in CI: {report.longrepr}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "lab" in item.fixturenames:  # there is one pool
            item.add_marker(pytest.mark.xdist_group("lab"))


@pytest.fixture(scope="session")
def root():
    require(os.geteuid() == 0, "root")


@pytest.fixture(scope="session")
def build():
    """build("leaky.c", "-static") gives the path of that program."""
    return compile_program


@pytest.fixture
def children():
    started = []
    yield started
    for child in reversed(started):
        child.end()


@pytest.fixture
def start(children):
    """start(program, argument...) runs it until the test ends, and waits for its `ready`."""

    def start_program(*command, ready=True, **options):
        children.append(child := Child(command, **options))
        if ready:
            assert child.line() == "ready"
        return child

    return start_program


@pytest.fixture
def attach(root, children):
    """attach(pid, option...) returns once `top --format json` is recording; .finish() gives its result."""

    def attach_to(pid, *arguments, **options):
        children.append(tracer := Tracer("top", pid, "--format", "json", *arguments, **options))
        tracer.wait_for("attached")
        return tracer

    return attach_to


class Lab:
    """The real HTCondor of tests/condor."""

    scripts = ROOT / "tests" / "condor"
    directory = Path(os.environ.get("CONDOR_LAB", "/var/tmp/condor-lab"))

    def _run(self, script, *arguments):
        command = [self.scripts / script, *map(str, arguments)]
        return subprocess.run(
            command, check=True, stdout=subprocess.PIPE, text=True, timeout=5 * PATIENCE
        ).stdout

    def schedd(self, *arguments):
        return self._run("schedd", *arguments)

    def load(self, *arguments):
        return self._run("load", *arguments)

    def start(self, *options):
        return int(self.schedd("start", *options))


@pytest.fixture
def lab(root):
    require((Lab.directory / "done" / "bindings").exists(), "the lab: run tests/condor/setup")
    yield (lab := Lab())
    lab.schedd("stop")
