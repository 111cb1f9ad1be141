"""The two promises to the users of a release: what they stored opens whole, and their scripts keep working.

The files in tests/releases/VERSION were made by that release itself, with tests/releases/make.
"""

import json
import re
import shutil
import sqlite3
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import ROOT, Tracer, leaktop, total, wait_until
from tracer.cli import leaktop as commands
from tracer.store.recording import open_recording
from tracer.views import formats

RELEASE = ROOT / "tests" / "releases" / "0.1.0"
RECORDINGS = ("old", "new", "saved", "python")


def kept(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


def json_of(*arguments, status=0):
    done = leaktop(*arguments, "--format", "json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def withdrawn(name):
    """Whether an entry of the changelog says that `name` is gone, and gives the upgrade step."""
    entries = re.split(r"\n(?=- |#)", (ROOT / "CHANGELOG.md").read_text())
    return any(
        f"`{name}` is gone" in " ".join(entry.split()) and "**Upgrade:**" in entry for entry in entries
    )


def cut_to(shape, value):
    """`value` without the keys that were added since `shape` was written."""
    if isinstance(shape, dict) and isinstance(value, dict):
        return {key: cut_to(shape[key], value[key]) for key in shape if key in value}
    if isinstance(shape, list) and isinstance(value, list) and len(shape) == len(value):
        return [cut_to(*pair) for pair in zip(shape, value)]
    return value


def broken_keys(shape, value, path=""):
    """The keys of `shape` that `value` lacks, or has with another type. Null stands for any type."""
    if shape is None or value is None:
        return set()
    if isinstance(shape, dict) and isinstance(value, dict):
        missing = {f"{path}.{key}" for key in shape if key not in value and not withdrawn(key)}
        return missing.union(*(broken_keys(shape[key], value.get(key), f"{path}.{key}") for key in shape))
    if isinstance(shape, list) and isinstance(value, list):
        return set().union(*(broken_keys(old, new, path) for old in shape[:3] for new in value))
    both_numbers = {type(shape), type(value)} <= {int, float}
    return set() if both_numbers or type(shape) is type(value) else {path}


def metrics(text):
    families = text_string_to_metric_families(text)
    return {
        (sample.name, tuple(sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
        if not withdrawn(sample.name)
    }


def metric_names(path):
    return {name for name, _ in metrics(path.read_text())}


def attributes(ad):
    return dict(line.split(" = ", 1) for line in ad.splitlines())


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_gives_what_its_release_reported_and_is_not_changed(tmp_path, name):
    path = shutil.copy(RELEASE / f"{name}.leaktop", tmp_path / "recording")
    assert cut_to(kept(name), json_of("report", path, "--arguments")) == kept(name)
    assert path.read_bytes() == (RELEASE / f"{name}.leaktop").read_bytes()
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_keeps_its_history_and_takes_every_format(name):
    path = RELEASE / f"{name}.leaktop"
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
        moments = [seconds for (seconds,) in database.execute("SELECT seconds FROM samples ORDER BY 1")]
    recording = open_recording(path)
    for site in kept(name)["sites"]:
        seconds, held = recording.history(site["id"])
        assert list(seconds) == moments
        assert held[-1] == site["live_blocks" if site["kind"] == "fd" else "live_bytes"]
    assert all(formats.render(format_name, recording) for format_name in formats.FORMATS)


def test_a_range_of_a_recording_still_shows_its_leaks():
    result = json_of("report", RELEASE / "old.leaktop", "--since", "3s", "--until", "-1s")
    leaks = {each["frames"][0]["function"]: each["bytes_per_second"] for each in result["findings"]}
    assert leaks["remember_session()"] == pytest.approx(20 * 512, rel=0.15)
    assert "submit_job()" in leaks and "answer_query()" not in leaks


def test_a_recording_gives_the_same_metrics_and_ad():
    def report(format_name):
        return leaktop("report", RELEASE / "old.leaktop", "--format", format_name).stdout

    assert metrics((RELEASE / "old.prom").read_text()).items() <= metrics(report("prometheus")).items()
    assert attributes((RELEASE / "old.ad").read_text()).items() <= attributes(report("classad")).items()


def test_a_diff_has_its_keys_and_its_rates():
    def by_function(document):
        return {each["frames"][0]["function"]: each for each in document["differences"]}

    result = json_of("diff", RELEASE / "old.leaktop", RELEASE / "new.leaktop", "--fail-on-leak")
    assert not broken_keys(kept("diff") | {"differences": []}, result)
    before, now = by_function(kept("diff")), by_function(result)
    assert before.keys() == now.keys() and not broken_keys(before, now)
    for function, difference in before.items():
        assert cut_to(difference["old"], now[function]["old"]) == difference["old"]
    json_of("diff", RELEASE / "new.leaktop", RELEASE / "old.leaktop", "--fail-on-leak", status=3)


@pytest.mark.parametrize("name", kept("flags"))
def test_every_flag_is_there_and_takes_what_it_took(name):
    options = {flag: option for option in commands.get_command(None, name).params for flag in option.opts}
    for flag, takes in kept("flags")[name].items():
        if withdrawn(flag):
            continue
        assert options[flag].is_flag == (takes == "flag"), flag
        for choice in takes if isinstance(takes, list) else ():
            assert options[flag].type.convert(choice, None, None) == choice


def test_a_run_has_its_keys_and_metrics(root, build, start, children, tmp_path):
    target = start(build("recorded.c"))
    textfile, ad, recording, rules = (tmp_path / name for name in ("run.prom", "run.ad", "run", "rules"))
    recording.write_text("from last week")
    rules.write_text("leak:keep_large\n")
    flags = "-d 15m --engine gate --budget 5 --scan --follow --module recorded -b --interval 0.5 --listen 0"
    files = ("--suppressions", rules, "-o", recording, "--force", "--textfile", textfile, "--classad", ad)
    tracer = Tracer("top", target.pid, *flags.split(), *files, "--format", "json")
    children.append(tracer)
    tracer.wait_for("attached")
    assert target.ask("keep") == "ok"
    of_findings = {"leaktop_site_leak_bytes_per_second"}  # So short a run may have none.
    wanted = metric_names(RELEASE / "old.prom") - of_findings
    wait_until(lambda: textfile.exists() and wanted <= metric_names(textfile), f"all of {wanted}")
    result = tracer.finish()
    assert not broken_keys(kept("old"), result)
    assert total(result, "keep_small") == 2100 and result["suppressed"][0]["live_bytes"] == 100_000
    assert result["scanned_at_seconds"] and json_of("report", recording)["sites"] == result["sites"]
    assert attributes((RELEASE / "old.ad").read_text()).keys() <= attributes(ad.read_text()).keys()


def test_scan_and_mem_have_their_keys(root, build, start):
    target = start(build("recorded.c"))
    for _ in range(3):  # It loses a block after each request.
        assert target.ask("keep") == "ok"
    scan = json_of("scan", target.pid, "--contents", "--rows", "3", "--swap-in", "--fail-on-leak", status=3)
    assert scan["groups"] and scan["census"] and not broken_keys(kept("scan"), scan)
    memory = json_of("mem", target.pid, "--duration", "1", "--batch", "--rows", "3", "--swap-in")
    assert memory["processes"] and not broken_keys(kept("mem"), memory)


def test_a_key_that_went_or_changed_its_type_is_noticed():
    shape = {"sites": [{"id": 1, "kind": "heap", "age": 1.5, "pid": None}]}
    now = {"sites": [{"id": "1", "age": 2, "pid": 7, "new": True}]}
    assert broken_keys(shape, now) == {".sites.id", ".sites.kind"}
