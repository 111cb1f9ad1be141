"""The options that several commands share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import click

from tracer.cli.values import DURATION, PERCENT
from tracer.model import Filters
from tracer.text import decode
from tracer.views.formats import FORMATS

Function = TypeVar("Function", bound=Callable[..., Any])
FILE = click.Path(dir_okay=False, readable=False, path_type=Path)  # whoever opens it has the better message


class Options(NamedTuple):
    duration: float | None = None
    engine: Literal["auto", "gate", "uprobe"] = "auto"
    budget: float | None = None
    module: str | None = None
    scan: bool | None = None  # True for a last scan, and False for none at all
    follow: bool = False
    suppressions: tuple[Path, ...] = ()
    fail_on_leak: bool = False
    fail_on_lost: bool = False
    format_name: str = "text"
    output: Path | None = None
    force: bool = False
    textfile: Path | None = None
    listen: str | None = None
    classad: Path | None = None
    other_inputs: tuple[str, ...] = ()  # files that no output may replace, beside the suppressions
    batch: bool = False
    interval: float | None = 1.0  # None for no view at all


def filters_of(module: str | None, suppressions: Sequence[Path]) -> Filters:
    return Filters((module,) if module else (), tuple(decode(bytes(path)) for path in suppressions))


def _all_of(*options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def own_help(**texts: str | None) -> Callable[[click.Command], click.Command]:
    """Rewords shared options, by their names, for what they do in one command. None hides one."""

    def reword(command: click.Command) -> click.Command:
        options = {each.name: each for each in command.params if isinstance(each, click.Option)}
        for name, text in texts.items():
            options[name].help, options[name].hidden = text, text is None
        return command

    return reword


def format_option(*names: str) -> Callable[[Function], Function]:
    return click.option(
        "--format",
        "format_name",
        type=click.Choice(["text", *names]),
        default="text",
        help="Of the result. Default text.",
    )


def rows_option(default: int, of_what: str) -> Callable[[Function], Function]:
    words = f"{of_what}. Default {default}."
    return click.option("--rows", type=click.IntRange(1), default=default, metavar="N", help=words)


module_option = click.option(
    "--module", metavar="TEXT", help="Only stacks through a module whose name contains TEXT."
)
suppressions_option = click.option(
    "--suppressions",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Hide what this LeakSanitizer or valgrind file matches. May be repeated.",
)

debug_option = click.option(
    "--debug-dir",
    "debug_directories",
    multiple=True,
    type=click.Path(exists=True),
    help="Name frames again from this debug file, or those in this directory. May be repeated.",
)
force_option = click.option("--force", is_flag=True, help="Let -o replace a recording.")

collector_options = _all_of(
    click.option("--textfile", type=FILE, help="Keep Prometheus metrics in this file, for node_exporter."),
    click.option("--listen", metavar="[HOST:]PORT", help="Serve Prometheus metrics; on loopback by default."),
    click.option("--classad", type=FILE, help="Keep a ClassAd in this file, for an HTCondor cron job."),
)

tracing_options = _all_of(
    click.option("-d", "--duration", type=DURATION, help="Stop after this long: 90s, 15m, 12h, 7d."),
    click.option(
        "--engine",
        type=click.Choice(["auto", "gate", "uprobe"]),
        default="auto",
        help="gate samples, and is cheap; uprobe is exact, and slow on a busy target. auto prefers the gate.",
    ),
    click.option(
        "--budget",
        type=PERCENT,
        metavar="PERCENT",
        help="The most CPU time to add, as a share of the target's own. Default 2; uprobe has none.",
    ),
    module_option,
    click.option(
        "--scan/--no-scan",
        default=None,
        help="Scan once more before the final result, or never. By default it scans from time to time.",
    ),
    click.option("--follow", is_flag=True, help="Trace children too, and go on after an exec or a restart."),
    suppressions_option,
    click.option("--fail-on-leak", is_flag=True, help="Exit 3 on a leak, or 1 if one could be hidden."),
    click.option(
        "--format",
        "format_name",
        type=click.Choice(FORMATS),
        default="text",
        metavar="NAME",
        help=f"Of the final result: {', '.join(FORMATS)}. Only text has a live view.",
    ),
    click.option("-o", "--output", type=FILE, help="Write a recording, for `report` and `diff`."),
    click.option("--force", is_flag=True, help="Let -o replace a file."),
    collector_options,
)

view_options = _all_of(
    click.option("-b", "--batch", is_flag=True, help="Plain text at each interval, as without a terminal."),
    click.option("--interval", type=DURATION, default=1.0, help="Between refreshes. Default 1s."),
)
