import os
import re
import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests import sample_run
from tests.simulation import stack_of
from tests.support import PATIENCE, PROGRAMS, require_tool
from tracer.analysis.findings import finding_of, group
from tracer.analysis.suppressions import load, valgrind, write
from tracer.analysis.suppressions.lines import Line, read_lines
from tracer.analysis.suppressions.patterns import PatternIndex
from tracer.analysis.suppressions.valgrind_matching import Matcher
from tracer.errors import LeaktopError
from tracer.model import Frame, Growth, Reachability, Site, Snapshot, Stack, Suppressed, Target

SOURCE = "verdict_known_leaks.cpp"


def snapshot_of(sites):
    return Snapshot(Target(1, "daemon"), "gate", 0.0, 60.0, sites, group(sites))


def known_leaks(program="/bin/verdict_known_leaks"):
    def site(size, allocator, *calls):
        frames = [
            Frame(name, str(program), line, str(PROGRAMS / SOURCE), line, symbol=symbol)
            for name, symbol, line in calls
        ]
        stack = Stack("heap", allocator, tuple(frames), True)
        return Site(size, stack, size, 1, verdict="lost", reachability=Reachability(size, 0, 1, 0))

    connect, main = ("net::connect(int)", "_ZN3net7connectEi", 8), ("main", None, 19)
    return snapshot_of(
        [
            site(1000, "operator new[]", connect, ("serve", None, 13), main),
            site(200, "malloc", ("read_read", None, 10), ("main", None, 20)),
            site(30, "malloc", ("parse", None, 11), ("serve", None, 14), main),
        ]
    )


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "rules").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "rules"

    return save


def hidden_bytes(path, snapshot):
    return sum(rule.live_bytes for rule in load([path]).apply(snapshot).suppressed)


def block(*lines, kind="Memcheck:Leak"):
    return "\n".join(["{", "a name", kind, *lines, "}", ""])


def hidden_by_sanitizer(program, path):
    options = {**os.environ, "LSAN_OPTIONS": f"suppressions={path}:use_stacks=0:use_registers=0"}
    report = subprocess.run([program], env=options, capture_output=True, text=True, timeout=PATIENCE).stderr
    assert "Suppressions used" in report or "SUMMARY" in report, report
    shown = map(int, re.findall(r"Direct leak of (\d+) byte", report))
    return 1230 - sum(size for size in shown if size in (1000, 200, 30))


def hidden_by_valgrind(program, path):
    require_tool("valgrind")
    command = ["valgrind", "--vgdb=no", "--leak-check=full", f"--suppressions={path}", program]
    report = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE).stderr
    return int(re.search(r"suppressed: ([\d,]+) bytes", report)[1].replace(",", ""))


@pytest.mark.parametrize(
    "pattern, hidden",
    [
        ("serve", 1030),
        ("^connect", 0),
        ("^net::*(int)$", 1000),
        ("_ZN3net", 0),
        ("pars?", 0),
        ("read$", 0),
        ("_read$", 200),
        ("^read*$", 200),
        ("operator new[]", 1000),
        ("malloc$", 230),
        ("known_leaks.cpp", 1230),
        ("verdict_known_leaks$", 1230),
    ],
)
def test_patterns_match_as_in_leaksanitizer(build, saved, pattern, hidden):
    program, path = build(SOURCE, "-fsanitize=leak", "-fno-omit-frame-pointer"), saved(f"leak:{pattern}\n")
    assert hidden_bytes(path, known_leaks(program)) == hidden_by_sanitizer(program, path) == hidden


