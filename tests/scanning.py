"""Scans a child, as a user would or, where many scans are needed, from within the test."""

import json

from tests.support import leaktop
from tracer.heap import LiveMemory, scan_heap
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
            with LiveMemory(process, modules) as memory:
                yield scan_heap(memory, **options)


def owner(document, *path):
    (found,) = (each for each in document["owners"] if each["path"] == list(path))
    return found


def check_owners_add_up(document):
    assert (
        sum(each["bytes"] for each in document["owners"]) == document["live_bytes"] - document["lost_bytes"]
    )
    assert (
        sum(each["blocks"] for each in document["owners"])
        == document["live_blocks"] - document["lost_blocks"]
    )
