"""Joins what the trace, the scans and the kernel have seen into findings, live and in a replay alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tracer.analysis.account import SMALLEST_GROWTH, Measured, shares_of
from tracer.analysis.claims import Claim, Witnesses
from tracer.analysis.findings import rates_by_module, suspicion, with_their_descriptors
from tracer.analysis.hoards import borne_out, claim_owners, claim_unseen, is_seen
from tracer.analysis.losses import claim_losses
from tracer.analysis.placement import NOTABLE_GROWTH
from tracer.growth import rises_and_falls
from tracer.model import LEAKING, UNPLACED, Finding, Growth, Heap, Owner, OwnerPath, Share, Site, Verdict

# A holder accounts for measured growth if it gained this share of it. One that doubles has gained about half
# just before its next step.
_ACCOUNTS_FOR = 1 / 3


class Conclusion(NamedTuple):
    findings: list[Finding]  # the most suspicious first
    heap: Heap | None
    account: tuple[Share, ...]
    members: Mapping[int, Site]  # the sites of the findings, by id
    owner_verdicts: Mapping[OwnerPath, Verdict]

    def settled(self, site: Site) -> Site:
        """The site with its final verdict, given that of the trace alone."""
        if member := self.members.get(site.id):
            return member
        owner = self.owner_verdicts.get(site.reachability.holder) if site.reachability else None
        if owner == "steady" and is_seen(site, self.heap):
            return site._replace(verdict="steady", bytes_per_second=0.0, blocks_per_second=0.0, evidence=None)
        return site._replace(verdict="undecided") if site.verdict in LEAKING else site


def may_account_for_growth(owner: Owner) -> bool:
    """Whether it has risen in steps, or amid noise, so that the growth of the process may be its doing."""
    scans = owner.evidence
    if not scans or owner.path == UNPLACED or owner.verdict == "growing":
        return False
    return (
        scans.gain > SMALLEST_GROWTH and scans.rises > 1 and (owner.verdict == "undecided" or not scans.falls)
    )


def conclude(witnesses: Witnesses, measured: Measured | None) -> Conclusion:
    if witnesses.heap:
        witnesses = witnesses._replace(heap=borne_out(witnesses.heap, witnesses.sites))
    claims = _claims(witnesses)
    if measured and _is_mostly_unexplained(measured, claims):
        witnesses = _with_a_culprit(witnesses, measured, _unexplained(measured, claims), claims)
        claims = _claims(witnesses)

    members = _members(claims)
    findings = [
        finding._replace(sites=tuple(members[site.id] for site in finding.sites)) for finding, _ in claims
    ]
    findings = with_their_descriptors(findings)
    account = shares_of(measured, findings) if measured else ()
    if measured and _is_mostly_unexplained(measured, claims):
        findings += _as_a_finding(measured, _unexplained(measured, claims))
    heap = witnesses.heap
    verdicts = {owner.path: owner.verdict for owner in heap.owners} if heap else {}
    return Conclusion(sorted(findings, key=suspicion), heap, account, members, verdicts)


def with_account(growth: Growth, conclusion: Conclusion, measured: Measured | None) -> Growth:
    return growth._replace(
        by_module=rates_by_module(conclusion.members.values()),
        bytes_per_second=measured.rate if measured else None,
        verdict=measured.verdict if measured else "undecided",
        evidence=measured.evidence if measured else None,
        account=conclusion.account,
        heap_bytes_per_second=conclusion.heap.bytes_per_second if conclusion.heap else None,
    )


def _claims(witnesses: Witnesses) -> list[Claim]:
    lost = claim_losses(witnesses)
    taken = {site for claim in lost for site in claim.shares}
    growing = (site for site in witnesses.sites if site.verdict == "growing" and site.id not in taken)
    return [*lost, *claim_owners(witnesses), *claim_unseen(witnesses, growing)]


def _members(claims: Sequence[Claim]) -> dict[int, Site]:
    """Each site with its share of its findings' rates. It may both lose blocks and fill an owner."""
    members: dict[int, Site] = {}
    rates: dict[int, float] = defaultdict(float)
    for finding, shares in claims:
        for site in finding.sites:
            if (share := shares.get(site.id)) is not None:
                rates[site.id] += share * finding.bytes_per_second
                site = members.get(site.id, site)
                blocks = rates[site.id] * site.live_blocks / max(site.live_bytes, 1)
                site = site._replace(
                    bytes_per_second=rates[site.id],
                    rate_error=finding.rate_error * share**0.5,
                    blocks_per_second=blocks if site.live_blocks > 1 else 0.0,
                )
            members[site.id] = site
    return members


def _unexplained(measured: Measured, claims: Sequence[Claim]) -> float:
    rows = shares_of(measured, [finding for finding, _ in claims])
    return sum(share.bytes_per_second for share in rows if share.what == "unexplained")


def _is_mostly_unexplained(measured: Measured, claims: Sequence[Claim]) -> bool:
    return measured.verdict == "growing" and 2 * _unexplained(measured, claims) >= measured.rate


def _with_a_culprit(
    witnesses: Witnesses, measured: Measured, rate: float, claims: Sequence[Claim]
) -> Witnesses:
    """The process grows at `rate` beyond its findings. If one holder has gained about that, it is growing.

    This finds a pool or a buffer that doubles. It takes few steps, but the pages in it are touched evenly.
    """
    heap = witnesses.heap
    owners = [owner for owner in heap.owners if may_account_for_growth(owner)] if heap else []
    if (
        heap
        and (owner := max(owners, key=_mean_rate, default=None))
        and _mean_rate(owner) >= _ACCOUNTS_FOR * rate
    ):
        grown = owner._replace(
            verdict="growing",
            bytes_per_second=min(rate, 2 * _mean_rate(owner)),
            rate_error=measured.error,
        )
        owners = [grown if each is owner else each for each in heap.owners]
        return witnesses._replace(heap=heap._replace(owners=tuple(owners)))

    taken = {site.id for finding, _ in claims for site in finding.sites}
    unseen = (site for site in witnesses.sites if site.id not in taken and not is_seen(site, heap))
    if site := max(unseen, key=lambda site: site.live_bytes, default=None):
        levels = np.asarray(witnesses.history(site.id).values)
        (rises,), (falls,) = rises_and_falls(levels[:, None])
        mean = float(levels[-1] - levels[0]) / (witnesses.seconds - witnesses.start)
        # A site's total is gross, so one that has gained far more than the process is a cache.
        if (
            rises > 1
            and (site.verdict == "undecided" or not falls)
            and _ACCOUNTS_FOR < mean / rate < 1 / _ACCOUNTS_FOR
        ):
            grown_site = site._replace(
                verdict="growing",
                bytes_per_second=rate,
                rate_error=measured.error,
                evidence=measured.evidence,
            )
            return witnesses._replace(
                sites=[grown_site if each is site else each for each in witnesses.sites]
            )
    return witnesses


def _mean_rate(owner: Owner) -> float:
    whole_run = owner.evidence.gain / owner.evidence.seconds if owner.evidence else 0
    return max(whole_run, owner.bytes_per_second or 0) if owner.verdict == "undecided" else whole_run


def _as_a_finding(measured: Measured, rate: float) -> list[Finding]:
    if (gain := rate * measured.evidence.seconds) < NOTABLE_GROWTH:
        return []
    finding = Finding((), (), "mmap", "growing", round(gain), 0, rate, measured.error, 0.0)
    return [finding._replace(evidence=measured.evidence)]