@pytest.mark.parametrize(
    "rules, hidden",
    [
        (block("fun:parse") + block("...", "fun:net::connect*") + block("fun:malloc", "fun:read"), 0),
        (block("fun:malloc", "fun:pars?", "fun:serve") + block("fun:_Znam", "fun:_ZN3net*"), 1030),
        (block("fun:malloc", "...", "fun:main"), 230),
        (block("fun:*", "obj:*/verdict_known_leaks", "fun:main"), 200),
        (block("obj:*vgpreload*", f"src:{SOURCE}:11"), 30),
        (block("match-leak-kinds: reachable", "fun:malloc", "fun:parse"), 0),
        (block("match-leak-kinds: possible,definite", "...", "fun:serve"), 1030),
        (block("...", "fun:main", kind="Memcheck:Cond") + block("...", "fun:main", kind="Helgrind:Race"), 0),
    ],
)
def test_blocks_match_as_in_valgrind(build, saved, rules, hidden):
    program, path = build(SOURCE), saved(rules)
    assert hidden_bytes(path, known_leaks(program)) == hidden_by_valgrind(program, path) == hidden


@pytest.mark.parametrize("tool", ["lsan", "valgrind"])
def test_written_rules_hide_the_same_leaks_here_and_in_the_tool(build, saved, tool):
    flags, judge = (["-fsanitize=leak"], hidden_by_sanitizer) if tool == "lsan" else ([], hidden_by_valgrind)
    program = build(SOURCE, *flags)
    snapshot = known_leaks(program)
    path = saved(write(snapshot._replace(sites=snapshot.sites[:2]), tool))
    assert hidden_bytes(path, snapshot) == judge(program, path) == 1200


def test_a_written_rule_is_never_wider_than_its_leak_nor_broken_by_a_name(saved):
    stacks = [stack_of("xmalloc", "odd\n}\n#name$", "main"), stack_of("main"), stack_of()]
    leaks = [Site(index, stack, 1, 1, verdict="growing") for index, stack in enumerate(stacks)]
    snapshot = snapshot_of([*leaks, Site(9, stack_of("xmalloc", "other", "main"), 100, 1)])
    assert hidden_bytes(saved(write(snapshot, "lsan")), snapshot) == 1
    assert hidden_bytes(saved(write(snapshot, "valgrind")), snapshot) == 2


def test_a_leak_in_python_or_in_unknown_code_gets_no_rule_that_would_hide_others(saved):
    strdup = Frame("strdup", "/lib/libc.so.6", 1)

    def site(size, frame, verdict):
        return Site(size, Stack("heap", "malloc", (strdup, frame), False, lead=1), size, 1, verdict=verdict)

    lose, keep = (Frame(name, None, None, "job.py", 7, "python") for name in ("lose", "keep"))
    sites = [site(1, lose, "lost"), site(10, Frame(None, None, None), "lost"), site(100, keep, "steady")]
    snapshot = snapshot_of(sites)
    assert hidden_bytes(saved(write(snapshot, "lsan")), snapshot) == 1
    assert hidden_bytes(saved(rules := write(snapshot, "valgrind")), snapshot) == 0
    assert "cannot name the leak at lose" in rules and "at unknown code" in rules


def test_a_rule_for_python_names_the_line_since_functions_share_names(saved):
    def constructor(size, line):
        frames = (Frame("__init__", None, None, "/srv/job.py", line, "python"),)
        return Site(size, Stack("heap", "malloc", frames, True), size, 1, verdict="growing")

    known, unrelated = constructor(1, 11), constructor(10, 111)
    rules = write(snapshot_of([known]), "lsan")
    assert rules == "leak:^__init__ at job.py:11$\n"
    assert hidden_bytes(saved(rules), snapshot_of([known, unrelated])) == 1


def test_a_rule_for_leaksanitizer_passes_over_a_helper_that_healthy_code_uses(saved):
    leak = Site(0, stack_of("make_buffer", "parse", "main"), 1, 1, verdict="lost")
    snapshot = snapshot_of([leak, Site(1, stack_of("make_buffer", "serve", "main"), 10, 1)])
    assert hidden_bytes(saved(write(snapshot, "lsan")), snapshot) == 1


