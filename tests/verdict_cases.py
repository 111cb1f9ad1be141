"""Programs whose growth is known, and what a plain run of leaktop must say of each.

CI runs all but the dearest once, side by side. scripts/verdicts repeats them.
"""

import contextlib
import json
import signal
import sys
import time
from typing import Callable, NamedTuple, Optional

from pytest import approx

from tests.support import PROGRAMS, Child, Tracer, compile_program, require_tool

HERE = PROGRAMS / "growth"
PATIENCE = 180  # seconds for a run to end, beyond its duration


class Case(NamedTuple):
    command: Callable[[], list]
    check: Callable[[dict], None]  # is given the JSON
    options: tuple = ("--scan",)
    stopped_after: Optional[float] = None  # seconds, by SIGTERM
    is_in_ci: bool = True


def compiled(source, *arguments, flags=()):
    return lambda: [compile_program(HERE / source, "-rdynamic", *flags), *arguments]


def node(script):
    require_tool("node")
    return ["node", HERE / script]


def java(source):
    require_tool("java")
    return ["java", HERE / source]


def name_of(finding):
    return (
        (finding["frames"][0]["function"] or "").partition("(")[0].partition("[")[0]
        if finding["frames"]
        else None
    )


def first_is(verdict, bytes_per_second, function=None):
    def check(document):
        first = document["findings"][0]
        assert (first["verdict"], first["bytes_per_second"]) == (verdict, approx(bytes_per_second, rel=0.2))
        if function:
            stacks = [site["frames"] for site in document["sites"] if site["id"] in first["site_ids"]]
            assert stacks and all(function in [frame["function"] for frame in frames] for frames in stacks)

    return check


def only_the_pool_grows(document):
    (finding,) = document["findings"]
    assert (finding["verdict"], finding["owner"], name_of(finding)) == (
        "growing",
        ["interned_strings"],
        "intern",
    )
    assert finding["bytes_per_second"] == approx(211e6 / 3600, rel=0.2)
    verdicts = {tuple(owner["path"]): owner["verdict"] for owner in document["owners"]}
    assert verdicts["job_queue",] == verdicts["history",] == "steady"


def the_pool_fills(document):
    first_is("growing", 200_000)(document)
    assert [finding["owner"] for finding in document["findings"]] == [["pool"]]


def nothing_grows(document):
    assert document["findings"] == []


def forecasts(document):
    return {each["limit"]: each for each in document["forecasts"]}


def untouched_blocks_are_no_memory(document):
    first_is("lost", 5 * (10 << 20))(document)
    assert forecasts(document)["host"]["per_second"] == approx(5 * 4096, rel=0.3)


def closed_files_are_no_descriptors(document):
    (finding,) = document["findings"]
    assert (finding["verdict"], finding["kind"], name_of(finding)) == ("lost", "file", "poll_log")
    assert "descriptors" not in forecasts(document)


def first_limit_is(limit, per_second):
    def check(document):
        first = document["forecasts"][0]
        assert (first["limit"], first["per_second"]) == (limit, approx(per_second, rel=0.2))

    return check


def the_hoard_is_remembered(document):
    first_is("growing", 104_000)(document)
    assert "exited" in document["ended"] and name_of(document["findings"][0]) == "remember"


CASES = {
    "string pool": Case(compiled("string_pool.cpp", flags=("-s",)), only_the_pool_grows, options=()),
    "busy wrapper": Case(compiled("leak_through_busy_wrapper.c"), first_is("lost", 2000, "leak_one")),
    "saved malloc": Case(compiled("leak_through_saved_malloc.c"), first_is("lost", 100_000, "leak_one")),
    "error path": Case(
        compiled("leak_on_rare_error_path.c", 1000), first_is("lost", 100_000, "handle_request")
    ),
    "slower error path": Case(
        compiled("leak_on_rare_error_path.c", 1000, 20_000), first_is("lost", 4000, "handle_request")
    ),
    "rare error path": Case(
        compiled("leak_on_rare_error_path.c", 100_000), first_is("lost", 1000, "handle_request")
    ),
    "beside a full cache": Case(compiled("leak_beside_full_cache.c"), first_is("lost", 40_000, "insert")),
    "own arenas": Case(compiled("big_arena_leak_small_malloc_leak.c", 64), first_is("growing", 1e6)),
    "python objects": Case(
        lambda: [sys.executable, HERE / "python_objects_and_small_malloc_leak.py"], first_is("growing", 1e6)
    ),
    "node": Case(lambda: node("node_keeps_buffers.js"), first_is("growing", 400_000)),
    "full caches": Case(compiled("full_caches.c"), nothing_grows, options=()),
    "warm JVM": Case(lambda: java("BoundedMap.java"), nothing_grows, options=(), is_in_ci=False),
    "large pool": Case(compiled("fills_a_pool.c"), the_pool_fills, options=()),
    "untouched blocks": Case(compiled("untouched_blocks.c"), untouched_blocks_are_no_memory),
    "closed files": Case(compiled("file_without_descriptor.c"), closed_files_are_no_descriptors),
    "address space": Case(
        lambda: ["prlimit", f"--as={2 << 30}", *compiled("fills_a_limit.c", 1 << 20)()],
        first_limit_is("address space", 10 << 20),
    ),
    "mappings": Case(compiled("fills_a_limit.c"), first_limit_is("mappings", 10)),
    "shutdown": Case(
        compiled("freed_at_shutdown.cpp"), the_hoard_is_remembered, options=(), stopped_after=30
    ),
}


def run_side_by_side(names, seconds=60):
    """The JSON of each."""
    commands = {name: CASES[name].command() for name in names}
    with contextlib.ExitStack() as stack:
        runs = {}
        for name, command in commands.items():
            stack.callback((target := Child(command)).end)
            assert target.line().startswith("ready")
            options = ("--duration", seconds, "--format", "json", *CASES[name].options)
            stack.callback((tracer := Tracer("top", target.pid, *options)).end)
            tracer.wait_for("attached")
            runs[name] = target, tracer, time.monotonic()
        for name, (target, _, began) in runs.items():
            if after := CASES[name].stopped_after:
                time.sleep(max(began + after - time.monotonic(), 0))  # growth takes time, not a handshake
                target.send_signal(signal.SIGTERM)
        documents = {}
        for name, (target, tracer, _) in runs.items():
            output, messages = tracer.communicate(timeout=seconds + PATIENCE)
            assert tracer.returncode == 0 and b"Traceback" not in messages, (name, messages)
            documents[name] = json.loads(output)
            target.kill()
        return documents


def fault_in(name, document):
    """What is wrong with the result, or None."""
    try:
        CASES[name].check(document)
    except (AssertionError, LookupError, ValueError) as error:
        found = [
            (each["verdict"], name_of(each), each["owner"], round(each["bytes_per_second"]))
            for each in document["findings"]
        ]
        return (
            f"{name}: {error!r}; its findings are {found}, and its blind spots {document['blind_spot_codes']}"
        )
    return None
