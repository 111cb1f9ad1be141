import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.support.select import Select

from tests import sample_run as run
from tests.support import require_tool, wait_until
from tracer.blind_spots import BlindSpot
from tracer.comparison import Comparison, Difference, Run, Side
from tracer.model import Frame
from tracer.views.html import render_diff_html, render_html

QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")


@pytest.fixture(scope="module")
def browser():
    require_tool("chromium")
    require_tool("chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = [
        "--headless",
        "--no-first-run",
        "--window-size=1200,2600",
        *(f"--disable-{name}" for name in QUIET),
    ]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.set_network_conditions(offline=True, latency=0, throughput=0)
        yield driver


@pytest.fixture
def visit(browser, tmp_path):
    """No page may log anything: that is where errors and refused requests show."""

    def open_page(html):
        (path := tmp_path / "report.html").write_text(html, "utf-8")
        browser.get(path.as_uri())
        wait_until(lambda: not browser.find_elements("id", "no-charts"), "the charts")

    yield open_page
    assert browser.get_log("browser") == []


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((element) => element.textContent)"
    return browser.execute_script(script, selector)


def box(browser, name):
    return browser.find_element("xpath", f"//*[@class='slice cursor-pointer' or @class='slice'][.='{name}']")


def click(browser, name):
    webdriver.ActionChains(browser).move_to_element(
        box(browser, name).find_element("tag name", "text")
    ).click().perform()


def test_the_treemap_adds_up_to_the_heap_and_findings_need_no_site(browser, visit):
    visit(render_html(run.Recorded(run.scanned_snapshot())))
    assert texts(browser, "h3")[2] == "3. growing daemon -> names+3.6 MB/h"
    assert "3. daemon -> names (growing)" in texts(browser, ".legendtext")
    trace = browser.execute_script("return document.getElementById('treemap').data[0]")
    leaves = [size for box, size in zip(trace["ids"], trace["values"]) if box not in trace["parents"]]
    assert sum(leaves) == trace["values"][0] == run.HEAP.live_bytes
    assert any(text.startswith("session_cache8.0 MB+7.2 MB/h") for text in texts(browser, "#treemap text"))


def test_findings_come_first_and_the_chart_stacks_every_byte(browser, visit):
    many = [run.site(number, f"f{number}()") for number in range(10, 30)]
    snapshot = run.snapshot(
        sites=(*run.snapshot().sites, *many), blind_spots=(BlindSpot("dropped", "Some were dropped."),)
    )
    visit(html := render_html(run.Recorded(snapshot)))
    assert len(html) < 2_500_000
    assert texts(browser, "h3")[0] == "1. lost Digest::load+3.6 MB/h (±2%)"
    assert texts(browser, ".warning li") == ["Some were dropped."]
    assert {"1. Digest::load (lost)", "16 other sites", "3. dial (growing)"} <= set(
        texts(browser, ".legendtext")
    )
    traces = browser.execute_script("return document.querySelector('#timelines div').data")
    stacked = sum(trace["y"][-1] for trace in traces if trace["yaxis"] == "y")
    assert stacked == sum(site.live_bytes for site in snapshot.sites)


def test_the_flame_graph_zooms_in_on_what_was_too_narrow_and_searches_it(browser, visit):
    small = run.site(7, "tiny()", "medium()", live_bytes=5_000)
    medium = run.site(8, "medium()", live_bytes=995_000)
    visit(render_html(run.Recorded(run.snapshot(sites=(run.CACHE, run.TABLE, small, medium), findings=()))))
    assert "load_config" not in texts(browser, "#flame text")
    Select(browser.find_element("id", "measure")).select_by_visible_text("Live bytes")
    wait_until(lambda: "load_config" in texts(browser, "#flame text"), "the other measure")
    browser.find_element("id", "search").send_keys("TINY")
    assert texts(browser, "#matched") == ["under 0.1% matches"]
    drawn = "return document.getElementById('flame').data[0].hovertext.join()"
    assert "tiny" not in browser.execute_script(drawn)
    click(browser, "medium")
    wait_until(lambda: "tiny" in browser.execute_script(drawn), "the zoom")
    assert "load_config" not in browser.execute_script(drawn)
    browser.find_element("id", "reset").click()
    wait_until(lambda: "load_config" in texts(browser, "#flame text"), "the whole graph")


def compare(old, new, *differences):
    runs = (
        Run(name, one.target, one.engine, one.started, one.seconds, one.blind_spots)
        for name, one in (("a", old), ("b", new))
    )
    return render_diff_html(Comparison(*runs, differences), run.Recorded(old), run.Recorded(new))


LEAKING, GONE = Side("lost", 1000, 20, 60_000, 120, (1, 2)), Side(None, 0, 0, 0, 0, ())


def test_a_diff_shows_what_was_fixed_in_blue_and_what_is_new_in_red(browser, visit):
    old, new = (run.snapshot(sites=sites, findings=()) for sites in (run.LOST, [run.CACHE]))
    added = Difference("new", run.finding(run.CACHE), GONE, LEAKING)
    visit(
        compare(
            old, new, added, Difference("fixed", run.finding(*run.LOST, frames=(run.LOAD,)), LEAKING, GONE)
        )
    )
    assert texts(browser, "h1, h3") == [
        "1 new, 1 fixed.",
        "new Sessions::remember",
        "fixed Digest::load",
        "Old",
        "New",
    ]
    for name, redder in (("Sessions::remember", True), ("on_command", False)):
        fill = box(browser, name).find_element("tag name", "path").value_of_css_property("fill")
        red, _, blue = map(int, fill[4:-1].split(","))
        assert (red > blue) == redder


@pytest.mark.parametrize("diff", [False, True])
def test_symbols_stay_text(browser, visit, diff):
    names = ["<a href='x'>y</a>", "<b>&amp;%{x}"]
    marked = run.site(2, *(Frame(name, None, None) for name in names), verdict="lost", bytes_per_second=9)
    snapshot = run.hostile_snapshot()
    snapshot = snapshot._replace(sites=(*snapshot.sites, marked), ended=run.HOSTILE)
    change = Difference("new", run.finding(snapshot.sites[0]), GONE, LEAKING, run.HOSTILE)
    visit(compare(snapshot, snapshot, change) if diff else render_html(run.Recorded(snapshot)))
    assert "</script><img src=x onerror=alert(1)>" in texts(browser, "h3")[0]
    assert set(names) <= set(texts(browser, "#flame text"))
    assert any(text.endswith(f". {names[0]} (lost)") for text in texts(browser, ".legendtext"))
    assert texts(browser, "img, a, b") == []


def test_an_empty_run_still_makes_a_page(browser, visit):
    visit(render_html(run.Recorded(run.snapshot(sites=(), findings=(), memory=None, growth=None))))
    assert texts(browser, "h1, #flame-note") == [
        "No growth found: no recorded block is still held.",
        "No site holds anything.",
    ]
    assert texts(browser, ".ytitle") == ["Gained since the attach"]
