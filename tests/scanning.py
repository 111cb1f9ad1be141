"""Scans a child, as a user would or, where many scans are needed, from within the test."""

import json

from tests.support import leaktop
from tracer.analysis.heap import scan_heap
from tracer.target.modules import Modules
from tracer.target.process import Process


def scan(pid, *options):
    done = leaktop("scan", pid, "--format", "json", *options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def scans(pid, count=1, **options):
    with Process(pid) as process:
        modules = Modules(process).loaded
        for _ in range(count):
            yield scan_heap(process, modules, **options)
