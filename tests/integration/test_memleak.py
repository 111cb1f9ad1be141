import re

import pytest

from tests.support import PATIENCE, Tracer, leaktop

STACK = re.compile(r"\t(\d+) bytes in (\d+) allocations from stack\n((?:\t\t0x[0-9a-f]{16}\t.+\n)+)")
HEADING = re.compile(r"^\[\d\d:\d\d:\d\d\] Top \d+ stacks with outstanding allocations:\n", re.MULTILINE)


def stacks(report):
    return [
        (frames.split("\t")[3].split()[0], int(size), int(count))
        for size, count, frames in STACK.findall(report)
    ]


@pytest.fixture
def report_after_keep(root, build, start, children):
    """The first report that was begun after the target had made its blocks."""

    def run(*options):
        target = start(build("recorded.c"))
        children.append(tracer := Tracer("memleak", "-p", target.pid, *options, "0.5"))
        tracer.wait_for("attached")
        assert tracer.line() == f"Attaching to pid {target.pid}, Ctrl+C to quit."
        assert target.ask("keep") == "ok"
        text = ""
        while len(reports := HEADING.split(text)) < 6:
            line = tracer.line()
            assert line
            text += f"{line}\n"
        tracer.terminate()
        tracer.communicate(timeout=PATIENCE)
        assert tracer.returncode == 0 and target.ask("keep") == "ok"
        return reports[-2]

    return run


def test_sizes_addresses_and_whole_stacks(report_after_keep):
    report = report_after_keep("-a", "-z", "300", "-Z", "999")
    assert stacks(report) == [("keep_small", 2100, 7)]
    assert len(set(re.findall(r"\taddr = ([0-9a-f]+) size = 300\n", report))) == 7
    assert "\tmain [recorded]\n" in report and "\t_start [recorded]\n" in report


def test_sort_and_top(report_after_keep):
    assert stacks(report_after_keep("-T", "1", "-z", "1001")) == [("keep_large", 100_000, 2)]
    assert [name for name, *_ in stacks(report_after_keep("--sort", "count"))][:2] == [
        "keep_large",
        "keep_small",
    ]


def test_young_blocks_are_left_out(report_after_keep):
    assert report_after_keep("-o", "600000") == ""


def test_count_ends_it(root, build, start):
    done = leaktop("memleak", "-p", start(build("recorded.c")).pid, "-O", "jemalloc", "0.2", "3")
    assert done.returncode == 0 and len(HEADING.findall(done.stdout)) == 3
    assert "-O/--obj is ignored" in done.stderr


def test_a_command_is_reported_when_it_exits(root, build):
    done = leaktop("memleak", "-c", f"{build('recorded.c')} 12", "60")
    assert done.returncode == 0 and done.stdout.startswith("Executing '")
    assert ("leak", 12_000, 12) in stacks(done.stdout)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "does not trace the kernel"),
        (["-c", "true", "-t"], "-t/--trace cannot be honoured"),
        (["-c", "true", "--percpu"], "--percpu cannot be honoured"),
        (["-c", "true", "-z", "9", "-Z", "8"], "-z is greater"),
        (["-c", "true", "--combined-only", "-a"], "neither -o nor -a"),
        (["-c", "'true"], "closing quotation"),
    ],
)
def test_what_it_cannot_do_is_said(arguments, complaint):
    done = leaktop("memleak", *arguments)
    assert done.returncode == 2 and complaint in done.stderr
