"""Writes the man page and the shells' completion scripts under a `share` directory, from the commands."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from tracer import __version__
from tracer.cli import leaktop

COMPLETIONS = {
    "bash-completion/completions/leaktop": BashComplete,
    "zsh/site-functions/_leaktop": ZshComplete,
    "fish/vendor_completions.d/leaktop.fish": FishComplete,
}
STATUSES = {0: "Done.", 1: "Failed.", 2: "Wrong usage.", 3: "A leak was found, with --fail-on-leak."}
ENVIRONMENT = {
    "DEBUGINFOD_URLS": "Servers to fetch debug files from. Without it, none is fetched.",
    "NO_COLOR": "Turns colour off.",
}


def roff(text: str) -> str:
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq").replace("`", r"\(ga")
    text = "".join(char if char.isascii() else rf"\[u{ord(char):04X}]" for char in text)
    return "\n".join(rf"\&{line}" if line.startswith(".") else line for line in text.split("\n"))


def entry(term: object, text: str) -> Iterator[str]:
    yield from (".TP", rf"\fB{roff(str(term))}\fR", roff(text) or r"\&")


def description(command: click.Command) -> Iterator[str]:
    for paragraph in inspect.cleandoc(command.help or "").partition("\f")[0].split("\n\n"):
        if paragraph.startswith("\b\n"):  # click's mark for lines that must not be wrapped
            yield from (".PP", ".nf", roff(paragraph[2:]), ".fi")
        else:
            yield from (".PP", roff(" ".join(paragraph.split())))


def options(context: click.Context) -> Iterator[str]:
    # --help is listed once, for the program as a whole.
    for parameter in context.command.params if context.parent else context.command.get_params(context):
        if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)):
            yield from entry(*record)


def man_page() -> Iterator[str]:
    main = click.Context(leaktop, info_name="leaktop")
    yield f'.TH LEAKTOP 1 "" "leaktop {__version__}" "User Commands"'
    yield from (".SH NAME", r"leaktop \- show which call stacks of a running process leak memory")
    yield from (".SH SYNOPSIS", r"\fBleaktop\fR [\fICOMMAND\fR] [\fIOPTIONS\fR] [\fITARGET\fR]")
    yield from (".SH DESCRIPTION", *description(leaktop), *options(main), ".SH COMMANDS")
    for name in leaktop.list_commands(main):
        command = leaktop.get_command(main, name)
        assert command
        context = click.Context(command, main, info_name=name)
        yield ".SS " + roff(" ".join(["leaktop", name, *command.collect_usage_pieces(context)]))
        yield from (*description(command), *options(context))
    for heading, entries in (("EXIT STATUS", STATUSES.items()), ("ENVIRONMENT", ENVIRONMENT.items())):
        yield f".SH {heading}"
        for term, text in entries:
            yield from entry(term, text)


def write(share: Path) -> None:
    files = {"man/man1/leaktop.1": "\n".join(man_page())}
    for name, shell in COMPLETIONS.items():
        files[name] = shell(leaktop, {}, "leaktop", "_LEAKTOP_COMPLETE").source()
    for name, text in files.items():
        (share / name).parent.mkdir(parents=True, exist_ok=True)
        (share / name).write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
