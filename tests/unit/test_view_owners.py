"""Owners, and findings that have no site, in every view but the live one and the page."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from tests import sample_run as run
from tracer.model import BlockGroup, Heap, Owner, Reachability
from tracer.views import evidence, formats, names, owners
from tracer.views.exports.metrics import MOST_OWNERS, Metrics
from tracer.views.exports.standings import board_of
from tracer.views.text import render_summary, render_table


def rendered(name, snapshot):
    content = formats.render(name, run.Recorded(snapshot))
    return (gzip.decompress(content) if name in formats.BINARY else content).decode(errors="replace")


@given(
    st.dictionaries(st.lists(st.sampled_from("abc"), min_size=1, max_size=4).map(tuple), st.integers(1, 99))
)
def test_the_tree_has_every_owner_once_and_adds_up(sizes):
    heap = Heap(0, 0, 0, tuple(Owner(path, size, 1) for path, size in sizes.items()))
    branches = [branch for top in owners.tree(heap) for branch in top.walk()]
    assert sorted(branch.owner for branch in branches if branch.owner) == sorted(heap.owners)
    assert len({branch.path for branch in branches}) == len(branches)
    for branch in filter(lambda branch: not branch.owner, branches):
        assert len(branch.children) > 1 and branch.bytes == sum(child.bytes for child in branch.children)
        assert all(child.path == branch.path + child.steps for child in branch.children)


def test_the_summary_names_the_owner_first_and_lists_who_holds_the_heap():
    lines = [" ".join(line.split()) for line in render_summary(run.scanned_snapshot()).splitlines()]
    assert "2. GROWING +7.2 MB/h: session_cache, filled by Sessions::remember in queued" in lines
    assert "3. GROWING +3.6 MB/h: daemon -> names" in lines
    table = lines[lines.index("VERDICT HELD BLOCKS GROWTH OWNER") + 1 :]
    assert (
        table[0] == "growing 8.0 MB 2,000 +7.2 MB/h session_cache: std::map of 2,000 elements, mostly Session"
    )
    assert table[2] == "steady 20.0 MB 50,000 - daemon -> jobs: std::vector<> of 10,000 elements"
    assert "its owner holds 8.0 MB" in " ".join(lines)
    assert "growing   +3.6 MB/h  daemon -> names" in render_table(run.scanned_snapshot())


def test_a_long_path_keeps_its_ends():
    path = ("jobs", "[]", "+0x10", "+0x10", "[]", "Ad+0x8", "std::vector<int>", "[]", "names")
    assert names.owner_name(path) == "jobs -> [] -> ... -> std::vector<> -> [] -> names"
    assert "+0x10 (x2) -> [] -> Ad+0x8 -> std::vector<int>" in names.owner_name(path, short=False)


def test_a_site_that_is_steady_by_its_owner_says_so():
    scan = Reachability(0, 0, 0, 9, ("queue",), owners=((("queue",), 9),))
    assert "Its owner is not growing" in evidence.meaning(run.TABLE._replace(reachability=scan))
    assert evidence.meaning(run.TABLE) == "It is not rising now."


def test_probable_losses_are_called_so():
    snapshot = run.scanned_snapshot(lost_earlier=(BlockGroup(None, 40, 100, probable_blocks=25),))
    text = " ".join(render_summary(snapshot).split())
    assert "25 of them only probably lost" in text and "lost or probably so" in text


@pytest.mark.parametrize("name", sorted(set(formats.FORMATS) - {"html"}))
@pytest.mark.parametrize(
    ("finding", "words"),
    [
        (run.HOARD, "daemon -> names"),
        (run.UNTRACED, "blocks of Ticket"),
        (run.UNEXPLAINED, "unexplained growth"),
    ],
)
def test_a_finding_with_no_site_is_in_every_format(name, finding, words):
    snapshot = run.scanned_snapshot(sites=(), findings=(finding,), heap=None)
    assert words in rendered(name, snapshot)


def test_a_stand_in_has_only_what_came_after_the_attach():
    folded = rendered("folded", run.scanned_snapshot(sites=(), findings=(run.HOARD,)))
    assert folded == "[held by daemon -> names];[no stack] 60000\n"


def test_the_json_has_owners_that_add_up_and_findings_that_name_them():
    document = json.loads(rendered("json", run.scanned_snapshot()))
    heap, hoard = document["heap"], document["findings"][2]
    assert sum(owner["bytes"] for owner in document["owners"]) == heap["live_bytes"] - heap["lost_bytes"]
    cache = next(owner for owner in document["owners"] if owner["path"] == ["session_cache"])
    assert (cache["elements"], cache["bytes_per_second"], cache["verdict"]) == (2000, 2000, "growing")
    assert cache["types"] == [{"type": "Session", "bytes": 7_000_000, "blocks": 2000}]
    assert (hoard["owner"], hoard["site_ids"], hoard["frames"]) == (["daemon", "names"], [], [])
    assert document["growth"]["unexplained_bytes_per_second"] == 400
    assert document["forecasts"][0]["date"] == "2023-11-14T23:14:20Z"
    assert json.loads(rendered("json", run.snapshot()))["owners"] is None


def test_the_metrics_have_owners_and_the_date_of_the_limit():
    families = text_string_to_metric_families(rendered("prometheus", run.scanned_snapshot()))
    values = {(each.name, each.labels.get("owner")): each.value for f in families for each in f.samples}
    assert values["leaktop_owner_bytes", "daemon -> jobs"] == 20_000_000
    assert values["leaktop_owner_growth_bytes_per_second", "session_cache"] == 2000
    assert values["leaktop_heap_lost_bytes", None] == 48_000
    assert values["leaktop_limit_time_seconds", None] == 1_700_000_000 + 60 + 3600


def test_owners_have_few_labels_and_one_that_starts_to_grow_gets_one():
    def sizes(heap):
        families = metrics.of(board_of(run.snapshot(heap=heap)))
        [family] = (family for family in families if family.name == "leaktop_owner_bytes")
        return {sample.labels["owner"]: sample.value for sample in family.samples}

    metrics, many = Metrics(), [Owner((f"o{number}",), 1000 - number, 1) for number in range(100)]
    before = sizes(Heap(1, 0, 0, tuple(many)))
    assert len(before) == MOST_OWNERS + 1 and sum(before.values()) == sum(owner.bytes for owner in many)
    many[50], many[99] = many[50]._replace(bytes=9999), many[99]._replace(verdict="growing")
    assert sizes(Heap(2, 0, 0, tuple(many))).keys() - before.keys() == {"o99"}
