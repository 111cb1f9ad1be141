"""Hides the leaks that LeakSanitizer's or valgrind's suppression files name, and writes such files."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from tracer.analysis.findings import with_sites, without
from tracer.analysis.suppressions import lsan, valgrind, valgrind_matching, writing
from tracer.analysis.suppressions.lines import read_lines
from tracer.model import Finding, Site, Snapshot, Stack, Suppressed

WRITERS = {"lsan": writing.write_lsan, "valgrind": writing.write_valgrind}


class _Matches(NamedTuple):
    stack: Stack
    sanitizer_rule: str | None
    valgrind_rules: list[valgrind.Rule]


class Suppressions:
    def __init__(self, sanitizer_rules: Sequence[lsan.Rule], valgrind_rules: Sequence[valgrind.Rule]) -> None:
        self._is_empty = not (sanitizer_rules or valgrind_rules)
        self._sanitizer = lsan.Matcher(sanitizer_rules)
        self._valgrind = valgrind_matching.Matcher(valgrind_rules)
        self._by_site: dict[int, _Matches] = {}

    def apply(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot without the suppressed sites, and with what each rule hid."""
        if self._is_empty:
            return snapshot
        rules = {site.id: rule for site in snapshot.sites if (rule := self._rule_for(site))}
        for finding in snapshot.findings if rules else ():
            rules.update(self._lost_with_their_owner(finding, rules))
        named = [(self._sanitizer.rule_for_finding(finding), finding) for finding in snapshot.findings]
        kept = [finding for rule, finding in named if not rule]
        if not rules and len(kept) == len(named):
            return snapshot

        hidden: dict[str, list[Site | Finding]] = defaultdict(list)
        still_needed = {site.id for finding in kept for site in finding.sites}
        for rule, finding in named:
            if rule:
                rules = {site.id: rule for site in finding.sites if site.id not in still_needed} | rules
                hidden[rule] += [] if finding.sites else [finding]
        for site in snapshot.sites:
            if site.id in rules:
                hidden[rules[site.id]].append(site)
        amounts = [
            Suppressed(rule, len(parts), sum(p.live_bytes for p in parts), sum(p.live_blocks for p in parts))
            for rule, parts in hidden.items()
        ]
        dropped = [finding for rule, finding in named if rule]
        _, growth = without(dropped, snapshot.growth, lambda _: False, keep_siteless=False)
        shown = [site for site in snapshot.sites if site.id not in rules]
        return with_sites(snapshot._replace(findings=kept, growth=growth), shown)._replace(
            suppressed=tuple(sorted([*snapshot.suppressed, *amounts], key=lambda each: -each.live_bytes)),
        )

    def _rule_for(self, site: Site) -> str | None:
        matches = self._by_site.get(site.id)
        if matches is None or matches.stack is not site.stack:
            matches = self._by_site[site.id] = self._match(site.stack)
        covering = (rule.name for rule in matches.valgrind_rules if rule.covers(site))
        return matches.sanitizer_rule or next(covering, None)

    def _match(self, stack: Stack) -> _Matches:
        return _Matches(stack, self._sanitizer.rule_for(stack), self._valgrind.rules_for(stack))

    def _lost_with_their_owner(self, finding: Finding, rules: dict[int, str]) -> dict[int, str]:
        """LeakSanitizer also hides the blocks that only suppressed blocks point to."""
        scanned = [(site.id, site.reachability) for site in finding.sites if site.reachability]
        owners = [self._by_site[number].sanitizer_rule for number, scan in scanned if scan.direct_bytes]
        if not owners or not all(owners):
            return {}
        return {number: rules.get(number) or str(owners[0]) for number, scan in scanned if scan.lost_blocks}


def load(paths: Iterable[str | os.PathLike[str]]) -> Suppressions:
    """Each file's format is told from its content."""
    sanitizer_rules: list[lsan.Rule] = []
    valgrind_rules: list[valgrind.Rule] = []
    for path in paths:
        lines = read_lines(Path(path))
        if any(line.text == "{" for line in lines):
            valgrind_rules += valgrind.parse(lines)
        else:
            sanitizer_rules += lsan.parse(lines)
    return Suppressions(sanitizer_rules, valgrind_rules)


def write(snapshot: Snapshot, tool: str) -> str:
    """Rules for every site that leaks or has lost a block. `tool` is a key of WRITERS."""
    return WRITERS[tool](snapshot)
