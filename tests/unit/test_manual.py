import os
import re
import shlex
import subprocess
import sys

import click
import pytest

from tests.manual import commands_in
from tests.support import ROOT, leaktop, require_tool
from tracer import __version__
from tracer.cli import COMMANDS
from tracer.cli import leaktop as group


def help_of(name):
    command = group.get_command(None, name)
    return command.get_help(click.Context(command, info_name=name, terminal_width=80))


@pytest.fixture(scope="module")
def share(tmp_path_factory):
    directory = tmp_path_factory.mktemp("share")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run(
        [sys.executable, ROOT / "scripts/building/manual.py", directory], env=environment, check=True
    )
    return directory


def test_version_and_the_main_example():
    assert __version__ in leaktop("--version").stdout
    assert re.search(r"Examples?:\n +sudo leaktop ", leaktop("--help").stdout)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_has_an_example_with_real_options(name):
    examples = re.findall(
        rf"(?m)^ +(?:sudo )?leaktop {name}\b(.*)", re.split("Examples?:", help_of(name))[-1]
    )
    assert "Example" in help_of(name) and examples
    options = {
        flag for each in group.get_command(None, name).params for flag in each.opts + each.secondary_opts
    }
    for example in examples:
        words = shlex.split(re.split(r" -- | \| ", example)[0], comments=True)
        assert {word.partition("=")[0] for word in words if re.match(r"--?[a-zA-Z]", word)} <= options


def test_the_man_page_renders_every_command_and_option(share):
    require_tool("man")
    command = ["man", "--warnings", "--no-hyphenation", "--local-file", share / "man/man1/leaktop.1"]
    page = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"LC_ALL": "C.UTF-8"})
    assert not page.stderr
    for name in COMMANDS:
        assert f"leaktop {name} " in page.stdout
        assert all(
            option in page.stdout for option in re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", help_of(name))
        )


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("dem", "demo"),
        ("top --eng", "--engine"),
        ("top --engine up", "uprobe"),
        ("top slee", "sleep"),
        ("slee", "sleep"),
        ("sleep --dur", "--duration"),
    ],
)
def test_bash_completes(share, start, tmp_path, line, expected):
    start("sleep", "infinity", ready=False)
    (tmp_path / "leaktop").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m tracer "$@"\n')
    (tmp_path / "leaktop").chmod(0o755)
    script = f"""source "$0"; COMP_WORDS=(leaktop {line}); COMP_CWORD={len(line.split())}
        _leaktop_completion "$1"; echo "${{COMPREPLY[@]}}" """
    command = ["bash", "-c", script, share / "bash-completion/completions/leaktop", tmp_path / "leaktop"]
    assert expected in subprocess.check_output(command, cwd=ROOT, text=True).split()


PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    def is_broken(path, anchor):
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors_of(target))

    links = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if is_broken(*link)] == []


def test_the_manuals_commands_have_real_options():
    commands = [words for page in PAGES for words in commands_in(page)]
    assert len(commands) > 20
    for name, *words in commands:
        parameters = group.get_command(None, name if name in COMMANDS else "top").params
        options = {flag for each in parameters for flag in each.opts + each.secondary_opts}
        own = words[: words.index("--")] if "--" in words else words
        assert {word for word in own if re.match(r"--?[a-zA-Z]", word)} <= options