def test_a_rule_for_valgrind_names_the_line_if_the_function_has_healthy_sites_too(saved):
    def site(size, line, verdict):
        frames = (Frame("parse", "/bin/job", line, "src/job.c", line), Frame("main", "/bin/job", 9))
        return Site(size, Stack("heap", "malloc", frames, True), size, 1, verdict=verdict)

    snapshot = snapshot_of([site(1, 5, "lost"), site(10, 6, "steady")])
    assert hidden_bytes(saved(write(snapshot, "valgrind")), snapshot) == 1


def test_a_finding_with_no_stack_is_hidden_by_the_rule_written_for_it(saved):
    snapshot = sample_run.scanned_snapshot()
    rules = write(snapshot, "lsan")
    assert "leak:^held by daemon -> names$\n" in rules and "leak:^lost Ticket of 48 B$\n" in rules
    result = load([saved(rules)]).apply(snapshot)
    assert result.findings == [sample_run.UNEXPLAINED] and len(result.suppressed) == 3
    assert dict(result.growth.account)["hidden"] == 3100


def test_only_a_rule_for_an_owner_hides_it_and_its_sites(saved):
    snapshot = sample_run.scanned_snapshot()
    assert hidden_bytes(saved("leak:session_cache\nleak:names\n"), snapshot) == 0
    result = load([saved("leak:^held by session_*\n")]).apply(snapshot)
    assert result.sites == [sample_run.TABLE] and len(result.findings) == len(snapshot.findings) - 1


WORDS = st.text("ab", min_size=1, max_size=14)


@given(st.lists(st.lists(WORDS, max_size=3), max_size=20), WORDS)
def test_the_index_offers_every_pattern_that_could_match(patterns, name):
    possible = {number for number, parts in enumerate(patterns) if all(part in name for part in parts)}
    assert possible <= set(PatternIndex(patterns).candidates(name))


def test_the_index_offers_few_of_many_similar_patterns():
    index = PatternIndex([["a_long_common_prefix::", f"handler_{number:05}"] for number in range(10_000)])
    candidates = index.candidates("a_long_common_prefix::Queue::handler_04242(int)")
    assert 4242 in candidates and len(candidates) < 10


@given(
    st.lists(
        st.lists(st.sampled_from(["...", "a", "b", "ab", "a*", "*b", "?", "a*b"]), max_size=4), max_size=4
    ),
    st.lists(st.sampled_from(["a", "b", "ab", "aab"]), max_size=5),
)
def test_the_tree_of_rules_agrees_with_a_regular_expression(rules, functions):
    def matches(lines):
        wildcards = {ord("*"): r"\w*", ord("?"): r"\w"}
        parts = (r"(\w+ )*" if line == "..." else f"{line.translate(wildcards)} " for line in lines)
        return re.match("".join(parts), "".join(f"{name} " for name in functions))

    blocks = "".join(block("fun:malloc", *(x if x == "..." else f"fun:{x}" for x in rule)) for rule in rules)
    parsed = valgrind.parse(Line(None, 0, text) for text in blocks.splitlines())
    assert bool(Matcher(list(parsed)).rules_for(stack_of(*functions))) == any(map(matches, rules))


def test_what_was_hidden_is_counted_and_leaves_the_findings(saved):
    snapshot = snapshot_of([site._replace(bytes_per_second=1) for site in known_leaks().sites])
    snapshot = snapshot._replace(
        findings=[finding_of(snapshot.sites)], growth=Growth(0, 0, (), (("all", 3),))
    )
    result = load([saved("leak:serve\nleak:unused\n")]).apply(snapshot)
    assert result.suppressed == (Suppressed("leak:serve", 2, 1030, 2),)
    assert [site.id for site in result.sites] == [200] and result.findings[0].live_bytes == 200
    assert result.growth.by_module == (("/bin/verdict_known_leaks", 1),)


