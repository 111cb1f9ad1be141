"""A gate that is too dear for the budget leaves, misses no free, and comes back when it is wanted."""

import pytest

from tests.engines import Traced
from tests.support import wait_until
from tracer.session.loop import Session
from tracer.session.settings import Settings
from tracer.target.lookup import select

ENOUGH = 15  # percent of the time; the gate then costs over ten times what a quiet target earns
LONGEST_SECONDS = 150  # it takes about 25, but on a loaded machine scans are rare


@pytest.fixture
def churner(build, start):
    return lambda: start(build("dear_churn.c", "-rdynamic"))


def test_it_leaves_with_no_sample_and_comes_back_when_the_target_is_calm(root, churner):
    target = churner()
    with Traced(target, "gate") as traced:
        engine = traced.engine
        assert target.ask("keep") == "gate"
        assert traced.held()["site_keep"].blocks > 0
        target.ask(f"churn {ENOUGH}")
        traced.until(lambda: target.ask("where") == "libc")
        assert traced.held() == {} and not len(engine.recorder.blocks().address)
        totals = engine.totals()
        (site,) = (index for name, index, _ in traced.sites(totals) if name == "site_keep")
        assert totals.freed_blocks[site] == 0 and not totals.exact[site]

        target.ask("free")
        target.ask("churn 0")
        engine.budget.cap.percent = 1000  # as if the dear minute were over
        traced.until(lambda: target.ask("where") == "gate")
        assert traced.held() == {} and 0 < engine.cost().seen_share < 1
        target.ask("keep")
        assert traced.held()["site_keep"].blocks > 0
        target.ask("free")
        assert traced.held() == {} and engine.blind_spots() == []
    assert target.ask("where") == "libc"


@pytest.mark.parametrize(("growth", "verdict"), [("leak", "lost"), ("hoard", "growing")])
def test_what_begins_to_grow_while_it_is_out_is_still_named(root, churner, growth, verdict):
    target = churner()
    target.ask(f"churn {ENOUGH}")
    session = Session(select(str(target.pid)), Settings(duration=LONGEST_SECONDS), lambda _: None)

    def until_it_is_named_and_the_gate_is_out(snapshot):
        is_out = snapshot.cost and snapshot.cost.percent_to_see_all and target.ask(growth) == "libc"
        if is_out and any(
            each.frames and each.rate_error < each.bytes_per_second / 15 for each in snapshot.findings
        ):
            session.stop()

    last = session.run(until_it_is_named_and_the_gate_is_out)
    assert [(each.verdict, [frame.function for frame in each.frames[:1]]) for each in last.findings] == [
        (verdict, [f"site_{growth}"])
    ], (last.cost, last.heap and last.heap.scans, last.blind_spots)
    assert last.findings[0].bytes_per_second == pytest.approx(530, rel=0.2)
    assert last.cost.seen_share < 1 and "gate-stayed-out" in [spot.code for spot in last.blind_spots]


def test_without_scans_a_run_that_saw_little_does_not_pass_for_clean(churner, attach):
    target = churner()
    target.ask(f"churn {ENOUGH}")
    tracer = attach(target.pid, "--no-scan", "--fail-on-leak")
    wait_until(lambda: target.ask("where") == "libc", "the gate to leave")
    document = tracer.finish(status=1)
    assert "gate-stayed-out-unscanned" in document["blind_spot_codes"]
    assert document["cost"]["percent_to_see_all"] > 2
    assert any("--budget" in spot for spot in document["blind_spots"])


def test_no_budget_is_too_large(root, churner):
    target = churner()
    with Traced(target, "gate", 1e15) as traced:
        target.ask("keep")
        traced.engine.steer()
        assert traced.held()["site_keep"].blocks > 0
