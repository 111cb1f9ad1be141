"""The tracepoint on system calls slows every process on the host, so it gives way to those that notice."""

import contextlib
import time

from tests.engines import Traced
from tests.support import PATIENCE
from tracer.engine.resources.tracepoint import Tracepoint


@contextlib.contextmanager
def watching(target, percent):
    with Traced(target, "gate", percent) as traced:
        engine = traced.engine
        with contextlib.closing(Tracepoint(engine.recorder.system_calls, engine.budget)) as tracepoint:
            yield engine, tracepoint


def test_it_gives_way_to_a_process_that_makes_calls_flat_out(root, build, start):
    target, bystander = start(build("bystander.c")), start(build("bystander.c"))
    with watching(target, 2) as (engine, tracepoint):
        probe, deadline = engine.recorder.system_calls, time.monotonic() + PATIENCE
        while tracepoint.largest_weight == 1:
            assert time.monotonic() < deadline
            tracepoint.steer(wanted=True)
            bystander.ask("call 100000")
        assert tracepoint.largest_weight == 20 and engine.budget.system_calls.in_credit
        assert probe.seconds_of_others >= engine.budget.others.most_credit
        # Their calls alone end the stay, though the target makes none and nobody steers.
        while not tracepoint.has_given_up:
            assert time.monotonic() < deadline
            bystander.ask("call 100000")


def test_a_larger_budget_lets_it_stay(root, build, start):
    target, bystander = start(build("bystander.c")), start(build("bystander.c"))
    with watching(target, 1000) as (engine, tracepoint):
        tracepoint.steer(wanted=True)
        bystander.ask("call 2000000")
        tracepoint.steer(wanted=True)
        assert engine.budget.others.spent > 0 and tracepoint.attached and tracepoint.largest_weight == 1