def test_blocks_lost_only_through_suppressed_ones_go_with_them(saved):
    owner, _, part = known_leaks().sites
    sites = [owner, part._replace(reachability=Reachability(0, 30, 1, 0))]
    snapshot = snapshot_of(sites)._replace(findings=[finding_of(sites)])
    assert hidden_bytes(saved("leak:connect"), snapshot) == 1030


@pytest.mark.parametrize("kinds, hidden", [("definite", 30), ("reachable", 0), ("none", 0)])
def test_without_a_scan_only_a_rule_for_lost_memory_hides_a_site(saved, kinds, hidden):
    snapshot = snapshot_of([site._replace(reachability=None) for site in known_leaks().sites])
    assert hidden_bytes(saved(block(f"match-leak-kinds: {kinds}", "...", "fun:parse")), snapshot) == hidden


def test_a_rule_for_a_file_starts_at_the_malloc_beneath_it(saved):
    stack = stack_of("reopen", "main", kind="file")._replace(allocator="fdopen")
    snapshot = snapshot_of([Site(0, stack, 472, 1, verdict="lost")])
    assert hidden_bytes(saved(block("fun:malloc", "fun:fdopen@@GLIBC_2.2.5", "fun:reopen")), snapshot) == 472
    assert hidden_bytes(saved(write(snapshot, "valgrind")), snapshot) == 472


@pytest.mark.parametrize("clean", ["leak:^parse$\nleak:connect\n", block("...", "fun:serve")])
@pytest.mark.parametrize(
    "as_saved",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.rstrip(),
        lambda text: text.replace("\n", " \t\n\n\t # note\n  "),
        lambda text: text.replace("\n", "  # why\n").replace(":", ": "),
        lambda text: "# Müller\n".encode("latin-1") + text.encode(),
    ],
)
def test_files_as_people_save_them_read_as_clean_ones(saved, clean, as_saved):
    assert hidden_bytes(saved(as_saved(clean)), known_leaks()) == 1030


@pytest.mark.parametrize(
    "content, message",
    [
        ("leak:a\n\nleek:b\n", 'line 3: expected leak:PATTERN: "leek:b"'),
        ("# c\r\nleak:\r\n", "line 2: the pattern is missing"),
        (block("fun:a") + "{\nname\nMemcheck:Leak\nfun:b\n", "line 6: this suppression is never closed"),
        (block("fun:a")[:-2] + block("fun:b"), "line 1: this suppression is never closed"),
        (block("func:a"), "line 4: expected a frame"),
        (block("..."), "line 5: the suppression names no frame"),
        (block("src:a.c:x"), "line 4: expected a line number"),
        (block("match-leak-kinds: certain", "fun:a"), "line 4: unknown kind of leak"),
        (block("fun:a", kind="memcheck:leak"), "line 3: unknown tool"),
        (block("fun:a", kind="Memcheck:Leek"), "line 3: unknown tool"),
        ("{\nMemcheck:Leak\nfun:a\n}\n", "line 3: expected Memcheck:Leak"),
        (block("fun:a") + "leak:b\n", "line 6: expected {"),
        (b"\x7fELF\0\0", "not a text file"),
    ],
)
def test_a_mistake_is_reported_with_its_line(saved, content, message):
    with pytest.raises(LeaktopError, match=re.escape(message)):
        load([saved(content)])


@given(
    st.lists(
        st.sampled_from(["^leak$", "*", "_ZN3net7connectEi", "größe", "日本語", "±", "(int)"]), min_size=1
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
@example(["^leak$"], "utf-8")
@example(["±"], "utf-8")
@example(["größe"], "cp1252")
def test_a_short_file_is_not_taken_for_another_encoding(tmp_path_factory, parts, encoding):
    rule, path = "leak:" + "".join(parts), tmp_path_factory.getbasetemp() / "encoded"
    path.write_text(f"{rule}\n", encoding)
    assert [line.text for line in read_lines(path)] == [rule]


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(LeaktopError, match="absent: No such file"):
        load([tmp_path / "absent"])
