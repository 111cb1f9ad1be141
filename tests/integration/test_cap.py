"""A gate that is too dear for the budget leaves, misses no free, and comes back when it is wanted."""

import pytest

from tests.engines import Traced
from tests.support import functions, wait_until

ENOUGH = 15  # percent of the time; the gate then costs over ten times what a quiet target earns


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
        engine.budget.cap._percent = 1000  # as if the dear minute were over
        traced.until(lambda: target.ask("where") == "gate")
        assert traced.held() == {} and 0 < engine.cost().seen_share < 1
        target.ask("keep")
        assert traced.held()["site_keep"].blocks > 0
        target.ask("free")
        assert traced.held() == {} and engine.blind_spots() == []
    assert target.ask("where") == "libc"


def test_what_begins_to_grow_while_it_is_out_is_still_named(churner, attach):
    runs = {}
    for request in ("leak", "hoard"):
        target = churner()
        target.ask(f"churn {ENOUGH}")
        runs[request] = target, attach(target.pid, "--duration", 40)
        wait_until(lambda: target.ask("where") == "libc", "the gate to leave")  # noqa: B023
        target.ask(request)
    for request, verdict in (("leak", "lost"), ("hoard", "growing")):
        document = runs[request][1].result()
        (finding,) = document["findings"]
        assert (finding["verdict"], functions(finding)[0]) == (verdict, f"site_{request}")
        assert finding["bytes_per_second"] == pytest.approx(530, rel=0.2)
        assert document["cost"]["seen_share"] < 0.5 and "gate-stayed-out" in document["blind_spot_codes"]


def test_without_scans_a_run_that_saw_little_does_not_pass_for_clean(churner, attach):
    target = churner()
    target.ask(f"churn {ENOUGH}")
    tracer = attach(target.pid, "--no-scan", "--fail-on-leak")
    wait_until(lambda: target.ask("where") == "libc", "the gate to leave")
    document = tracer.finish(status=1)
    assert "gate-stayed-out-unscanned" in document["blind_spot_codes"]
    assert any("--budget" in spot for spot in document["blind_spots"])
