"""The commands of the manual's five questions, run in order on the demo daemon.

scripts/situations runs them on the real targets, for as long as the manual says.
"""

import subprocess

import pytest

from tests.manual import commands_in
from tests.support import LEAKTOP, PATIENCE, ROOT
from tracer.built import built

TARGETS = {"condor_schedd", "condor_master", "$pid", "job:1.0"}


def on_the_demo(words, pid, folder):
    """Only the target, the length and the places change."""
    if "--" in words:
        words = [*words[: words.index("--") + 1], "true"]
    replaced = dict.fromkeys(TARGETS, pid) | {"$USER": "nobody", "/var/lib/leaktop/watch": folder / "watch"}
    words = [replaced.get(word, word) for word in words]
    words = ["1s" if before in ("-d", "--duration") else word for before, word in zip(["", *words], words)]
    return [*words, pid, "--duration", "1s"] if words[0] == "watch" else words


@pytest.mark.parametrize("page", ["daemon", "python", "jobs", "watch", "patch"])
def test_the_commands_of_each_question_work(root, start, tmp_path, monkeypatch, page):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    daemon = start(built("leaktop-demo"))
    commands = commands_in(ROOT / "docs" / f"{page}.md")
    assert commands
    for words in commands:
        for core in (word for word in words if word.startswith("core.")):
            subprocess.run(
                ["gcore", "-o", tmp_path / "core", str(daemon.pid)], check=True, capture_output=True
            )
            (tmp_path / f"core.{daemon.pid}").rename(tmp_path / core)
        command = [*LEAKTOP, *map(str, on_the_demo(words, daemon.pid, tmp_path))]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0, (words, done.stderr)
